"""What a layout's step takes: each block's calls, slowed and overlapped into the durations that the timeline plays."""
