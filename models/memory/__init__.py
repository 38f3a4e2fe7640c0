"""Memory terms, in bytes, written once for estimates, arrays of layouts and the solver."""
