"""Runs rank 0 of a transformers + FSDP2 job alone on one device. Needs only torch and transformers."""
