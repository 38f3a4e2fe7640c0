"""Sharing a fleet among jobs: the sizes to search, the schedule, and what clashes when there is none."""
