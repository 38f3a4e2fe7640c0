"""Predicted against measured: the built-in runs, and their scores."""

from pathlib import Path

from ...models.inputs.runs import MeasuredRun, read_runs

BUILTIN_RUNS_PATH = Path(__file__).with_name("runs.jsonl")  # mostly tuned benchmarks
OTHER_RUNS_PATH = Path(__file__).with_name("other_runs.jsonl")  # from ordinary sites


def builtin_runs() -> list[MeasuredRun]:
    return [*read_runs(BUILTIN_RUNS_PATH), *read_runs(OTHER_RUNS_PATH)]
