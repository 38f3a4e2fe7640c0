"""The parts of `scripts/fit_constants.py`."""
