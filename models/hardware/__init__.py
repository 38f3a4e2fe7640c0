"""GPUs, their network, and what a kernel or a collective takes on them."""
