"""Fitting the rank weights across many scenarios."""
