"""What users ask and what they get back, as validated values."""
