"""The commands: one file each, on top of common.py. main.py lists them."""
