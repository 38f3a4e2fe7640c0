"""Tries one rank of a stored plan on a real GPU."""
