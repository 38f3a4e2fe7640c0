"""The Triton kernels and their launch shapes. Private: call them through the ops in the package above."""
