"""Job files and measured runs, read into jobs and workloads."""
