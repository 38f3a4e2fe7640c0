"""Refined plans against the plans that they came from, against `estimate`, and against trying every split."""

import os
from dataclasses import replace
from itertools import product

import pytest

from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layout.axes import axes_of
from meshplan.models.workload.workload import launch_rules
from meshplan.planner.api import job_of_plan
from meshplan.planner.search.refine.slopes import stage_peak_bytes
from meshplan.planner.search.run import run_search, spaces_of

SEEDS = range(int(os.environ.get("MESHPLAN_TEST_SEEDS", "5")))


def refined(job):
    return run_search(job.model_copy(update={"search": job.search.model_copy(update={"refine": True})}))


def small_job(framework, memory_share=None, **layout):
    """Nine layers, the first dense, and a loss that weighs several of them. `memory_share` is of the balanced peak."""
    model = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 9,
        "mlp_only_layers": [0],
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 4096,
        "moe_intermediate_size": 1024,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "vocab_size": 65536,
        "tie_word_embeddings": False,
    }
    pins = {"dp": 1, "tp": 1, "cp": 1, "pp": 3, "ep": 1, "etp": 1, "vpp": 1, "zero": 0, "schedule": "1f1b"}
    pins |= {"micro_batch_size": 4, "recompute": "none"} | layout
    job = load_job(
        {
            "model": model,
            "cluster": {"gpu": "h100", "num_gpus": pins["pp"]},
            "train": {"seq_len": 8192, "global_batch_size": 96},
            "software": {"framework": framework},
            "layout": pins,
            "search": {"max_memory_fraction": 1},
        }
    )
    if memory_share is None:
        return job
    memory_gib = memory_share * estimate_job(job).peak_memory_gib
    return load_job(job, overrides={"cluster.gpu": {"base": "h100", "memory_gib": memory_gib}})


def best_of_every_split(job, most_recomputed):
    (space,) = spaces_of(job)
    workload, layout = space.workload, estimate_job(job).layout
    start, axes, prices, times = workload.setup.pipeline_of(layout), axes_of(layout), LayoutPrices(workload), []
    for sizes in (sizes for sizes in product(range(10), repeat=layout.pp * layout.vpp) if sum(sizes) == 9):
        split = replace(start, stage_layers=sizes)
        for counts in product(*(range(min(split.layers_of(stage), most_recomputed) + 1) for stage in range(layout.pp))):
            split = replace(split, recompute_layers=counts)
            launches = all(rule.holds for rule in launch_rules(SCALARS, workload, split, axes))
            if launches and max(stage_peak_bytes(workload, split, axes)) <= space.memory_limit_bytes:
                times.append(StepCosts(prices, split, [axes]).simulate(0)[0])
    return min(times)


@pytest.mark.parametrize(
    ("framework", "memory_share", "layout"),
    [
        ("megatron", None, {}),
        ("generic", 1.001, {}),
        ("generic", 0.9, {}),
        ("megatron", 0.9, {}),
        ("megatron", 0.9, {"pp": 1}),
        ("torchtitan", None, {"pp": 2, "vpp": 2, "schedule": "interleaved"}),
    ],
)
def test_it_comes_close_to_the_best_of_every_split(framework, memory_share, layout):
    job = small_job(framework, memory_share, **layout)
    (plan,) = refined(job).plans
    assert plan.launchable and plan.fits
    assert plan.step_time_s / best_of_every_split(job, 9 if layout.get("pp") == 1 else 2) <= 1.01


@pytest.mark.parametrize("seed", SEEDS)
def test_no_place_gets_worse_and_each_plan_reproduces(random_job, seed):
    job = random_job(700 + seed, top=4)
    before, after = run_search(job).plans, refined(job).plans
    assert len({plan.layout for plan in after}) == len(after) >= len(before)
    assert [plan.step_time_s for plan in after] == sorted(plan.step_time_s for plan in after)
    for old, new in zip(before, after, strict=False):
        assert new.step_time_s <= old.step_time_s
    for plan in after:
        assert plan.launchable and plan.fits
        again = estimate_job(job_of_plan(job, plan))
        assert (again.step_time_s, again.peak_memory_gib) == (plan.step_time_s, plan.peak_memory_gib)
        assert all(not values or getattr(plan.layout, axis) in values for axis, values in job.layout)


def test_the_loss_takes_layers_from_the_last_stage():
    job = small_job("megatron")
    (before,), (after,) = run_search(job).plans, refined(job).plans
    assert after.layout.stage_layers[-1] < before.layout.stage_layers[-1]
    assert after.step_time_s < before.step_time_s
    assert (after.refined_from.layout, after.refined_from.step_time_s) == (before.layout, before.step_time_s)
    assert refined(job).plans == (after,)


def test_a_near_miss_is_rescued():
    job = small_job("megatron", 0.95)
    assert run_search(job).status == "infeasible"
    (plan,) = refined(job).plans
    assert plan.peak_memory_gib <= plan.capacity_gib < plan.refined_from.peak_memory_gib
    assert refined(small_job("megatron", 0.3)).status == "infeasible"


def test_full_recompute_gives_way_to_a_few_layers():
    job = load_job(small_job("megatron", 0.85, pp=1), overrides={"layout.recompute": ["none", "full"]})
    (before,), after = run_search(job).plans, refined(job).plans[0]
    assert (before.layout.recompute, after.layout.recompute) == ("full", "none")
    assert 0 < after.layout.recompute_layers[0] < 9


@pytest.mark.parametrize(
    "pin", [{"stage_layers": (3, 3, 3)}, {"recompute_layers": (0, 0, 0)}, {"recompute_layers": (2, 1, 0)}]
)
def test_pins_hold(pin):
    (plan,) = refined(small_job("generic", 0.98 if "stage_layers" in pin else None, **pin)).plans
    assert plan.refined_from
    assert {axis: getattr(plan.layout, axis) for axis in pin} == pin


def test_with_no_time_it_refines_the_best_and_says_so():
    job = load_job(small_job("megatron"), overrides={"layout.micro_batch_size": [2, 4], "search.time_budget_s": 0})
    result = refined(job)
    assert [bool(plan.refined_from) for plan in result.plans] == [True, False]
    assert "before every layout was refined" in result.warnings[0]


def test_the_command_shows_the_split_and_stores_its_origin(cli):
    job = ["--model", "llama-3.2-1b", "--gpu", "h100", "--num-gpus", 4, "--seq-len", 2048, "--global-batch-size", 64]
    out = cli("search", *job, "--pp", 4, "--vpp", 1, "--top", 1, "--refine").out
    plan = cli("show", 1, "--json").json
    assert plan["refined_from"]["layout"]["stage_layers"] == [4, 4, 4, 4]
    assert " ".join(map(str, plan["layout"]["stage_layers"])) in out
