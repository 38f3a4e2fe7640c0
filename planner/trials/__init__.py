"""Short real runs that settle which layout is best at a site."""
