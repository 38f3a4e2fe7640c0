"""Times `allocate` on 20 jobs and three GPU types, once their searches are stored, against first come, first served.

    python scripts/bench_allocate.py [--db FILE] [--seeds 3]

The first run searches every job at every size, which takes minutes. With --db, later runs reuse those searches.
"""

import argparse
import random
import tempfile
import time
from math import inf
from pathlib import Path
from typing import Any

import meshplan
from meshplan.models.inputs.fleets import load_fleet
from meshplan.planner.allocation.menu import Menu
from meshplan.planner.allocation.problem import Problem, first_come, makespan_days, spend
from meshplan.planner.allocation.sizes import cells_of
from meshplan.planner.cli.sweeping import run_sweep
from meshplan.storage.store import open_store

POOLS = [
    {"gpu": "h100", "num_gpus": 1024, "price_per_gpu_hour": 2.0},
    {"gpu": "b200", "num_gpus": 256, "price_per_gpu_hour": 4.5},
    {"gpu": "a100", "num_gpus": 512, "price_per_gpu_hour": 1.1},
]
# Each model with its batch and its trillions of tokens.
RUNS = {
    "llama-3.2-1b": (256, (0.5, 1, 2, 4)),
    "llama-3.1-8b": (512, (0.1, 0.3, 0.7, 1.5, 2)),
    "qwen3-30b-a3b": (1024, (0.1, 0.25, 0.6)),
    "llama-3.1-70b": (1024, (0.05, 0.15, 0.4, 0.8)),
    "mixtral-8x7b": (1024, (0.1, 0.2, 0.5, 1)),
}
RELIABILITY = {"failures_per_gpu_year": 0.2, "checkpoint_gb_per_s": 50, "restart_s": 900}
WAITING_JOBS, DUE_JOBS = 5, 5


def jobs_in_random_order(draw: random.Random) -> list[dict[str, Any]]:
    jobs: list[dict[str, Any]] = [
        {
            "name": f"{model} on {tokens}T",
            "job": {
                "model": model,
                "train": {"seq_len": 4096, "global_batch_size": batch, "total_tokens": f"{tokens}T"},
                "search": {"top": 3, "refine": False},
                "reliability": RELIABILITY,
            },
        }
        for model, (batch, amounts) in RUNS.items()
        for tokens in amounts
    ]
    draw.shuffle(jobs)
    for later in draw.sample(range(1, len(jobs)), WAITING_JOBS):
        jobs[later]["after"] = jobs[draw.randrange(later)]["name"]
    return jobs


def searched_problem(file: dict[str, Any], db: Path) -> Problem:
    fleet = load_fleet(file)
    with open_store(db) as store:
        menu, cells = Menu(fleet, store, lambda sweep: run_sweep(sweep, None, None)), list(cells_of(fleet))
        menu.search(cells)
        return menu.problem(cells)


def compare(seed: int, db: Path) -> None:
    """First come, first served sets some deadlines, and the cost objective's last day: all can then be met."""
    draw = random.Random(seed)
    jobs = jobs_in_random_order(draw)
    queue = first_come(searched_problem({"fleet": POOLS, "jobs": jobs}, db))
    for job in draw.sample(range(len(jobs)), DUE_JOBS):
        jobs[job]["deadline_days"] = 1.25 * queue[job].end_day
    all_due = [job | {"deadline_days": min(job.get("deadline_days", inf), makespan_days(queue))} for job in jobs]
    for objective, entries in (("makespan", jobs), ("cost", all_due)):
        wall_s, cpu_s = time.monotonic(), time.process_time()
        found = meshplan.allocate({"fleet": POOLS, "jobs": entries, "objective": objective}, db)
        wall_s, cpu_s = time.monotonic() - wall_s, time.process_time() - cpu_s
        assert found.makespan_days and found.cost
        days, cost = found.makespan_days / makespan_days(queue) - 1, found.cost / spend(queue) - 1
        print(
            f"seed {seed}, {objective:8}: {found.status}, gap {found.gap:.2%}, {wall_s:.0f} s ({cpu_s:.0f} CPU s); "
            f"{found.makespan_days:.1f} days ({days:+.1%} on first come), cost {found.cost:,.0f} ({cost:+.1%})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.seeds):
            compare(seed, arguments.db or Path(folder, "meshplan.db"))


if __name__ == "__main__":
    main()
