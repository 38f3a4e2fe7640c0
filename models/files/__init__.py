"""From bytes to text, documents and tables. It knows nothing of jobs or models."""
