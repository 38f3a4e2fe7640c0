"""A search whose time runs out, and one past the limit on layouts."""

from itertools import count

import pytest

import meshplan
from meshplan.planner.search import run, solve
from meshplan.planner.search.refine import lattice

SMALL = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 64},
    "train": {"seq_len": 4096, "global_batch_size": 256},
}


def search(job, **settings):
    return run.run_search(meshplan.load_job(job | {"search": settings}))


def test_it_covers_every_gpu_and_its_gap_holds_for_what_it_skipped():
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": ["a100", "h100"], "num_gpus": [256, 512]},
        "train": {"seq_len": 2048, "global_batch_size": 256},
        "layout": {"pp": [1, 2, 4], "recompute": "none"},
    }
    whole, cut = (search(job, top=3, time_budget_s=seconds, refine=False) for seconds in (60, 0))
    assert (whole.status, cut.status, len(cut.plans)) == ("proven", "budget", 3)
    assert cut.feasible_layouts < whole.feasible_layouts
    assert "unsolved" in cut.warnings[0]
    assert cut.plans[0].gpu == whole.plans[0].gpu == "H100_80G_SXM"
    assert cut.plans[-1].step_time_s * (1 - cut.gap) <= whole.plans[0].step_time_s


def test_wherever_a_refined_search_is_stopped_its_gaps_hold(monkeypatch):
    job = SMALL | {"layout": {"pp": [1, 2], "vpp": [1, 2], "cp": 1, "zero": 1, "micro_batch_size": [1, 4]}}
    whole = search(job, top=3)
    for checks in (0, 4, 12):
        monkeypatch.setattr(run, "timer", lambda _, clock=count(), last=checks: lambda: next(clock) >= last)  # noqa: B008
        cut = search(job, top=3)
        assert (cut.status, len(cut.plans)) == ("budget", 3)
        assert cut.plans[0].step_time_s * (1 - cut.gap_any_split) <= whole.plans[0].step_time_s
        for found, best in zip(cut.plans, whole.plans, strict=True):
            assert found.step_time_s * (1 - cut.gap) <= best.step_time_s


@pytest.mark.parametrize("refine", [False, True])
def test_the_budget_goes_before_the_places_asked_for(refine):
    result = search(SMALL, top=1000, time_budget_s=0, refine=refine)
    assert (result.status, len(result.plans)) == ("budget", 10)
    assert result.simulated < 100
    assert "10 of the 1,000 places" in result.warnings[-1]


@pytest.mark.parametrize("refine", [False, True])
def test_the_limit_refuses_before_the_layouts_are_priced(monkeypatch, refine):
    priced = []
    monkeypatch.setattr(solve, "MAX_FEASIBLE_LAYOUTS", 200)
    monkeypatch.setattr(run, "PRICED_AT_ONCE", 0)
    monkeypatch.setattr(run, "bounded", lambda *arguments: priced.append(arguments))
    monkeypatch.setattr(lattice, "spread", lambda *arguments: priced.append(arguments))
    with pytest.raises(meshplan.InputError, match="feasible layouts"):
        search(SMALL, refine=refine)
    assert not priced


def test_pricing_later_gives_the_same_plans(monkeypatch):
    job = SMALL | {"layout": {"pp": [1, 2], "cp": 1}}
    at_once = search(job, refine=False).plans
    monkeypatch.setattr(run, "PRICED_AT_ONCE", 50)
    assert search(job, refine=False).plans == at_once
