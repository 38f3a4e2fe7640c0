"""A search whose time runs out while it is still solving."""

import meshplan
from meshplan.planner.search import run


def test_it_covers_every_gpu_and_its_gap_holds_for_what_it_skipped(monkeypatch):
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": ["a100", "h100"], "num_gpus": [256, 512]},
        "train": {"seq_len": 2048, "global_batch_size": 256},
        "layout": {"pp": [1, 2, 4], "recompute": "none"},
        "search": {"top": 3, "time_budget_s": 60},
    }
    whole = run.run_search(meshplan.load_job(job))
    monkeypatch.setattr(run, "LEAST_SOLVING_S", 0)
    cut = run.run_search(meshplan.load_job(job, overrides={"search.time_budget_s": 0}))
    assert (whole.status, cut.status, len(cut.plans)) == ("proven", "budget", 3)
    assert cut.feasible_layouts < whole.feasible_layouts
    assert "unsolved" in cut.warnings[0]
    assert cut.plans[0].gpu == whole.plans[0].gpu == "H100_80G_SXM"
    assert cut.plans[-1].step_time_s * (1 - cut.gap) <= whole.plans[0].step_time_s
