"""`meshplan check`: whether a run launches and fits, whether its speed is normal, and what to change."""
