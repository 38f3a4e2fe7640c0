"""The search's speed targets: whole commands against the time that importing their libraries takes.

    python scripts/bench_search.py [--repeats N]

Each figure is the least of its repeats. On a busy machine read the CPU times. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple

IMPORTS = "from ortools.sat.python import cp_model; import optuna, sqlalchemy.orm, pydantic, numpy"
MESHPLAN = "from meshplan.planner.cli.main import main; main()"
MOST_IMPORT_TIMES = 5
MOST_IMPORT_TIMES_UNREFINED = 2
MOST_WIDE_SEARCH_S = 30
MOST_MEMORY_MB = 1000
MOST_SIMULATION_MS = 5
LEAST_JOBS_PER_S = 100


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_mb: float


def measure(code: str, arguments: Sequence[object], repeats: int, cold: bool = False, cut_short: bool = False) -> Usage:
    """Every run gets a new database, and if `cold`, an empty cache for numba."""
    usages = []
    must_prove = arguments[:1] == ["search"] and not cut_short
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"MESHPLAN_DB": f"{folder}/plans.db"} | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            command, start = [sys.executable, "-c", code, *map(str, arguments)], time.perf_counter()
            process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, cwd=folder)
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            if status or b'"error"' in output or (must_prove and b"Ranking proven" not in output):
                sys.exit(f"{' '.join(command)} failed:\n{output[-2000:].decode()}")
            usages.append(Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000))
    return Usage(*map(min, zip(*usages, strict=True)))


def job(num_gpus: int | None, batch: int = 15360, framework: str = "megatron") -> dict[str, object]:
    return {
        "model": "deepseek-v3",
        "cluster": {"gpu": "H800", "num_gpus": num_gpus} if num_gpus else {"gpu": "H800"},
        "train": {"seq_len": 4096, "global_batch_size": batch},
        "software": {"framework": framework},
    }


def simulation_ms() -> float:
    """From a layout's prices to its step time, at pp 16, vpp 4 and 1,024 micro-batches."""
    from meshplan.models.costs.step import layout_costs
    from meshplan.models.inputs.jobs import load_job
    from meshplan.models.inputs.workloads import workload_of
    from meshplan.models.workload.resolve import resolve_layout

    loaded = load_job(job(1024, 8192) | {"model": "llama-3.1-405b", "layout": {"tp": 8, "pp": 16, "vpp": 4}})
    workload = workload_of(loaded)
    layout = resolve_layout(workload, loaded.layout, 1024)
    costs = layout_costs(workload, layout)
    return 1000 * min(timeit.repeat(lambda: costs.simulate(0), timer=time.process_time, number=1, repeat=50))


def batch_lines() -> list[str]:
    """The jobs of the built-in measured runs, each once."""
    from meshplan.planner.validation import BUILTIN_RUNS_PATH

    runs = map(json.loads, BUILTIN_RUNS_PATH.read_text().splitlines())
    return [json.dumps({"id": run["id"], "job": run["job"]}) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, met = parser.parse_args().repeats, []
    measure(MESHPLAN, ["estimate", Path(__file__).parents[1].resolve() / "examples/one-layout.yaml"], 1)  # warms numba
    imports = measure(IMPORTS, [], repeats)

    def report(name: str, usage: Usage) -> None:
        print(
            f"{name:44}{usage.wall_s:6.2f} s ({usage.wall_s / imports.wall_s:4.1f}x)"
            f"{usage.cpu_s:7.2f} CPU-s ({usage.cpu_s / imports.cpu_s:4.1f}x){usage.memory_mb:6.0f} MB"
        )

    report("importing the libraries", imports)
    report("--help", measure(MESHPLAN, ["--help"], repeats))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        unrefined = job(2048) | {"search": {"refine": False}}
        hurried = job(2048) | {"search": {"top": 1000, "time_budget_s": 1}}
        generic = job(2048, framework="generic") | {"search": {"time_budget_s": 600}}
        for name, searched, cold, most_s in (
            ("DeepSeek-V3 on 2,048 GPUs", job(2048), False, MOST_IMPORT_TIMES * imports.wall_s),
            ("  --no-refine", unrefined, False, MOST_IMPORT_TIMES_UNREFINED * imports.wall_s),
            ("  the same, compiling the timeline first", unrefined, True, inf),
            ("  on 8, 16, ... 131,072 GPUs", job(None) | {"search": {"max_gpus": 131072}}, False, MOST_WIDE_SEARCH_S),
            ("  --top 1000 --time-budget-s 1", hurried, False, inf),
            ("  generic: every schedule and ZeRO stage", generic, False, inf),
            ("Llama 3.1 70B on 512 GPUs", job(512, 1024) | {"model": "llama-3.1-70b"}, False, inf),
        ):
            path.write_text(json.dumps(searched))
            usage = measure(MESHPLAN, ["search", path], repeats, cold, searched is hurried)
            report(name, usage)
            met += [usage.wall_s <= most_s, usage.memory_mb < MOST_MEMORY_MB]
        lines = batch_lines()
        path.write_text("\n".join(lines))
        batch = measure(MESHPLAN, ["estimate", "--batch", path], repeats)
    report(f"estimate --batch, {len(lines)} jobs", batch)
    print(f"  {len(lines) / batch.wall_s:.0f} jobs a second with start-up, {len(lines) / batch.cpu_s:.0f} a CPU-second")
    print(f"one simulation: {(one_ms := simulation_ms()):.1f} ms")
    met += [len(lines) / batch.wall_s >= LEAST_JOBS_PER_S, one_ms <= MOST_SIMULATION_MS]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
