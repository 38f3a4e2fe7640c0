"""Many searches at once: on local processes or on Dask, stored cell by cell, and summed up."""
