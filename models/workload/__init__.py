"""A job on one kind of GPU, with its software resolved: all that an estimate needs but the layout."""
