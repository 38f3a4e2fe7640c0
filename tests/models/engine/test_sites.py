import numpy as np
import pytest

from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.estimates.sites import (
    Belief,
    draw_sites,
    explanations,
    run_spread,
    step_times_at,
    unknown_site,
)
from meshplan.models.hardware.table import CostTable
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.site_spread import SITE_FACTORS
from meshplan.planner.search.recommend import recommend


def job(model="llama-3.1-8b", num_gpus=32, framework="megatron", train=None, software=None, **layout):
    return load_job(
        {
            "model": model,
            "cluster": {"gpu": "H100", "num_gpus": num_gpus},
            "train": {"seq_len": 4096, "global_batch_size": 64, **(train or {})},
            "software": {"framework": framework, **(software or {})},
            "layout": layout,
        }
    )


def placed(of):
    workload = workload_of(of)
    return workload, layout_of_job(workload, of)


def table_of(of, logs, covariance=None):
    name = of.software.framework
    return CostTable(
        fallback=workload_of(of).setup.table,
        factors={name: dict(zip(SITE_FACTORS, np.exp(logs), strict=True))},
        covariances=None if covariance is None else {name: covariance},
    )


def width(estimate):
    low, high = estimate.step_time_interval_s
    return high / low


JOBS = {
    "pipeline": lambda: job(tp=2, pp=4, vpp=2, cp=2),
    "experts": lambda: job("qwen3-30b-a3b", ep=16, pp=2, software={"dispatcher": "deepep", "routing": "dropless"}),
    "sharded": lambda: job(framework="torchtitan", zero=3, recompute="full"),
    "offload": lambda: job(framework="deepspeed", zero=3, offload={"optimizer": True, "weights": True}),
    "muon": lambda: job(train={"optimizer": "muon"}, tp=2),
}


@pytest.mark.parametrize("name", JOBS)
def test_many_sites_at_once_give_what_each_sites_own_table_gives(name):
    of, sites = JOBS[name](), np.random.default_rng(0).normal(0, 0.6, (3, len(SITE_FACTORS)))
    alone_s = [estimate_job(of, table_of(of, site)).step_time_s for site in sites]
    assert step_times_at(*placed(of), sites) == pytest.approx(alone_s, rel=1e-9)


def test_the_drawn_sites_have_the_beliefs_mean_and_covariance():
    root = np.random.default_rng(1).normal(size=(len(SITE_FACTORS),) * 2)
    belief = Belief(root[0], root @ root.T)
    sites = draw_sites(belief)
    assert sites.mean(axis=0) == pytest.approx(belief.mean)
    assert np.cov(sites.T, bias=True) == pytest.approx(belief.covariance)


@pytest.mark.parametrize("name", ["pipeline", "experts", "sharded"])
def test_the_expected_time_and_range_are_those_of_many_random_sites(name):
    (workload, layout), random = placed(JOBS[name]()), np.random.default_rng(2)
    times_s = step_times_at(workload, layout, random.multivariate_normal(*unknown_site(workload), 1500))
    measured_s = times_s * np.exp(random.logistic(0, run_spread(workload) * 3**0.5 / np.pi, (20, len(times_s))))
    estimate = estimate_layout(workload, layout)
    low_s, high_s = estimate.step_time_interval_s
    assert estimate.expected_step_time_s == pytest.approx(times_s.mean(), rel=0.04)
    assert (measured_s < low_s).mean() == pytest.approx(0.1, abs=0.04)
    assert (measured_s > high_s).mean() == pytest.approx(0.1, abs=0.04)


def test_the_range_is_wider_where_a_layout_leans_on_the_host_or_the_network():
    short = {"seq_len": 1024}
    safe = estimate_job(job(num_gpus=8, train=short, micro_batch_size=8))
    for risky in (job(num_gpus=8, train=short, tp=8), job(num_gpus=64, framework="torchtitan", train=short, zero=3)):
        estimate = estimate_job(risky)
        assert width(estimate) > 1.4 * width(safe)
        assert (
            estimate.expected_step_time_s / estimate.step_time_s > safe.expected_step_time_s / safe.step_time_s + 0.05
        )


def test_a_site_that_is_known_leaves_only_the_models_own_error():
    of = job(tp=8)
    known = estimate_job(of, table_of(of, np.full(len(SITE_FACTORS), 0.3), np.zeros((len(SITE_FACTORS),) * 2)))
    assert known.expected_step_time_s == pytest.approx(known.step_time_s)
    ninth_decile = np.log(9) * run_spread(workload_of(of)) * 3**0.5 / np.pi
    assert known.step_time_interval_s == pytest.approx(known.step_time_s * np.exp([-ninth_decile, ninth_decile]), 1e-3)


def test_without_data_parallelism_no_time_goes_to_it():
    parts = estimate_job(job("llama-3.2-1b", tp=8, pp=4)).time_breakdown_s  # whose embedding both ends share
    assert parts["dp"] == pytest.approx(0, abs=1e-9)
    assert parts["stragglers"] > 0


def test_a_slow_network_is_named_as_the_cause_of_its_slow_step():
    of = job(num_gpus=64, framework="torchtitan", zero=3)
    measured_s = estimate_job(of, table_of(of, np.log([5 if name == "scaleout" else 1 for name in SITE_FACTORS])))
    likeliest = explanations(*placed(of), measured_s.step_time_s)[0]
    assert (likeliest.factor, likeliest.times) == ("scaleout", pytest.approx(5, rel=0.05))


@pytest.mark.parametrize(
    ("settings", "slowed"),
    [
        ({"framework": "torchtitan", "zero": 3}, True),
        ({"tp": 8}, False),  # each ring has one rank in a node
        ({"model": "qwen3-30b-a3b", "num_gpus": 16, "tp": 2, "pp": 2, "ep": 8}, False),  # only sends leave a node
    ],
)
def test_only_rings_over_several_nics_of_a_node_take_the_rails_factor(settings, slowed):
    of, poor = job(**settings), np.log([4 if name == "rails" else 1 for name in SITE_FACTORS])
    ratio = estimate_job(of, table_of(of, poor)).step_time_s / estimate_job(of).step_time_s
    assert ratio > 1.1 if slowed else ratio == pytest.approx(1, abs=1e-3)


def test_a_slightly_slower_plan_is_recommended_over_one_that_needs_a_quick_host():
    jobs = [job(num_gpus=8, train={"seq_len": 1024}, **layout) for layout in ({"tp": 8}, {"micro_batch_size": 8})]
    plans, workloads = [estimate_job(each) for each in jobs], [workload_of(each) for each in jobs]
    rank, because = recommend(plans, [1.0, 1.02], workloads)
    assert rank == 2 and "2.0% behind" in because and "host" in because
    assert recommend(plans, [1.0, 2.0], workloads) == (1, None)
