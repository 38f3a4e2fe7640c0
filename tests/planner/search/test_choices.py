"""What a search may choose beyond the axes, against the estimates of jobs that state the same by hand."""

import json
import random

import pytest

import meshplan
from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import Axes, Mesh, MicroBatch, Sharding
from meshplan.models.workload.workload import launch_rules
from meshplan.planner.exports.run import export_layout
from meshplan.planner.search.choices import covered, variants_of

DENSE, EXPERTS = "llama3.1-8b", "qwen3-30b-a3b"


def job_of(model=DENSE, **keys):
    plain = {"model": model, "cluster": {"gpu": "h100", "num_gpus": 16}}
    return load_job(plain | {"train": {"seq_len": 4096, "global_batch_size": 32}}, overrides=keys)


def drawn_layouts(job, draw, count):
    variants = [variant for root in variants_of(job, workload_of(job)) for variant in root.walk()]
    while count:
        variant = draw.choice(variants)
        workload, (pp, vpp) = variant.workload, draw.choice([(1, 1), (2, 1), (2, 2)])
        pipeline = workload.setup.pipeline("interleaved" if vpp > 1 else "1f1b", pp, vpp, None, None)
        tp, cp, ep = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 4]) if job.model.experts else 1
        axes = Axes(
            Mesh(16 // (tp * cp * pp), tp, cp, ep, 1),
            Sharding(draw.choice(workload.framework.zero_stages), 16 // (tp * pp)),
            MicroBatch(int(tp > 1 and workload.framework.has_sequence_parallel), 1, draw.choice([0, 1, 2])),
        )
        rules = *launch_rules(SCALARS, workload, pipeline, axes), *variant.ties(SCALARS, pipeline, axes)
        if all(rule.holds for rule in rules):
            count -= 1
            yield workload, workload.layout(pipeline, axes)


@pytest.mark.parametrize(
    ("framework", "model"),
    [
        ("megatron", DENSE),
        ("megatron", EXPERTS),
        ("torchtitan", EXPERTS),
        ("deepspeed", DENSE),
        ("transformers", DENSE),
    ],
)
def test_a_chosen_layout_pasted_into_its_job_gives_the_same_estimate(framework, model):
    job = job_of(model, **{"software.framework": framework})
    chosen = set()
    for workload, layout in drawn_layouts(job, random.Random(1), 3):
        pasted = load_job(job_to_dict(job) | {"layout": json.loads(layout.model_dump_json())})
        assert meshplan.estimate(pasted) == estimate_layout(workload, layout)
        if framework == "megatron":
            assert export_layout(workload_of(pasted), layout, None) == export_layout(workload, layout, None)
        chosen |= layout.switches().keys()
    assert chosen


def test_a_switch_means_the_same_in_the_layout_as_in_software():
    pins = {"layout.tp": 2, "layout.cp": 2}
    switches = {"tp_overlap": False, "fused_loss": False, "cp_kind": "all_to_all", "cuda_graphs": "full"}
    jobs = [
        job_of(**pins, **{f"{section}.{key}": value for key, value in switches.items()})
        for section in ("layout", "software")
    ]
    in_layout, in_software = map(meshplan.estimate, jobs)
    assert in_layout.layout.switches() == switches
    assert in_layout.model_copy(update={"layout": in_software.layout}) == in_software
    assert in_layout.step_time_s != meshplan.estimate(job_of(**pins)).step_time_s
    flags = export_layout(workload_of(jobs[0]), in_layout.layout, None).text
    assert "a2a" in flags and "full_iteration" in flags
    assert "--tp-comm-overlap" not in flags and "--cross-entropy-loss-fusion" not in flags


def test_where_the_two_sections_disagree_the_layout_counts_and_a_note_says_so():
    job = job_of(**{"software.fused_loss": True, "layout.fused_loss": False})
    assert meshplan.estimate(job) == meshplan.estimate(job_of(**{"layout.fused_loss": False}))
    assert job.notes == ("software.fused_loss: changes nothing, as layout.fused_loss is false",)


@pytest.mark.parametrize(
    ("stated", "key"),
    [
        ({"software.ep_overlap": False}, "ep_overlap"),
        ({"layout.dispatcher": "alltoall"}, "dispatcher"),
        ({"layout.offload": False}, "offload"),
        ({"layout.recompute": "full"}, "recompute_modules"),
        ({"software.year": 2025}, "cuda_graphs"),
    ],
)
def test_what_the_job_states_or_its_release_lacks_is_not_chosen(stated, key):
    assert key in covered(job_of(EXPERTS))
    assert key not in covered(job_of(EXPERTS, **stated))


def test_no_variant_changes_the_numerics():
    job = job_of(EXPERTS, **{"train.precision": "fp8"})
    plain = workload_of(job)
    for variant in (variant for root in variants_of(job, plain) for variant in root.walk()):
        stack = variant.workload.stack
        assert (stack.optimizer, stack.routing, stack.lora) == (plain.stack.optimizer, plain.stack.routing, None)
        assert (stack.style.precision, stack.style.fp8_recipe) == ("fp8", plain.stack.style.fp8_recipe)


def test_the_dispatcher_that_a_preset_takes_in_a_rack_has_its_buffer():
    keys = {"cluster.gpu": "gb200", "layout.ep": 16}
    unsaid, stated, other = (
        meshplan.estimate(job_of(EXPERTS, **keys, **{"software.dispatcher": name}))
        for name in (None, "hybridep", "alltoall")
    )
    assert unsaid == stated and stated.peak_memory_gib > other.peak_memory_gib
