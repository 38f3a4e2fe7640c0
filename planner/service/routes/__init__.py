"""The `/v1` routes, one file for each kind of resource."""
