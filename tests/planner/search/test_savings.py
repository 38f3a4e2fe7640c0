"""Under Muon, low precision, LoRA and offload, a search's layouts are exactly those whose estimates fit."""

from dataclasses import replace

import pytest

from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.jobs import load_job
from meshplan.planner.search.run import spaces_of
from meshplan.planner.search.solve import feasible_layouts, fewest_gpus

PINS = {"cp": 1, "micro_batch_size": [1, 2], "schedule": "1f1b", "pp": [1, 2], "tp": [1, 2]}


def space_of(framework, train, offload, gpu_gib, host_gib, gpus=4):
    job = {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": {"base": "B200", "memory_gib": gpu_gib}, "num_gpus": gpus, "host_memory_gib": host_gib},
        "train": {"seq_len": 2048, "global_batch_size": 16, **train},
        "software": {"framework": framework},
        "layout": PINS | {"offload": offload},
        "search": {"max_memory_fraction": 1},
    }
    return spaces_of(load_job(job))[0]


@pytest.mark.parametrize(
    ("framework", "train", "offload", "gpu_gib", "host_gib"),
    [
        ("megatron", {"optimizer": "muon", "gradient_dtype": "bf16"}, None, 10, 64),
        ("megatron", {"precision": "fp4", "optimizer_state_dtype": "bf16"}, None, 10, 64),
        ("generic", {}, {"activations": 0.7}, 10, 5),
        ("deepspeed", {}, {"optimizer": True}, 12, 22),
        ("transformers", {"lora": {"rank": 8, "base_dtype": "nf4"}}, None, 9, 64),
    ],
)
def test_the_solver_agrees_with_estimates(whole_space, framework, train, offload, gpu_gib, host_gib):
    space = space_of(framework, train, offload, gpu_gib, host_gib)
    estimates = {
        (pipeline, axes): estimate_layout(space.workload, space.workload.layout(pipeline, axes))
        for pipeline, layouts, launches, _ in whole_space(space)
        for axes, launch in zip(layouts, launches, strict=True)
        if launch
    }
    fitting = {key for key, estimate in estimates.items() if estimate.fits}
    assert 0 < len(fitting) < len(estimates)
    assert {(each.pipeline, axes) for each in feasible_layouts(space) for axes in each.layouts} == fitting
    if offload:
        assert any(each.peak_memory_gib <= gpu_gib and not each.fits for each in estimates.values())


@pytest.mark.parametrize(
    ("train", "offload", "host_gib", "fewest"),
    [
        ({"lora": {"rank": 8}}, None, 64, 1),
        ({}, {"optimizer": True}, 64, 1),
        ({}, {"optimizer": True}, 12, 16),  # 21 GiB of state, over hosts of eight GPUs
    ],
)
def test_the_fewest_gpus_count_only_what_stays_on_them(train, offload, host_gib, fewest):
    space = space_of("deepspeed", train, offload, 10, host_gib)
    assert fewest_gpus(replace(space, num_gpus=(1, 2, 4, 8, 16))) == fewest
