"""Reads Hugging Face configs the way that transformers builds models from them, without importing it."""
