"""Each query of the manual, on a real sweep that was then recalibrated, against the same question asked in Python."""

import json
import re
from pathlib import Path

from meshplan.models.catalogue import find_gpu
from meshplan.planner.calibration.tables import table_content
from meshplan.planner.sweeps import local
from meshplan.planner.sweeps.tasks import run_task
from meshplan.storage.cost_tables import save_table, set_active_table
from meshplan.storage.store import open_store

PAGE = Path(__file__).parents[2] / "docs" / "database.md"
QUERIES = dict(re.findall(r"^### ([^\n]+)\n(?:(?!^#).)*?```sql\n(.*?)```", PAGE.read_text(), re.DOTALL | re.MULTILINE))
MODEL, H100, A100 = "llama-3.1-8b", "H100_80G_SXM", "A100_80G_SXM"
SWEEP = {
    "model": MODEL,
    "cluster": {"gpu": [H100, A100], "num_gpus": [1, 8, 64, 256], "price_per_gpu_hour": {H100: 3, A100: 1}},
    "train": {"seq_len": 4096, "global_batch_size": 1024, "total_tokens": "1T", "precision": ["bf16", "fp8"]},
    "layout": {"pp": 1, "cp": 1, "zero": 1, "recompute": "none"},
    "search": {"top": 3, "refine": False},
}


def test_each_query_answers_its_question(cli, any_db, tmp_path, monkeypatch):
    unasked = dict(QUERIES)

    def run(*args):
        outcome = cli(*args, "--json", "--db", any_db)
        assert outcome.code == 0, outcome.err
        return outcome.json

    def answer(title, *columns):
        rows = run("sql", unasked.pop(title))
        assert rows, title
        return [tuple(row[column] for column in columns) if columns[1:] else row[columns[0]] for row in rows]

    monkeypatch.setattr(local, "run_locally", lambda tasks, *_: ((task, run_task(task)) for task in tasks))
    (tmp_path / "sweep.json").write_text(json.dumps(SWEEP))
    run(
        "sweep",
        tmp_path / "sweep.json",
        "--gpu",
        H100,
        "--num-gpus",
        64,
        "--precision",
        "bf16",
        "--price-per-gpu-hour",
        3,
    )
    cells = run("sweep", tmp_path / "sweep.json")["cells"]
    with open_store(any_db) as store:
        content, factors = table_content(find_gpu(A100), [], None, {}, {}), {"megatron": {"matmul": 1.2}}
        set_active_table(store, A100, save_table(store, A100, "test", content, factors))
    run("replan")

    plans = run("sql", "SELECT * FROM plans ORDER BY plan_id")
    best = [plan for plan in plans if plan["rank"] == 1 and not plan["stale"]]

    def fastest(**wanted):
        alike = [plan for plan in best if wanted.items() <= plan.items()]
        return max(alike, key=lambda plan: plan["tokens_per_s"])

    def ids(chosen, order):
        return [plan["plan_id"] for plan in sorted(chosen, key=lambda plan: plan[order])]

    recommended = [plan for plan in plans if plan["recommended"] and not plan["stale"]]
    assert answer("What to run, and what to budget", "plan_id") == ids(recommended, "expected_days")[:5]
    in_time = [plan for plan in best if plan["train_days"] < 30]
    assert answer("The cheapest plans under 30 days", "plan_id") == ids(in_time, "cost")[:5]
    assert answer("The best layout on each GPU", "plan_id") == [
        fastest(gpu=g, num_gpus=64)["plan_id"] for g in (H100, A100)
    ]
    old = [plan for plan in plans if plan["stale"] and plan["rank"] == 1]
    pairs = [(plan, fastest(gpu=A100, num_gpus=plan["num_gpus"])) for plan in old]
    assert sorted(answer("What recalibration changed", "old_plan", "new_plan", "time_ratio")) == [
        (before["plan_id"], after["plan_id"], after["step_time_s"] / before["step_time_s"]) for before, after in pairs
    ]
    assert answer("How throughput scales", "num_gpus", "tokens_per_s") == [
        (count, fastest(gpu=H100, num_gpus=count)["tokens_per_s"]) for count in (8, 64, 256)
    ]
    front = [p for p in best if not any(q["train_days"] < p["train_days"] and q["cost"] <= p["cost"] for q in best)]
    assert answer("The Pareto front of days against cost", "plan_id") == ids(front, "train_days")
    assert answer("The smallest cluster that has a plan", "gpu", "fewest_gpus") == [(A100, 8), (H100, 8)]
    close = [p for p in plans if p["search_id"] == 1 and p["step_time_s"] <= 1.05 * plans[0]["step_time_s"]]
    assert answer("Nearly as fast, with more memory to spare", "plan_id") == ids(close, "peak_memory_gib")
    fp8, bf16 = (fastest(gpu=H100, num_gpus=8, precision=name)["tokens_per_s"] for name in ("fp8", "bf16"))
    assert {(H100, 8, fp8 / bf16), (A100, 8, None)} <= set(answer("What fp8 gains", "gpu", "num_gpus", "speedup"))
    assert answer("How many plans are stale", "gpu", "stale_plans") == [(A100, sum(plan["stale"] for plan in plans))]
    unfit = {cell["search_id"] for cell in cells if cell["status"] == "infeasible"}
    listed = answer("Searches without a proven plan", "search_id")
    assert (unfit <= set(listed), len(listed)) == (True, 4)  # three on one GPU, and the one of those that was replanned
    assert answer("Why cells of a sweep failed", "gpu", "cells") == [(A100, 4)]
    assert (unasked, len(QUERIES)) == ({}, PAGE.read_text().count("```sql"))
