"""A search whose time runs out, and one past the limit on layouts."""

import pytest

import meshplan
from meshplan.planner.search import run


def test_it_covers_every_gpu_and_its_gap_holds_for_what_it_skipped():
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": ["a100", "h100"], "num_gpus": [256, 512]},
        "train": {"seq_len": 2048, "global_batch_size": 256},
        "layout": {"pp": [1, 2, 4], "recompute": "none"},
        "search": {"top": 3, "time_budget_s": 60},
    }
    whole = run.run_search(meshplan.load_job(job))
    cut = run.run_search(meshplan.load_job(job, overrides={"search.time_budget_s": 0}))
    assert (whole.status, cut.status, len(cut.plans)) == ("proven", "budget", 3)
    assert cut.feasible_layouts < whole.feasible_layouts
    assert "unsolved" in cut.warnings[0]
    assert cut.plans[0].gpu == whole.plans[0].gpu == "H100_80G_SXM"
    assert cut.plans[-1].step_time_s * (1 - cut.gap) <= whole.plans[0].step_time_s


SMALL = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 64},
    "train": {"seq_len": 4096, "global_batch_size": 256},
}


def test_the_budget_goes_before_the_places_asked_for():
    result = run.run_search(meshplan.load_job(SMALL | {"search": {"top": 1000, "time_budget_s": 0}}))
    assert (result.status, len(result.plans)) == ("budget", 10)
    assert result.simulated < 100
    assert "10 of the 1,000 places" in result.warnings[-1]


def test_the_limit_refuses_before_the_layouts_are_priced(monkeypatch):
    priced = []
    monkeypatch.setattr(run, "MAX_FEASIBLE_LAYOUTS", 200)
    monkeypatch.setattr(run, "PRICED_AT_ONCE", 0)
    monkeypatch.setattr(run, "bounded", lambda *arguments: priced.append(arguments))
    with pytest.raises(meshplan.InputError, match="feasible layouts"):
        run.run_search(meshplan.load_job(SMALL))
    assert not priced


def test_pricing_later_gives_the_same_plans(monkeypatch):
    job = meshplan.load_job(SMALL | {"layout": {"pp": [1, 2], "cp": 1}})
    at_once = run.run_search(job).plans
    monkeypatch.setattr(run, "PRICED_AT_ONCE", 50)
    assert run.run_search(job).plans == at_once
