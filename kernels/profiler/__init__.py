"""Times kernels on the local device. Needs only the standard library, torch and triton."""
