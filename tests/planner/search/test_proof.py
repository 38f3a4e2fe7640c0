"""The bound against the timeline, and a search's plans against simulating everything."""

import os
import random

import numpy as np
import pytest

from meshplan.models.costs.bound import lower_bound
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layout.schedules import SCHEDULES
from meshplan.planner.search.run import run_search, spaces_of
from meshplan.planner.search.solve import feasible_layouts

SEEDS = range(int(os.environ.get("MESHPLAN_TEST_SEEDS", "5")))
OBJECTIVES = {
    "time": lambda step_s, gpus, price: step_s,
    "gpu_hours": lambda step_s, gpus, price: step_s * gpus,
    "cost": lambda step_s, gpus, price: step_s * gpus * price,
    "balanced": lambda step_s, gpus, price: step_s * step_s * gpus,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_bound_never_exceeds_the_timeline(random_job, whole_space, schedule, seed):
    """Also for layouts that would not launch, and with the costs of pieces and sends scrambled."""
    (space,) = spaces_of(random_job(200 + seed, counts=(8, 12), pins={"schedule": schedule}, degrees="auto"))
    prices, draw, checked = LayoutPrices(space.workload), random.Random(seed), 0
    for pipeline, layouts, _, _ in whole_space(space):
        batch = space.workload.train.global_batch_size
        layouts = [
            axes
            for axes in draw.sample(layouts, min(len(layouts), 200))
            if batch % (axes.mesh.dp * axes.micro.micro_batch_size) == 0
            and axes.mesh.stage_gpus % (axes.sharding.shard_size * axes.mesh.tp) == 0
        ][:6]
        if not layouts:
            continue
        costs = StepCosts(prices, pipeline, layouts)
        for _ in range(2):
            for index, bound_s in enumerate(lower_bound(costs).step_s):
                assert 0 < bound_s <= costs.simulate(index)[0], (pipeline.pp, pipeline.vpp, layouts[index])
                checked += 1
            costs.pieces = costs.pieces._make(
                times * np.reshape([10 ** draw.uniform(-1, 1) for _ in times[..., 0].flat], (*times.shape[:-1], 1))
                for times in costs.pieces
            )
            if pipeline.pp > 1:
                costs.send_s[-1] *= 10 ** draw.uniform(0, 2)
    assert checked


def with_settings(job, **settings):
    return job.model_copy(update={"search": job.search.model_copy(update=settings)})


def on_two_gpu_types(job):
    (gpu,) = job.cluster.gpus
    slower = gpu.model_copy(update={"name": "slower", "bf16_tflops": 0.8 * gpu.bf16_tflops})
    cluster = job.cluster.model_copy(update={"gpus": (gpu, slower), "prices_per_gpu_hour": (2.0, 1.7)})
    return job.model_copy(update={"cluster": cluster})


def simulate_everything(job):
    rows = []
    for space in spaces_of(job):
        prices = LayoutPrices(space.workload)
        for feasible in feasible_layouts(space):
            for axes in feasible.layouts:
                step_s = StepCosts(prices, feasible.pipeline, [axes]).simulate(0)[0]
                rows.append((step_s, axes.mesh.stage_gpus * feasible.pipeline.pp, space.workload.price_per_gpu_hour))
    return rows


def values_of(job, plans):
    prices = dict(zip((gpu.name for gpu in job.cluster.gpus), job.cluster.prices_per_gpu_hour, strict=True))
    return [OBJECTIVES[job.search.objective](plan.step_time_s, plan.num_gpus, prices[plan.gpu]) for plan in plans]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_top_plans_equal_simulating_everything(random_job, seed):
    pins = {"pp": [1, 2, 3], "vpp": [1, 2], "cp": 1, "micro_batch_size": [1, 2]}
    job = on_two_gpu_types(random_job(300 + seed, counts=(4, 6), pins=pins, fitting_share=0.5, degrees="auto"))
    everything = simulate_everything(job)
    assert len(everything) > 12
    for (objective, value), top in zip(OBJECTIVES.items(), (10, 1, 12, 5), strict=True):
        asked = with_settings(job, objective=objective, top=top, distinct=False)
        result = run_search(asked)
        assert (result.status, result.gap, result.feasible_layouts) == ("proven", 0, len(everything))
        assert values_of(asked, result.plans) == pytest.approx(sorted(value(*row) for row in everything)[:top])
        assert [plan.rank for plan in result.plans] == list(range(1, top + 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_plan_launches_fits_and_pastes_back(random_job, seed):
    job = random_job(400 + seed, counts=(8,), pins={}, top=5)
    plans = run_search(job).plans
    assert plans
    for plan in plans:
        assert plan.launchable
        assert plan.fits
        assert (plan.num_gpus, plan.global_batch_size) == (8, job.train.global_batch_size)
        pasted = job_to_dict(job) | {"layout": plan.layout.model_dump(mode="json")}
        estimate = estimate_job(load_job(pasted)).model_dump()
        assert estimate == plan.model_dump(include=set(estimate))


def test_the_seed_and_the_rank_weights_do_not_change_proven_plans(random_job):
    job = random_job(0, counts=(8,), pins={"pp": [2, 4]})
    first, again = run_search(job), run_search(job)
    assert first == again
    other = run_search(with_settings(job, seed=99), rank_weights={"idle": 1.0, "sync": -0.2})
    assert other.trials != first.trials
    assert other.plans == first.plans


def test_past_the_budget_the_gap_covers_what_was_missed(random_job):
    job = random_job(4, counts=(8,), pins={"pp": [4], "schedule": ["zbv", "zb2p", "dualpipev"]}, distinct=False)
    proven, hurried = run_search(job), run_search(with_settings(job, time_budget_s=0))
    assert (proven.status, hurried.status) == ("proven", "budget")
    assert len(hurried.plans) == len(proven.plans)
    assert hurried.simulated < proven.simulated
    assert 0 < hurried.gap < 1
    for found, best in zip(hurried.plans, proven.plans, strict=True):
        assert found.step_time_s * (1 - hurried.gap) <= best.step_time_s <= found.step_time_s
