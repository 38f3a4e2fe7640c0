"""Predicted against measured: the built-in runs, their scores, and the fit of the constants to them."""

from pathlib import Path

BUILTIN_RUNS_PATH = Path(__file__).with_name("runs.jsonl")
OTHER_RUNS_PATH = Path(__file__).with_name("other_runs.jsonl")  # from ordinary sites; outside the fit
