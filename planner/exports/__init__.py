"""Launch settings for a layout, and its simulated step as a trace."""
