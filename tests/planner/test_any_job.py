"""Any job gives a sound result or a clear error: never a traceback, a NaN or a hang.

Jobs are drawn from a seed, mostly plausible, with now and then a value at the edge of what the job file allows.
"""

import contextlib
import json
import random
import signal
from math import prod
from typing import get_args

import pytest

from meshplan.models.base import limits
from meshplan.models.base.errors import InputError
from meshplan.models.base.values import FrameworkName, Objective, Precision, Recompute, Routing, ScheduleName
from meshplan.models.catalogue import builtin_gpus, builtin_models
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.planner.search.run import run_search

HANG_S = 120  # of CPU time, and far above any job here, compiling included
EDGE_CHANCE = 0.04

# A RuntimeWarning is how NumPy reports overflow and NaN.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]


class Draw(random.Random):
    def value(self, usual, edges=()):
        return self.choice(edges if edges and self.random() < EDGE_CHANCE else usual)

    def some(self, chance, **fields):
        return {name: value for name, value in fields.items() if self.random() < chance}


def any_model(draw):
    if draw.random() < 0.3:
        return draw.choice(builtin_models()).name
    family, heads = draw.choice(list(FAMILIES)), draw.value([4, 8, 12, 32], [1, 7, limits.MAX_HEADS])
    config = {
        "model_type": family,
        "num_attention_heads": heads,
        "num_key_value_heads": draw.value([heads, max(heads // 4, 1)], [1]),
        "hidden_size": heads * draw.value([16, 64, 128], [1, 1024]),
        "num_hidden_layers": draw.value([2, 4, 7, 8, 12], [1, 61, limits.MAX_LAYERS]),
        "intermediate_size": draw.value([512, 4096], [1, 1001, limits.MAX_WIDTH]),
        "vocab_size": draw.value([1024, 50257], [1, limits.MAX_WIDTH]),
        "num_experts_per_tok": draw.value([1, 2]),
        "num_nextn_predict_layers": draw.value([0, 1], [limits.MAX_MTP_LAYERS]),
        "first_k_dense_replace": draw.value([0, 1], [100]),
        **draw.some(0.3, tie_word_embeddings=True, sliding_window=draw.value([128], [1]), attention_dropout=0.1),
    }
    if "num_experts" in FAMILIES[family].defaults:
        config["num_experts"] = draw.value([4, 8, 60, 64], [1, 2, limits.MAX_EXPERTS])
    return config


def any_gpu(draw):
    name = draw.choice(builtin_gpus()).name
    figures = {
        "memory_gib": draw.choice([0.1, 24, 8192]),
        **{field: draw.choice([0.1, 1e6]) for field in ("hbm_gb_per_s", "bf16_tflops", "scaleup_gb_per_s")},
        "generation": "other",
    }
    return name if draw.random() < 0.8 else {"base": name, **draw.some(0.4, **figures)}


def any_layout(draw):
    degrees = {axis: draw.value([1, 1, 2, 4], [3, 64, 2048]) for axis in ("dp", "tp", "pp")}
    layout = degrees | draw.some(
        0.25,
        **{axis: draw.value([1, 2], [3, 64]) for axis in ("cp", "ep", "etp", "vpp", "shard_size")},
        zero=draw.randrange(4),
        micro_batch_size=draw.value([1, 2], [3, 4096]),
        recompute=draw.choice(get_args(Recompute)),
        recompute_layers=[draw.value([0, 1], [50]) for _ in range(draw.value([degrees["pp"]], [3]))],
        sequence_parallel=draw.random() < 0.5,
        schedule=draw.choice(get_args(ScheduleName)),
    )
    return layout, prod(layout.get(axis, 1) for axis in ("dp", "tp", "pp", "cp"))


def any_split(draw, layers, chunks):
    cuts = sorted(draw.randint(0, layers) for _ in range(chunks - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True)]


def any_job(seed, searched):
    draw = Draw(seed)
    model, (layout, num_gpus) = any_model(draw), any_layout(draw)
    if isinstance(model, dict) and draw.random() < 0.15:
        layout["stage_layers"] = any_split(draw, model["num_hidden_layers"], layout["pp"] * layout.get("vpp", 1))
    switches = ("compiled", "tp_overlap", "dp_overlap", "ep_overlap", "fused_loss")
    failures = {
        "failures_per_gpu_year": draw.choice([0, 1e-300, 0.2, 1000]),
        "checkpoint_gb_per_s": draw.choice([0.001, 50, 1e7]),
        "restart_s": draw.choice([0, 600, 1e7]),
    }
    return {
        "model": model,
        "cluster": {
            "gpu": any_gpu(draw),
            "num_gpus": draw.value([num_gpus], [None, 1, 7, 96, limits.MAX_GPUS]),
            "price_per_gpu_hour": draw.value([2.5], [None, 1e-6, 1e9]),
            **draw.some(0.2, gpus_per_node=draw.choice([1, 3, 4, 72]), scaleout_gbps=draw.choice([0.1, 1e5])),
        },
        "train": {
            "seq_len": draw.value([128, 2048, 8192], [1, 1001, limits.MAX_SEQ_LEN]),
            "global_batch_size": draw.value([16, 64, 192], [1, 7, limits.MAX_GLOBAL_BATCH_SIZE]),
            **draw.some(0.7, total_tokens=draw.value(["1T"], [1, limits.MAX_TOTAL_TOKENS])),
            **draw.some(0.3, precision=draw.choice(get_args(Precision))),
        },
        "software": {
            "framework": draw.choice(get_args(FrameworkName)),
            **draw.some(0.3, year=draw.choice([2017, 2022, 2100]), routing=draw.choice(get_args(Routing))),
            **draw.some(0.2, attention="unfused", **{name: draw.random() < 0.5 for name in switches}),
        },
        "layout": draw.some(0.4, **layout) if searched else layout,
        "search": {
            "objective": draw.choice(get_args(Objective)),
            "top": draw.value([1, 3], [100]),
            "degrees": draw.choice(["auto", "pow2", "any"]),
            "max_gpus": draw.value([64], [1]),
            "max_memory_fraction": draw.value([0.95], [0.001, 1]),
            "time_budget_s": draw.value([5], [0]),
            "refine": seed % 5 == 0,
        },
        **draw.some(0.2, reliability=failures),
    }


@contextlib.contextmanager
def no_hang():
    def stop(*_):
        pytest.fail(f"no answer after {HANG_S} s")

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def outcome(plan, written):
    """The job and its result, or None after a clear error."""
    try:
        with no_hang():
            job = load_job(written)
            return job, plan(job)
    except InputError as error:
        assert error.field and str(error).isprintable(), error
        return None


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        return [
            number for part in (value.values() if isinstance(value, dict) else value) for number in numbers_in(part)
        ]
    return [value] if isinstance(value, int | float) else []


def assert_sound(job, estimate):
    """Also: pasted into the job, the layout gives the same estimate."""
    json.dumps(estimate.model_dump(), allow_nan=False)
    assert min(numbers_in(estimate.model_dump())) >= 0
    assert 0 < estimate.compute_time_s <= estimate.step_time_s * (1 + 1e-9)
    assert sum(estimate.time_breakdown_s.values()) == pytest.approx(estimate.step_time_s)
    assert 0 < estimate.peak_allocated_gib <= estimate.peak_memory_gib
    assert sum(stage.layers for stage in estimate.stages) >= job.model.num_layers
    written = job_to_dict(job) | {"layout": estimate.layout.model_dump()}
    again = estimate_job(load_job(written, overrides={"cluster.num_gpus": estimate.num_gpus}))
    assert (again.step_time_s, again.peak_memory_gib) == pytest.approx((estimate.step_time_s, estimate.peak_memory_gib))


def check_estimate(seed):
    if result := outcome(estimate_job, any_job(seed, searched=False)):
        assert_sound(*result)
    return bool(result)


def check_search(seed):
    if not (result := outcome(run_search, any_job(seed, searched=True))):
        return False
    job, found = result
    json.dumps(found.model_dump(), allow_nan=False)
    assert bool(found.plans) == (found.status != "infeasible") != bool(found.reasons)
    assert 0 <= found.gap <= 1
    for plan in found.plans[:3]:
        assert plan.fits and plan.launchable
        assert_sound(job, plan)
    return bool(found.plans)


@pytest.mark.parametrize(("check", "jobs"), [(check_estimate, 400), (check_search, 40)], ids=["estimate", "search"])
def test_any_job(check, jobs):
    answered = 0
    for seed in range(jobs):
        try:
            answered += check(seed)
        except BaseException as error:
            error.add_note(f"from {check.__name__}({seed})")
            raise
    assert answered > jobs // 5  # or the draws would only test refusals
