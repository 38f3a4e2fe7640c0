"""The one input layer: bytes to text, text to documents and tables, loose values to validated ones."""
