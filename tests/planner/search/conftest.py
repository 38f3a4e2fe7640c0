"""Seeded random jobs, small enough to try every layout of."""

import random

import numpy as np
import pytest

from meshplan.models.architecture.model import Architecture
from meshplan.models.base.arithmetic import ARRAYS
from meshplan.models.base.values import GIB
from meshplan.models.catalogue import find_gpu
from meshplan.models.frameworks import FRAMEWORKS
from meshplan.models.jobs.job import Cluster, Job
from meshplan.models.layout.axes import named_axes
from meshplan.planner.search.explain import every_layout
from meshplan.planner.search.run import spaces_of
from meshplan.planner.search.solve import layouts_of, peak_memory_bytes

PINS = {
    "tp": [[1], [2], [1, 4], [3]],
    "pp": [[1], [2], [3], [2, 4]],
    "cp": [[1], [2]],
    "etp": [[1, 2]],
    "vpp": [[1], [1, 3]],
    "zero": [[0], [1, 2], [3], [2, 3]],
    "shard_size": [[2], [1, 4]],
    "micro_batch_size": [[1], [2, 3], [2, 4]],
    "recompute": [["none"], ["none", "selective"], ["full"]],
    "sequence_parallel": [[False], [True, False]],
}


def random_model(draw):
    layers, heads = draw.choice([3, 4, 5, 7, 8, 13]), draw.choice([8, 12, 16])
    attention = {"num_heads": heads, "num_kv_heads": draw.choice([2, 4, heads]), "head_dim": 64}
    if draw.random() < 0.25:
        latent = {"query_rank": draw.choice([None, 384]), "kv_rank": 128, "rope_dim": 32, "value_dim": 64}
        attention |= {"num_kv_heads": heads, "head_dim": 96, "latent": latent}
    experts = {
        "count": draw.choice([4, 6, 8, 32]),
        "top_k": 2,
        "mlp_size": draw.choice([384, 1024]),
        "shared_mlp_size": draw.choice([0, 768]),
        "bias": draw.random() < 0.2,
    }
    dense_layers, window = draw.choice([0, 1, layers, layers]), draw.choice([None, None, 512])
    return Architecture(
        name="random",
        family="llama",
        hidden_size=64 * heads,
        vocab_size=draw.choice([1000, 32000, 50257]),
        layers=[{"moe": index >= dense_layers, "window": window if index % 2 else None} for index in range(layers)],
        attention=attention,
        mlp_size=draw.choice([3072, 4096]),
        experts=experts if dense_layers < layers else None,
        tied_embeddings=draw.random() < 0.25,
        mtp_layers=draw.choice([0, 0, 0, 1]),
    )


def whole_space(space):
    """For each pipeline: every layout of the space, whether it launches, and its memory."""
    for pipeline in space.pipelines:
        if columns := every_layout(space, pipeline):
            axes, everything = named_axes(columns), np.ones(len(columns["dp"]), dtype=bool)
            launches = ARRAYS.all_of(everything, *(rule.holds for rule in space.rules(ARRAYS, pipeline, axes)))
            yield pipeline, layouts_of(columns, everything), launches, peak_memory_bytes(space, pipeline, axes)


def build_job(seed, counts, fitting_share, pins, search):
    draw = random.Random(seed)
    framework = list(FRAMEWORKS)[seed % len(FRAMEWORKS)]
    gpu = find_gpu(draw.choice(["H100", "B200"])).model_copy(update={"gpus_per_node": draw.choice([4, 8, 8, 12])})
    software = {
        "framework": framework,
        "year": draw.choice([2023, 2025, 2026]),
        "compiled": draw.random() < 0.3,
        "attention": "unfused" if framework != "torchtitan" and draw.random() < 0.2 else "flash",
        "routing": draw.choice(["balanced", "capacity", "dropless"]),
        **{name: draw.choice([None, True, False]) for name in ("tp_overlap", "dp_overlap", "ep_overlap", "fused_loss")},
    }
    train = {
        "seq_len": draw.choice([1024, 4096, 6144, 8192]),
        "global_batch_size": draw.choice([24, 48, 96, 120, 192]),
        "precision": draw.choice(["bf16", "bf16", "fp32", "fp8" if framework == "generic" else "bf16"]),
        "total_tokens": 10**11,
    }
    counts = counts or draw.choice([(8,), (16,), (12,), (96,), (4, 8), (6, 16)])
    degrees = draw.choice(["auto", "any"] + ["pow2"] * (counts[-1].bit_count() == 1))
    pinned = {axis: draw.choice(PINS[axis]) for axis in draw.sample(sorted(PINS), draw.choice([0, 0, 1, 2]))}
    if framework == "generic":
        pinned["schedule"] = ["1f1b", *draw.sample(FRAMEWORKS[framework].schedules[1:], 3)]
    job = Job(
        name="random",
        model=random_model(draw),
        cluster=Cluster(gpus=(gpu,), num_gpus=counts, prices_per_gpu_hour=(2.0,)),
        train=train,
        software=software,
        layout=pinned if pins is None else pins,
        search={"degrees": degrees, "max_memory_fraction": 1, "seed": seed, "refine": False} | search,
    )
    # A limit that one layout meets to the byte, so that memory decides and rounding shows.
    while peaks := sorted(peak for *_, ok, each in whole_space(spaces_of(job)[0]) for peak in each[ok].tolist()):
        if not fitting_share and peaks[0] > gpu.memory_gib * GIB:
            break
        limit = peaks[int(fitting_share * (len(peaks) - 1))] - (fitting_share == 0)
        gpu = gpu.model_copy(update={"memory_gib": limit / GIB})
        job = job.model_copy(update={"cluster": job.cluster.model_copy(update={"gpus": (gpu,)})})
        if fitting_share:  # else look again: a smaller GPU caches fewer blocks
            break
    return job


@pytest.fixture
def random_job():
    """The GPU's memory is set so that about `fitting_share` of the launchable layouts fit."""

    def build(seed, *, counts=None, fitting_share=0.4, pins=None, **search):
        return build_job(seed, counts, fitting_share, pins, search)

    return build


@pytest.fixture(name="whole_space")
def whole_space_fixture():
    return whole_space
