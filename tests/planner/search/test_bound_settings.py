"""The bound against the timeline, under each setting that adds a resource or changes the step's shape."""

import random

import numpy as np
import pytest

from meshplan.models.costs.bound import lower_bound
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import Axes, Mesh, MicroBatch, Sharding
from meshplan.models.layout.schedules import SCHEDULES

SETTINGS = {
    "train.optimizer": ["muon"],
    "train.optimizer_state_dtype": ["bf16", "int8"],
    "train.gradient_dtype": ["bf16"],
    "train.master_weights": [False],
    "train.precision": ["fp8", "fp4"],
    "train.lora": [{"rank": 8}, {"rank": 8, "base_dtype": "nf4"}],
    "software.fp8_recipe": ["rowwise", "blockwise", "mxfp8"],
    "software.dispatcher": ["alltoall", "allgather", "deepep", "hybridep"],
    "software.cuda_graphs": ["none", "partial", "full"],
    "software.dp_overlap": [False],
    "layout.offload": [{"activations": True}, {"activations": 0.3, "weights": True}, {"optimizer": True}],
    "layout.pipeline_micro_batches": [1, 2, 3, 4, 12],
}


def drawn_workload(draw, setting):
    chosen = {setting, *draw.sample(sorted(SETTINGS), 3)}
    overrides = {key: draw.choice(SETTINGS[key]) for key in sorted(chosen)}
    if "software.fp8_recipe" in overrides:
        overrides["train.precision"] = "fp8"
    job = {
        "model": draw.choice(["llama-3.2-1b", "olmoe-1b-7b"]),
        "cluster": {"gpu": {"base": "B200", "host_link_gb_per_s": draw.choice([2, 64])}},
        "train": {"seq_len": 2048, "global_batch_size": 96},
        "software": {"framework": draw.choice(["generic", "generic", "torchtitan", "deepspeed"])},
    }
    return workload_of(load_job(job, overrides=overrides))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("seed", range(3))
def test_the_bound_never_exceeds_the_timeline(setting, seed):
    draw = random.Random(f"{setting} {seed}")
    workload = drawn_workload(draw, setting)
    prices = LayoutPrices(workload)
    for name, schedule in SCHEDULES.items():
        pp = draw.choice([2, 4] if schedule.copies > 1 else [1, 2, 3, 4])
        pipeline = workload.setup.pipeline(name, pp, schedule.vpp or 2, None, None)
        layouts = [
            Axes(Mesh(dp, ep=2 if workload.model.experts else 1), Sharding(zero, dp), MicroBatch(0, size, recompute))
            for dp, zero, size, recompute in ((2, 0, 1, 0), (4, 1, 2, 1), (8, 3, 1, 2), (4, 2, 1, 0))
        ]
        costs = StepCosts(prices, pipeline, layouts)
        for _ in range(3):  # as priced, and then with the pieces' costs scrambled
            for index, bound_s in enumerate(lower_bound(costs).step_s):
                assert 0 < bound_s <= costs.simulate(index)[0], (name, pp, layouts[index])
            costs.pieces = costs.pieces._make(
                times * np.reshape([10 ** draw.uniform(-1, 1) for _ in times[..., 0].flat], (*times.shape[:-1], 1))
                for times in costs.pieces
            )


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_the_bound_counts_the_bubble_of_every_flush(schedule):
    job = {
        "model": "llama-2-7b",
        "cluster": {"gpu": "H100"},
        "train": {"seq_len": 4096, "global_batch_size": 64},
        "layout": {"pipeline_micro_batches": 4},
    }
    workload = workload_of(load_job(job))
    pipeline = workload.setup.pipeline(schedule, 4, 1, None, None)
    costs = StepCosts(LayoutPrices(workload), pipeline, [Axes(Mesh(), Sharding(), MicroBatch())])
    assert lower_bound(costs).step_s[0] > 0.95 * costs.simulate(0)[0]
