"""What kernels and collectives cost, from datasheets and from measurements."""
