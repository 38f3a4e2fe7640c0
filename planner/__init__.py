"""Searches, sweeps, calibration, the command line and the service."""
