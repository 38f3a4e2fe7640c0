"""What a search says when nothing fits, against brute force."""

import re
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest

from meshplan.models.base.arithmetic import ARRAYS
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layout.axes import named_axes
from meshplan.planner.search.explain import every_layout
from meshplan.planner.search.run import run_search, spaces_of
from meshplan.planner.search.solve import fewest_gpus


def some_layout_meets(space, whole_space, names):
    for pipeline, _, _, peaks in whole_space(space):
        holds = [
            rule.holds
            for rule in space.rules(ARRAYS, pipeline, named_axes(every_layout(space, pipeline)))
            if rule.name in names
        ]
        if ARRAYS.all_of(peaks <= (space.memory_limit_bytes if "memory" in names else np.inf), *holds).any():
            return True
    return False


@pytest.mark.parametrize("seed", range(5))
def test_the_clash_is_minimal_and_the_nearest_layout_is_the_leanest(random_job, whole_space, seed):
    job = random_job(500 + seed, counts=(4,), pins={"pp": [1, 2], "cp": 1, "vpp": 1}, fitting_share=0, refine=False)
    (space,), result = spaces_of(job), run_search(job)
    assert (result.status, result.plans) == ("infeasible", ())
    clash = set(re.findall(r"[:;] (\w+) \(", result.reasons[0]))
    assert "memory" in clash
    assert not some_layout_meets(space, whole_space, clash)
    assert all(some_layout_meets(space, whole_space, clash - {name}) for name in clash)

    (nearest,) = [reason for reason in result.reasons if reason.startswith("The nearest")]
    estimate = estimate_job(load_job(job_to_dict(job) | {"layout": dict(re.findall(r"(\w+)=(\w+)", nearest))}))
    assert estimate.launchable
    assert estimate.peak_memory_gib * 2**30 == space.memory_limit_bytes + 1
    assert f"needs {estimate.peak_memory_gib:,.1f} GiB" in nearest


@pytest.mark.parametrize("seed", range(5))
def test_the_fewest_gpus_equal_brute_force(random_job, whole_space, seed):
    job = random_job(600 + seed, counts=(6, 8), pins={"vpp": [1, 2]}, fitting_share=0.05, degrees="auto")
    space = replace(spaces_of(job)[0], num_gpus=(1, 2, 3, 4, 6, 8, 12, 16))
    counts = [
        pipeline.pp * axes.mesh.stage_gpus
        for pipeline, layouts, launches, peaks in whole_space(space)
        for axes in compress(layouts, launches & (peaks <= space.memory_limit_bytes))
    ]
    assert fewest_gpus(space) == min(counts)


def reasons_of(model, num_gpus, batch=256, search=None, **layout):
    job = {"model": model, "cluster": {"gpu": "H100", "num_gpus": num_gpus}, "layout": layout, "search": search or {}}
    job["train"] = {"seq_len": 2048, "global_batch_size": batch}
    result = run_search(load_job(job, overrides={"search.refine": False, "search.top": 1}))
    return "\n".join(result.reasons)


def test_the_count_that_is_suggested_fits_and_half_of_it_does_not():
    fewest = int(re.search(r"would do: (\d+)", reasons_of("llama-3.1-70b", 8, vpp=1))[1])
    assert not reasons_of("llama-3.1-70b", fewest, vpp=1)
    assert "over the memory limit" in reasons_of("llama-3.1-70b", fewest // 2, vpp=1)


def test_a_rule_that_the_pins_break_is_named_alone():
    reasons = reasons_of("llama-2-7b", 24, tp=3, pp=1)
    assert re.search(r"meets this rule: tp_divides_(heads|mlp) ", reasons)
    assert "pins tp=3" in reasons
    assert "No other GPU count would do" in reasons


def test_a_pinned_odd_degree_gets_a_count_that_it_divides():
    reasons = reasons_of("llama-3.2-1b", 8, pp=3, vpp=1)
    assert "No product dp * tp * pp * cp" in reasons
    assert "would do: 3 " in reasons


def test_a_count_that_is_no_power_of_two_names_the_setting():
    assert "search.degrees is pow2" in reasons_of("llama-3.2-1b", 24, search={"degrees": "pow2"}, pp=1)


def test_a_fraction_is_suggested_only_if_it_is_enough():
    reasons = reasons_of("llama-3.2-1b", 1, search={"max_memory_fraction": 0.1}, pp=1)
    fraction = float(re.search(r"max_memory_fraction: ([\d.]+),", reasons)[1])
    assert not reasons_of("llama-3.2-1b", 1, search={"max_memory_fraction": fraction}, pp=1)
    assert "max_memory_fraction" not in reasons_of("llama-3.1-70b", 1, pp=1)


def test_a_full_host_is_named_as_the_cause():
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 2, "host_memory_gib": 64},  # Adam's state alone is 90 GiB
        "train": {"seq_len": 1024, "global_batch_size": 2},
        "software": {"framework": "deepspeed"},
        "layout": {"offload": {"optimizer": True}},
    }
    clash, pins, *_ = run_search(load_job(job)).reasons
    assert "host_memory (" in clash and "offload.optimizer=1" in pins
    assert run_search(load_job(job, overrides={"cluster.host_memory_gib": 512})).plans
