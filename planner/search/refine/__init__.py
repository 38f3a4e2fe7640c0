"""The default search: switches, recompute and layers for each stage, beside the axes."""
