"""Times `meshplan plans` and typical queries, as whole processes, on a database of a million made-up plans.

python scripts/bench_store.py [--plans N] [--db PATH_OR_URL]

An existing --db that already holds plans is timed as it is. Only the rows behind the views are made: the plans have
no stored estimate, which no view reads.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sqlalchemy import insert

from meshplan import load_job
from meshplan.models.catalogue import builtin_gpus, builtin_models
from meshplan.models.inputs.jobs import job_to_dict
from meshplan.storage import schema
from meshplan.storage.plans import count_plans
from meshplan.storage.store import Store, open_store

LIMIT_S = 1.0
REPEATS = 3
PLANS_A_SEARCH = 10
SEARCHES_A_WRITE = 1000
COMMANDS = {
    "plans": ["plans"],
    "plans of a model on a GPU": ["plans", "--model", "deepseek-v3", "--gpu", "H800"],
    "plans of a model": ["plans", "--model", "deepseek-v3"],
    "plans by cost": ["plans", "--sort", "cost"],
    "stale plans": ["plans", "--stale"],
    "plans that match nothing": ["plans", "--num-gpus", "7"],
    "cheapest under 30 days": ["sql", "SELECT * FROM plans WHERE train_days < 30 AND cost > 0 ORDER BY cost LIMIT 5"],
    "best per GPU, one model": [
        "sql",
        "SELECT gpu, min(step_time_s) FROM plans WHERE model = 'deepseek-v3' GROUP BY gpu",
    ],
    "best per GPU, all models": ["sql", "SELECT gpu, max(mfu) FROM plans GROUP BY gpu"],
    "best per model and GPU": ["sql", "SELECT model, gpu, min(gpu_hours) FROM plans GROUP BY model, gpu"],
    "count of stale plans": ["sql", "SELECT count(*) FROM plans WHERE stale"],
    "winners with their search": [
        "sql",
        "SELECT name, mfu FROM plans JOIN searches USING (search_id) WHERE rank = 1 ORDER BY mfu DESC LIMIT 5",
    ],
}


def fill(store: Store, plans: int) -> None:
    dice = random.Random(0)
    models, gpus = [model.name for model in builtin_models()], [gpu.name for gpu in builtin_gpus()]
    job = load_job({"model": models[0], "cluster": {"gpu": gpus[0]}, "train": {"seq_len": 1, "global_batch_size": 1}})
    search = _filler(schema.search_records) | {"status": "proven", "job_json": json.dumps(job_to_dict(job))}
    plan = _filler(schema.plan_records) | {"framework": "megatron", "recompute": "selective", "schedule": "1f1b"}
    figures = ("step_time_s", "peak_memory_gib", "mfu", "train_days", "gpu_hours", "cost", "tokens_per_s")
    searches = plans // PLANS_A_SEARCH
    for first in range(0, searches, SEARCHES_A_WRITE):
        with store.writing() as connection:
            new_searches = insert(schema.search_records).returning(schema.search_records.c.search_id)
            rows = []
            for search_id in connection.scalars(new_searches, [search] * min(SEARCHES_A_WRITE, searches - first)).all():
                cell = {"search_id": search_id, "model": dice.choice(models), "gpu": dice.choice(gpus)}
                cell["num_gpus"] = 8 << dice.randrange(12)
                for rank in range(1, PLANS_A_SEARCH + 1):
                    rows.append(plan | cell | {"rank": rank} | {name: dice.uniform(1, 100) for name in figures})
            connection.execute(insert(schema.plan_records), rows)
    with store.writing() as connection:
        table = {"gpu": gpus[0], "source": "benchmark", "content_json": "{}"}
        table_id = connection.execute(insert(schema.cost_table_records), table).inserted_primary_key[0]
        connection.execute(insert(schema.active_cost_tables), {"gpu": gpus[0], "cost_table_id": table_id})
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")  # a server does this by itself within a minute


def _filler(table):
    required = (column for column in table.c if not (column.nullable or column.primary_key or column.default))
    return {column.name: column.type.python_type(1) for column in required}


def best_times(arguments: list[str]) -> tuple[float, float]:
    """Wall and CPU seconds."""
    times = []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "meshplan.planner.cli.main", *arguments], check=True, capture_output=True)
        times.append((time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu))
    return min(wall for wall, _ in times), min(cpu for _, cpu in times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plans", type=int, default=1_000_000)
    parser.add_argument("--db", help="default: a temporary file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = options.db or str(Path(folder, "plans.db"))
        with open_store(db) as store:
            if not count_plans(store):
                fill(store, options.plans)
            print(f"{count_plans(store):,} plans; the best of {REPEATS} runs\n{'':30}  wall s   CPU s")
        slowest = 0.0
        for name, arguments in {"start-up alone": ["sql", "SELECT 1"], **COMMANDS}.items():
            wall, cpu = best_times([*arguments, "--db", db])
            slowest = max(slowest, wall)
            print(f"{name:30}  {wall:6.2f}  {cpu:6.2f}", flush=True)
    return int(slowest > LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
