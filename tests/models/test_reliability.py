"""The goodput formula against a simulation of failures, and against Young's approximation."""

import random
from math import sqrt

import pytest

import meshplan
from meshplan.models.estimates.reliability import best_goodput
from meshplan.models.jobs.job import Reliability

YEAR_S = 365.25 * 86400
PARAMETERS = 10**11  # a checkpoint of 1,200 GB


def simulated_goodput(between_s, interval_s, checkpoint_s, restart_s, failures=40_000):
    """After each failure the job restarts, then trains and checkpoints in turn. Only checkpointed work counts."""
    dice = random.Random(0)
    lives_s = [dice.expovariate(1 / between_s) for _ in range(failures)]
    saved_s = sum(max(life_s - restart_s, 0) // (interval_s + checkpoint_s) * interval_s for life_s in lives_s)
    return saved_s / sum(lives_s)


@pytest.mark.parametrize(
    ("gpus", "rate", "gb_per_s", "restart_s"), [(1024, 0.2, 10, 600), (16384, 0.2, 20, 900), (131072, 0.5, 5, 300)]
)
def test_a_simulation_has_that_goodput_and_no_better_interval(gpus, rate, gb_per_s, restart_s):
    reliability = Reliability(failures_per_gpu_year=rate, checkpoint_gb_per_s=gb_per_s, restart_s=restart_s)
    interval_s, goodput = best_goodput(reliability, gpus, 12 * PARAMETERS)
    half, best, double = (
        simulated_goodput(YEAR_S / (rate * gpus), factor * interval_s, 1200 / gb_per_s, restart_s)
        for factor in (0.5, 1, 2)
    )
    assert best == pytest.approx(goodput, rel=0.02)
    assert 1 - best == pytest.approx(1 - goodput, rel=0.02)
    assert best > max(half, double)


@pytest.mark.parametrize("rate", [1e-3, 1e-6, 1e-9])
def test_rare_failures_give_youngs_interval(rate):
    reliability = Reliability(failures_per_gpu_year=rate, checkpoint_gb_per_s=100, restart_s=60)
    interval_s, goodput = best_goodput(reliability, 8, 12 * PARAMETERS)
    assert interval_s == pytest.approx(sqrt(2 * 12 * YEAR_S / (8 * rate)), rel=1e-3)
    assert 0.999 < goodput < 1


def job(rate, **sections):
    return {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": "h100", "num_gpus": 8, "price_per_gpu_hour": 2},
        "train": {"seq_len": 2048, "global_batch_size": 512, "total_tokens": "1T"},
        "reliability": {"failures_per_gpu_year": rate, "checkpoint_gb_per_s": 1, "restart_s": 3600},
    } | sections


def test_an_estimate_stretches_days_and_cost_by_the_goodput():
    estimate = meshplan.estimate(job(100))
    run = estimate.with_failures
    assert run.goodput < 0.95
    for figure in ("train_days", "gpu_hours", "cost"):
        assert getattr(run, figure) == pytest.approx(getattr(estimate, figure) / run.goodput)


def test_without_failures_nothing_changes():
    estimate = meshplan.estimate(job(0))
    run = estimate.with_failures
    assert (run.goodput, run.checkpoint_interval_s, run.train_days) == (1, None, estimate.train_days)


def test_failures_can_make_the_smaller_cluster_the_faster():
    sections = {"cluster": {"gpu": "h100", "num_gpus": [8, 64]}, "layout": {"pp": 1}, "search": {"top": 1}}
    assert [meshplan.search(job(rate, **sections), store=False).plans[0].num_gpus for rate in (0, 1000)] == [64, 8]


def test_a_job_that_could_never_checkpoint_is_bad_input():
    with pytest.raises(meshplan.InputError, match="Check the units"):
        meshplan.estimate(job(1000, cluster={"gpu": "h100", "num_gpus": 512}))
