"""A whole model: its description, its blocks and its counts."""
