"""Models whose layers differ in cost: the split, the search and `refine`, against trying everything."""

import os
import random
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise, product

import pytest

from meshplan.models.architecture.model import Architecture
from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.jobs.job import Job
from meshplan.models.layout.axes import axes_of
from meshplan.models.memory.in_flight import heaviest_stages
from meshplan.models.memory.stages import MemoryTerms
from meshplan.models.workload.workload import launch_rules
from meshplan.planner.search.run import run_search, spaces_of

SEEDS = range(int(os.environ.get("MESHPLAN_TEST_SEEDS", "4")))
LAYERS = {
    "M": {"mixer": "mamba2", "feed_forward": False},
    "*": {"feed_forward": False},
    "-": {"mixer": None},
    "E": {"mixer": None, "moe": True},
    "G": {"mixer": "gated_delta", "moe": True},
    "K": {"mixer": "kimi_delta"},
    "S": {"variant": 1},
}
ATTENTION = {"num_heads": 16, "num_kv_heads": 4, "head_dim": 128}


def hybrid(pattern):
    parts = {
        "M": {"mamba2": {"heads": 64, "head_dim": 64, "state_size": 128, "groups": 2}},
        "G": {"gated_delta": {"key_heads": 4, "value_heads": 16, "key_dim": 128, "value_dim": 128}},
        "K": {"kimi_delta": {"heads": 16, "head_dim": 128}},
        "EG": {"experts": {"count": 8, "top_k": 2, "mlp_size": 1024}},
    }
    used = {key: value for letters, part in parts.items() if set(letters) & set(pattern) for key, value in part.items()}
    sparse = ATTENTION | {"indexer": {"heads": 4, "head_dim": 64, "top_k": 512}}
    shape = {"hidden_size": 2048, "vocab_size": 16384, "mlp_size": 2048, "attention": ATTENTION}
    layers = [LAYERS[letter] for letter in pattern]
    return Architecture(name=pattern, family="llama", layers=layers, attention_variants=[sparse], **shape, **used)


def job_of(pattern, gpus, framework="generic", search=None, **layout):
    content = {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": "h100", "num_gpus": gpus},
        "train": {"seq_len": 16384, "global_batch_size": 48},
        "software": {"framework": framework, "year": 2024},
        "layout": layout,
        "search": {"max_memory_fraction": 1, "top": 1, "refine": False} | (search or {}),
    }
    return Job(**dict(load_job(content)) | {"model": hybrid(pattern)})


def pipelined(pattern, pp, **more):
    pins = {"dp": 1, "tp": 1, "cp": 1, "ep": 1, "etp": 1, "vpp": 1, "zero": 0, "schedule": "1f1b"}
    return job_of(pattern, pp, **pins | {"pp": pp, "micro_batch_size": 1, "recompute": "none"} | more)


def with_memory(job, share):
    gpu = job.cluster.gpus[0].model_copy(update={"memory_gib": share * estimate_job(job).peak_memory_gib})
    return job.model_copy(update={"cluster": job.cluster.model_copy(update={"gpus": (gpu,)})})


def random_pattern(seed, layers):
    draw = random.Random(seed)
    return "".join(draw.choices(draw.sample(sorted(LAYERS), 4), k=layers))


def best_of_every_split(job, most_recomputed):
    (space,) = spaces_of(job)
    workload, layout, layers = space.workload, estimate_job(job).layout, job.model.num_layers
    start, axes, prices, times = workload.setup.pipeline_of(layout), axes_of(layout), LayoutPrices(workload), []
    for edges in combinations_with_replacement(range(layers + 1), layout.pp * layout.vpp - 1):
        split = replace(start, stage_layers=tuple(end - begin for begin, end in pairwise((0, *edges, layers))))
        for counts in product(*(range(min(split.layers_of(stage), most_recomputed) + 1) for stage in range(layout.pp))):
            split = replace(split, recompute_layers=counts)
            launches = all(rule.holds for rule in launch_rules(SCALARS, workload, split, axes))
            terms, stages = MemoryTerms(SCALARS, workload, split, axes), heaviest_stages(workload.setup, split)
            if launches and max(terms.stage(held).peak for held in stages) <= space.memory_limit_bytes:
                times.append(StepCosts(prices, split, [axes]).simulate(0)[0])
    return min(times)


def test_a_stage_costs_what_its_own_layers_do():
    """The same layers, in an order that puts all the attention on one stage."""
    even, lopsided = (estimate_job(pipelined(pattern, 2)) for pattern in ("*-*-*-*-", "****----"))
    assert even.layout.stage_layers == lopsided.layout.stage_layers == (4, 4)
    assert lopsided.model_flops == even.model_flops
    assert lopsided.step_time_s > 1.2 * even.step_time_s
    attention, mlp = 2048 * 128 * (16 + 4 + 4 + 16), 3 * 2048 * 2048
    assert even.stages[0].dense_params - lopsided.stages[0].dense_params == 2 * (mlp - attention)


@pytest.mark.parametrize(
    ("pattern", "pp", "more"),
    [
        ("***---------", 3, {}),
        ("----------**", 2, {}),
        ("MEMEM*EMEM*E", 3, {"framework": "megatron"}),
        ("**MMMM-----E", 2, {"vpp": 2, "schedule": "interleaved"}),
        *[(random_pattern(seed, 12), 3 + seed % 2, {}) for seed in SEEDS],
    ],
)
def test_refining_finds_the_best_of_every_split(pattern, pp, more):
    job = pipelined(pattern, pp, search={"refine": True}, **more)
    (plan,) = run_search(job).plans
    assert plan.step_time_s / best_of_every_split(job, 0) == pytest.approx(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_so_it_does_where_memory_binds(seed):
    job = with_memory(pipelined(random_pattern(100 + seed, 10), 2, search={"refine": True}), 0.92)
    (plan,) = run_search(job).plans
    assert plan.fits
    assert plan.step_time_s / best_of_every_split(job, 4) <= 1 + 1e-9


@pytest.mark.parametrize("seed", SEEDS)
def test_the_search_finds_the_best_of_every_layout(whole_space, seed):
    job = job_of(random_pattern(200 + seed, 7), 4, search={"top": 1}, zero=[1], etp=[1], schedule=["1f1b"])
    (space,) = spaces_of(job)
    prices = LayoutPrices(space.workload)
    times = [
        StepCosts(prices, pipeline, [axes]).simulate(0)[0]
        for pipeline, layouts, launches, peaks in whole_space(space)
        for axes, holds, peak in zip(layouts, launches, peaks, strict=True)
        if holds and peak <= space.memory_limit_bytes
    ]
    assert run_search(job).plans[0].step_time_s == pytest.approx(min(times))
