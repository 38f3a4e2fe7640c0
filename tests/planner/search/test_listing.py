"""Which layouts a search lists, against simulating them all."""

from collections import defaultdict

import pytest

import meshplan
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.planner.search.run import run_search, spaces_of
from meshplan.planner.search.solve import feasible_layouts

PINS = {"pp": [1, 2, 3], "vpp": [1, 2], "cp": 1, "micro_batch_size": [1, 2]}
LLAMA = {"model": "llama-3.1-8b", "train": {"seq_len": 4096, "global_batch_size": 64}, "search": {"refine": False}}


def mesh_of(layout):
    return layout.dp, layout.tp, layout.pp, layout.cp, layout.ep


def times_by_mesh(job):
    (space,), times = spaces_of(job), defaultdict(list)
    prices = LayoutPrices(space.workload)
    for feasible in feasible_layouts(space):
        for axes in feasible.layouts:
            layout = space.workload.layout(feasible.pipeline, axes)
            times[mesh_of(layout)].append(StepCosts(prices, feasible.pipeline, [axes]).simulate(0)[0])
    return times


def with_top(job, top):
    return job.model_copy(update={"search": job.search.model_copy(update={"top": top})})


@pytest.mark.parametrize("seed", range(5))
def test_each_mesh_s_best_is_listed_before_any_second(random_job, seed):
    job = random_job(300 + seed, counts=(4, 6), pins=PINS, fitting_share=0.5, degrees="auto")
    times = times_by_mesh(job)
    bests = sorted(min(each) for each in times.values())
    for top in (1, max(len(times) - 1, 1), len(times) + 3):
        result = run_search(with_top(job, top))
        listed = [plan.step_time_s for plan in result.plans]
        firsts = {mesh_of(plan.layout): plan.step_time_s for plan in reversed(result.plans)}
        assert (result.status, len(listed)) == ("proven", top)
        assert listed == pytest.approx(sorted(listed))
        assert sorted(firsts.values()) == pytest.approx(bests[:top])


def test_a_slower_twin_is_listed_only_if_it_is_smaller_or_nothing_else_is_left():
    pins = {"tp": 2, "pp": 1, "cp": 1}
    job = meshplan.load_job(LLAMA | {"cluster": {"gpu": "h100", "num_gpus": 8}, "layout": pins})
    everything = run_search(meshplan.load_job(job, overrides={"search.top": 100, "search.distinct": False})).plans
    front = []
    for plan in everything:
        if all(plan.peak_memory_gib < other.peak_memory_gib for other in front):
            front.append(plan)
    assert 1 < len(front) < len(everything)
    assert [plan.layout for plan in front] != [plan.layout for plan in everything[: len(front)]]
    assert [plan.layout for plan in run_search(with_top(job, len(front))).plans] == [plan.layout for plan in front]
    assert len(run_search(with_top(job, 100)).plans) == len(everything)


def test_a_refined_mesh_s_seconds_are_each_smaller_than_the_last():
    pins = {"tp": 2, "pp": 1, "cp": 1, "zero": 1}
    job = LLAMA | {"cluster": {"gpu": "h100", "num_gpus": 8}, "layout": pins, "search": {"top": 3}}
    first, second, third = (plan.peak_memory_gib for plan in run_search(meshplan.load_job(job)).plans)
    assert first > second > third


@pytest.mark.parametrize("refine", [False, True])
def test_a_gpu_type_without_a_place_still_shows_its_best(refine):
    def search(gpus):
        job = {"cluster": {"gpu": gpus, "num_gpus": 8}, "layout": {"pp": 1, "cp": 1, "zero": 1, "offload": False}}
        return run_search(meshplan.load_job(LLAMA | job | {"search": {"top": 2, "refine": refine}}))

    both, (alone, _) = search(["a100", "h100"]), search("a100").plans
    assert {plan.gpu for plan in both.plans} == {"H100_80G_SXM"}
    assert [(best.gpu, best.layout) for best in both.best_by_gpu] == [(alone.gpu, alone.layout)]


@pytest.mark.parametrize(("sizes", "rank"), [([6, 4], 2), ([6, 1], None), ([6], None)])
def test_a_near_tie_with_headroom_is_pointed_out(sizes, rank):
    job = LLAMA | {
        "cluster": {"gpu": "b300", "num_gpus": 8},
        "train": {"seq_len": 4096, "global_batch_size": 960},
        "layout": {"tp": 1, "pp": 1, "cp": 1, "recompute": "none", "micro_batch_size": sizes, "zero": 1},
    }
    result = run_search(meshplan.load_job(job))
    first, *others = result.plans
    assert [plan.step_time_s < 1.01 * first.step_time_s for plan in others] == [rank == 2] * (len(sizes) - 1)
    assert all(plan.peak_memory_gib < first.peak_memory_gib - 0.1 * first.capacity_gib for plan in others)
    assert result.roomy_rank == rank
