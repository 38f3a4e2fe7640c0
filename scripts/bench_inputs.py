"""CPU time and memory of a job at a usual size and at ten times that, and of refusing what is past a limit."""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from meshplan.models.base import limits
from meshplan.models.base.errors import InputError
from meshplan.models.inputs.jobs import load_job, load_sweep
from meshplan.models.inputs.runs import read_runs
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.jobs.job import LayoutPins, SearchSettings
from meshplan.planner.search.run import run_search

Task = Callable[[], object]
SHORTEST_TIMING_S = 0.3


def job(layers: int = 80, gpus: Any = 1024, seq_len: Any = 8192) -> dict[str, Any]:
    model = {"model_type": "llama", "hidden_size": 8192, "num_hidden_layers": layers, "num_attention_heads": 64}
    return {
        "model": model | {"num_key_value_heads": 8, "intermediate_size": 28672, "vocab_size": 128256},
        "cluster": {"gpu": "H100", "num_gpus": gpus},
        "train": {"seq_len": seq_len, "global_batch_size": 2048},
        "layout": {"tp": 4, "pp": 4, "micro_batch_size": 1, "recompute": "none"},
    }


def written(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def scaled_tasks(folder: Path, scale: int) -> dict[str, Task]:
    lines = (json.dumps({"job": job(), "measured": {"step_time_s": 2.5}}) + "\n") * 1000 * scale
    table = "model,gpu,seq_len,global_batch_size,tp,step_time_s\n" + "qwen3-8b,H100,8192,2048,4,2.5\n" * 1000 * scale
    sweep = job(gpus=list(range(8, 88, 8)), seq_len=list(range(1024, 1024 + 50 * scale)))
    scaled = load_job(job(layers=80 * scale, gpus=1024 * scale), overrides={"train.global_batch_size": 2048 * scale})
    unpinned = scaled.model_copy(update={"layout": LayoutPins(), "search": SearchSettings(refine=False)})
    return {
        "a job with an inline config of 80 layers": partial(load_job, job(layers=80 * scale)),
        "1,000 runs as JSON lines": partial(read_runs, written(folder / f"{scale}.jsonl", lines)),
        "1,000 runs as CSV": partial(read_runs, written(folder / f"{scale}.csv", table)),
        "a sweep of 500 cells": partial(load_sweep, sweep),
        "an estimate: 80 layers, 1,024 GPUs": partial(estimate_job, scaled),
        "an unrefined search: 80 layers, 1,024 GPUs": partial(run_search, unpinned),
    }


def refused_tasks(folder: Path) -> dict[str, Task]:
    with (folder / "large.csv").open("wb") as file:
        file.truncate(limits.MAX_DATA_BYTES + 1)
    many = list(range(1, limits.MAX_LIST_LENGTH + 1))
    files = {
        "deep.yaml": "a: " + "[" * 200_000,
        "deep.json": '{"a": ' + "[" * 200_000,
        "dotted.toml": "a." * 100_000 + "a = 1",
        "aliases.yaml": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "values.yaml": "a: [" + "1," * 100_000 + "]",
        "keys.toml": "".join(f"k{n}=1\n" for n in range(25_000)),
    }
    return {
        "large.csv": partial(read_runs, folder / "large.csv"),
        **{name: partial(load_job, written(folder / name, text)) for name, text in files.items()},
        "a billion layers": partial(load_job, job(layers=10**9)),
        "a million cells": partial(load_sweep, job(gpus=many, seq_len=many)),
    }


def cpu_time_s(task: Task) -> float:
    calls, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < SHORTEST_TIMING_S:
        task()
        calls += 1
    return elapsed / calls


def peak_bytes(task: Task) -> int:
    tracemalloc.start()
    task()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def refusal(task: Task) -> str:
    start = time.process_time()
    try:
        task()
    except InputError as error:
        return f"{1e3 * (time.process_time() - start):7.1f} ms  {error.problem}"
    raise SystemExit("input past a limit was accepted")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        usual, tenfold = scaled_tasks(Path(name), 1), scaled_tasks(Path(name), 10)
        for label, task in usual.items():
            task()  # validators and kernels are built on first use
            time_s, memory = cpu_time_s(task), peak_bytes(task)
            growth = (
                f"{cpu_time_s(tenfold[label]) / time_s:.1f}x time, {peak_bytes(tenfold[label]) / memory:.1f}x memory"
            )
            print(f"{label:42} {1e3 * time_s:7.2f} ms {memory / 1e6:6.2f} MB   at ten times the size: {growth}")
        for label, task in refused_tasks(Path(name)).items():
            print(f"{label:42} {refusal(task)}")


if __name__ == "__main__":
    main()
