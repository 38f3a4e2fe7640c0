"""Times sweeps, sizing, refinement and the documented queries. Exits 1 when a target is missed.

python scripts/bench_sweep.py [deepseek] [workers] [size] [refine] [queries]

With no name it runs all five, in about ten minutes. The targets are for two otherwise idle cores. Needs psutil.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from bench_store import best_times, fill

from meshplan import Job, load_job
from meshplan.models.base.values import MIB
from meshplan.planner.cli.main import ALLOCATIONS_BETWEEN_COLLECTIONS
from meshplan.planner.search.run import run_search, spaces_of
from meshplan.planner.search.size import counts_to_try, fewest_that_fit
from meshplan.storage.store import open_store

DEEPSEEK_LIMIT_S = 30
LEAST_SPEEDUP = 1.7
MOST_GAP_ANY_SPLIT = 0.03
MOST_MEMORY_GROWTH = 1.15  # from the second quarter of a sweep to its last
LIMIT_S = 1.0  # of a size, and of a query
STORED_PLANS = 1_000_000
SAMPLE_INTERVAL_S = 0.25

DEEPSEEK = {
    "model": "deepseek-v3",
    "cluster": {"gpu": "H800"},
    "train": {"seq_len": 4096, "global_batch_size": 16384, "total_tokens": "14.8T", "precision": "fp8"},
    "search": {"max_gpus": 131072},
}
WIDE = {
    "model": ["llama-3.2-1b", "qwen3-4b", "llama-3.1-8b", "olmoe-1b-7b", "gemma-2-2b"],
    "cluster": {"gpu": ["A100", "H100", "H200", "B200", "MI300X"], "num_gpus": [8, 16, 32, 64, 128]},
    "train": {"seq_len": [2048, 4096], "global_batch_size": [256, 1024], "total_tokens": "1T"},
    "search": {"refine": False},
}
SIZED = [
    ("llama-3.1-70b", "megatron", 8192, 2048),
    ("llama-3.1-405b", "megatron", 8192, 2048),
    ("deepseek-v3", "megatron", 4096, 15360),
    ("deepseek-v3", "generic", 4096, 15360),
    ("kimi-k2", "torchtitan", 4096, 4096),
]
REFINED = [
    ("deepseek-v3", "megatron", 4096, 8192, 1024, "fp8"),
    ("qwen3-235b-a22b", "megatron", 4096, 4096, 504, "bf16"),
    ("llama-3.1-405b", "megatron", 131072, 128, 16384, "bf16"),
    ("llama-3.1-70b", "transformers", 2048, 1536, 512, "bf16"),
    ("llama-3.1-8b", "transformers", 65536, 8, 8, "bf16"),
]


class Run(NamedTuple):
    result: dict
    wall_s: float
    cpu_s: float
    memory_mib: list[float]  # resident, of all its processes, as time goes


def sweep(folder: Path, job: dict, workers: int) -> Run:
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-m", "meshplan.planner.cli.main", "sweep", "job.json", "--db", "plans.db", "--json"]
    started, cpu_s, memory_mib = time.perf_counter(), sum(os.times()[2:4]), []
    with (folder / "out.json").open("w") as out:
        process = psutil.Popen([*command, "--workers", str(workers)], cwd=folder, stdout=out, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory_mib.append(sum(each.memory_info().rss for each in (process, *process.children())) / MIB)
            time.sleep(SAMPLE_INTERVAL_S)
    wall_s, result = time.perf_counter() - started, json.loads((folder / "out.json").read_text())
    assert result["done_now"] == result["total"], result["failed"]
    return Run(result, wall_s, sum(os.times()[2:4]) - cpu_s, memory_mib)


def deepseek(folder: Path) -> bool:
    run = sweep(folder, DEEPSEEK, 2)
    statuses = [cell["status"] for cell in run.result["cells"]]
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    print(f"DeepSeek-V3 on 8 to 131,072 GPUs ({tally}): {run.wall_s:.1f} s, {run.cpu_s:.1f} s of CPU")
    return run.wall_s <= DEEPSEEK_LIMIT_S and "budget" not in statuses


def workers(folder: Path) -> bool:
    runs, flat = {count: sweep(folder, WIDE, count) for count in (1, 2)}, True
    for count, run in runs.items():
        quarter = len(run.memory_mib) // 4
        memory = [median(run.memory_mib[part * quarter : (part + 1) * quarter]) for part in range(4)]
        flat &= memory[3] <= MOST_MEMORY_GROWTH * memory[1]
        times = f"{run.wall_s:.1f} s, {run.cpu_s:.1f} s of CPU"
        print(f"{run.result['total']} cells, {count} at a time: {times}; MiB by quarter: {[*map(round, memory)]}")
    speedup = runs[1].wall_s / runs[2].wall_s
    print(f"two workers are {speedup:.2f} times as fast as one")
    return flat and speedup >= LEAST_SPEEDUP


def h100_job(model: str, framework: str, seq_len: int, batch: int, num_gpus: int | None = None) -> Job:
    train, cluster = {"seq_len": seq_len, "global_batch_size": batch}, {"gpu": "H100", "num_gpus": num_gpus}
    return load_job({"model": model, "cluster": cluster, "train": train, "software": {"framework": framework}})


def size(folder: Path) -> bool:
    slowest_s = 0.0
    for model, framework, seq_len, batch in SIZED:
        job = h100_job(model, framework, seq_len, batch)
        started = time.process_time()
        (space,) = spaces_of(job)
        found = fewest_that_fit(replace(space, num_gpus=counts_to_try(job, space)))
        slowest_s = max(slowest_s, cpu_s := time.process_time() - started)
        print(f"the fewest H100s that fit {model} under {framework}: {found.num_gpus}, in {cpu_s:.2f} s of CPU")
    return slowest_s <= LIMIT_S


def refine(folder: Path) -> bool:
    met = True
    for *settings, precision in REFINED:
        job, results, words = h100_job(*settings), [], []
        for refined in (False, True):
            started = time.process_time()
            results.append(
                run_search(load_job(job, overrides={"search.refine": refined, "train.precision": precision}))
            )
            step = f"{results[-1].plans[0].step_time_s:.2f} s a step" if results[-1].plans else "nothing fits"
            words.append(f"{step} in {time.process_time() - started:.1f} s of CPU")
        print(f"{settings}: unrefined, {words[0]}; refined, {words[1]}; any split {results[1].gap_any_split:.1%}")
        met &= results[1].gap_any_split <= MOST_GAP_ANY_SPLIT
    return met


def queries(folder: Path) -> bool:
    """On made-up plans, of which a tenth have been replanned."""
    db = folder / "million.db"
    with open_store(db) as store:
        fill(store, STORED_PLANS)
        with store.writing() as connection:
            replanned = "UPDATE search_records SET replaces_search_id = search_id - 1 WHERE search_id % 10 = 0"
            connection.exec_driver_sql(replanned)
            typical = "total_tokens = 1000000000000, seq_len = 4096, global_batch_size = 1024, precision = 'bf16'"
            connection.exec_driver_sql(f"UPDATE plan_records SET {typical}")
    page = (Path(__file__).parent.parent / "docs" / "database.md").read_text()
    documented = re.findall(r"^### ([^\n]+)\n(?:(?!^#).)*?```sql\n(.*?)```", page, re.DOTALL | re.MULTILINE)
    slowest_s = 0.0
    for title, arguments in [("plans", ["plans"]), *((title, ["sql", query]) for title, query in documented)]:
        wall_s, cpu_s = best_times([*arguments, "--db", str(db)])
        slowest_s = max(slowest_s, wall_s)
        print(f"{title:45} {wall_s:.2f} s, {cpu_s:.2f} s of CPU")
    return slowest_s <= LIMIT_S


def main() -> int:
    parts = {part.__name__: part for part in (deepseek, workers, size, refine, queries)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)  # as the command does
    missed = []
    for name in sys.argv[1:] or parts:
        print(f"-- {name}; load average {psutil.getloadavg()[0]:.1f}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if not parts[name](Path(folder)):
                missed.append(name)
    print(f"missed: {', '.join(missed)}" if missed else "every target is met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
