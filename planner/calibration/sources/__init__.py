"""Readers of the files that measurements come in."""
