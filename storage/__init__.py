"""The plan store: records in, records out."""
