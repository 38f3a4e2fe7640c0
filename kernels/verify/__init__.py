"""Runs rank 0 of a transformers or DeepSpeed launch folder alone on one device. Needs only what the folder needs."""
