"""What things are and what they cost: pure functions over frozen values."""
