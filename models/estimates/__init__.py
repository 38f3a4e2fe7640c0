"""One layout's answer: memory, time, cost, and how far to trust them."""
