"""The default search against trying every split and policy, against the balanced search, and against `estimate`."""

import os
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.costs.step import LayoutPrices, StepCosts
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layout.axes import RecomputeMode, axes_of
from meshplan.models.memory.in_flight import stage_pieces
from meshplan.models.memory.stages import MemoryTerms
from meshplan.models.workload.workload import launch_rules
from meshplan.planner.api import job_of_plan
from meshplan.planner.search.choices import variants_of
from meshplan.planner.search.refine import certify, cut, fractional, sharpen
from meshplan.planner.search.refine.frontier import Frontier
from meshplan.planner.search.refine.grid import grids_of
from meshplan.planner.search.refine.paths import Chains
from meshplan.planner.search.run import run_search, spaces_of
from meshplan.planner.search.solve import meshes_within_memory

SEEDS = range(int(os.environ.get("MESHPLAN_TEST_SEEDS", "3")))
OLD_SOFTWARE = {"year": 2024, "fused_loss": False}  # leaves no switch open, so that brute force has only splits to try


def with_search(job, **settings):
    return job.model_copy(update={"search": job.search.model_copy(update=settings)})


def refined(job):
    return run_search(with_search(job, refine=True))


def balanced(job):
    return run_search(with_search(job, refine=False))


def small_job(framework, memory_share=None, *, layers=9, software=OLD_SOFTWARE, **layout):
    """The first layer is dense, and the loss weighs several layers. `memory_share` is of the balanced peak."""
    model = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "mlp_only_layers": [0],
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 4096,
        "moe_intermediate_size": 1024,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "vocab_size": 32768,
        "tie_word_embeddings": False,
    }
    pins = {"dp": 1, "tp": 1, "cp": 1, "pp": 3, "ep": 1, "etp": 1, "vpp": 1, "zero": 0, "schedule": "1f1b"}
    pins |= {"micro_batch_size": 4, "recompute": "none"} | layout
    job = load_job(
        {
            "model": model,
            "cluster": {"gpu": "h100", "num_gpus": pins["pp"] * pins["dp"]},
            "train": {"seq_len": 8192, "global_batch_size": 48},
            "software": {"framework": framework, **software},
            "layout": pins,
            "search": {"max_memory_fraction": 1, "top": 1},
        }
    )
    if memory_share is None:
        return job
    memory_gib = memory_share * estimate_job(job).peak_memory_gib
    return load_job(job, overrides={"cluster.gpu": {"base": "h100", "memory_gib": memory_gib}})


def peak_bytes(workload, split, axes):
    terms = MemoryTerms(SCALARS, workload, split, axes)
    return max(terms.stage(stage_pieces(workload.setup, split, stage)).peak for stage in range(split.pp))


def every_split(start):
    layers = sum(start.stage_layers)
    for sizes in product(range(layers + 1), repeat=len(start.stage_layers)):
        if sum(sizes) == layers and all(sizes[1:-1]):
            split = replace(start, stage_layers=sizes)
            for counts in product(*(range(split.layers_of(stage) + 1) for stage in range(split.pp))):
                yield replace(split, recompute_layers=counts)


def quickest_that_fits(space, workload, start, axes, to_beat_s=np.inf):
    prices = LayoutPrices(workload)
    for split in every_split(start):
        if all(rule.holds for rule in launch_rules(SCALARS, workload, split, axes)):
            step_s = StepCosts(prices, split, [axes]).simulate(0)[0]
            if step_s < to_beat_s and peak_bytes(workload, split, axes) <= space.memory_limit_bytes:
                to_beat_s = step_s
    return to_beat_s


def brute_force(job, layout):
    """Over every split, count of recomputed layers, mode of recompute and variant of the software."""
    (space,), axes, best_s = spaces_of(job), axes_of(layout), np.inf
    variants = [variant for root in variants_of(job, space.workload) for variant in root.walk()]
    for variant, mode in product(variants, job.layout.recompute or RecomputeMode.__members__):
        own = axes._replace(micro=axes.micro._replace(recompute=RecomputeMode[mode].value))
        best_s = quickest_that_fits(space, variant.workload, space.pipelines[0], own, best_s)
    return best_s


SMALL = [
    ("megatron", None, {}),
    ("generic", 1.001, {"layers": 6}),
    ("generic", 0.85, {"layers": 6}),
    ("megatron", 0.9, {}),
    ("megatron", 0.9, {"pp": 1}),
    ("megatron", 0.9, {"pp": 2, "vpp": 2, "schedule": "interleaved", "layers": 6}),
    ("torchtitan", None, {"pp": 2, "vpp": 2, "schedule": "interleaved", "layers": 6, "offload": False}),
    ("generic", 0.9, {"pp": 2, "vpp": 2, "schedule": "zbv", "layers": 5}),
]


@pytest.mark.parametrize(("framework", "memory_share", "layout"), SMALL)
def test_on_small_models_it_equals_brute_force_over_every_split_and_policy(framework, memory_share, layout):
    job = load_job(small_job(framework, memory_share, **layout), overrides={"layout.recompute": ["none", "full"]})
    result = refined(job)
    (plan,) = result.plans
    assert plan.launchable and plan.fits
    assert plan.step_time_s == pytest.approx(brute_force(job, plan.layout), rel=1e-9)
    assert (result.status, result.gap_any_split) == ("proven", pytest.approx(0, abs=1e-9))


@pytest.mark.slow
@pytest.mark.parametrize("memory_share", [0.9, 0.6])
def test_it_equals_brute_force_over_the_switches_too(memory_share):
    job = small_job("megatron", memory_share, software={}, layers=4, pp=2, dp=2, ep=2, zero=1)
    job = job.model_copy(update={"layout": job.layout.model_copy(update={"recompute": ()})})
    (plan,) = refined(job).plans
    assert plan.step_time_s == pytest.approx(brute_force(job, plan.layout), rel=1e-9)


def every_leaf(job):
    frontier = Frontier(grids_of(job, spaces_of(job), lambda: False, lambda *_: None))
    frontier.sweep_any_split(np.full(len(frontier.gpu_of_mesh), np.inf), lambda: False)
    return [frontier.cutting(number) for number in range(len(frontier.floors))]


@pytest.mark.parametrize(("framework", "memory_share", "layout"), SMALL[2:6])
def test_the_certificate_holds_and_is_close_without_trying_every_split(monkeypatch, framework, memory_share, layout):
    monkeypatch.setattr(sharpen, "FEW_LAYERS", 0)
    monkeypatch.setattr(sharpen, "SOUGHT_GAP", 0)
    job = small_job(framework, memory_share, **layout)
    result = refined(job)
    (plan,) = result.plans
    assert 0.9 <= plan.step_time_s * (1 - result.gap_any_split) / brute_force(job, plan.layout) <= 1 + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_split_beats_either_bound(random_job, seed):
    pins = {
        "pp": [2],
        "vpp": [1, 2],
        "cp": 1,
        "tp": 1,
        "micro_batch_size": [2],
        "recompute": ["none"],
        "offload": False,
    }
    job = random_job((0, 4, 5, 9, 10, 14)[seed % 6] + 15 * (seed // 6), counts=(4,), pins=pins, fitting_share=0.7)
    cuttings = [
        each for each in every_leaf(job) if each.workload.model.num_layers ** len(each.start.stage_layers) < 700
    ]
    for cutting in cuttings[:: max(len(cuttings) // 4, 1)]:
        recomputes = any(cutting.probe.recompute_layers)
        splits = [each for each in every_split(cutting.start) if any(each.recompute_layers) == recomputes]
        fitting = [
            each for each in splits if cutting.is_offered(each) and cutting.peak_bytes(each) <= cutting.limit_bytes
        ]
        if fitting:
            best_s = min(map(cutting.step_s, fitting))
            patient, hurried = certify.Certifier(lambda: False), certify.Certifier(lambda: True)
            for certifier in (patient, hurried):
                assert cutting.least_s <= certifier.least_step_s(cutting, 2 * best_s, True, 20) <= best_s
            assert hurried.proposals == 1


def test_a_program_that_drops_chains_keeps_its_limits_and_still_bounds():
    cutting = next(each for each in every_leaf(small_job("megatron", layers=24)) if each.footprint)
    chains = Chains(cutting, with_copies=True)
    program, counts = fractional.Fractional(cutting, chains, True), cutting.counts_of(cutting.start)
    for _ in range(20):
        program.add(chains.longest(counts)[1])
        least_s, counts = program.solve({})
    held = len(program._chain_rows)
    program._keep_longest(held - 1)
    assert len(program._chain_rows) == held - 1
    fewer_s, counts = program.solve({})
    assert counts.sum() == pytest.approx(24)
    assert 0 < fewer_s <= least_s * (1 + 1e-9)
    assert least_s <= cutting.step_s(cutting.start)


def test_the_solver_s_own_constraints_keep_each_stage_within_memory(monkeypatch):
    """With no second proposal allowed, and on a job whose quickest split is over the limit."""
    monkeypatch.setattr(cut, "MOST_TIGHTENINGS", 0)
    (roomy,) = refined(small_job("megatron", layers=24, micro_batch_size=2)).plans
    job = small_job("megatron", layers=24, micro_batch_size=2, recompute_layers=[0, 0, 0])
    job = load_job(job, overrides={"cluster.gpu": {"base": "h100", "memory_gib": 0.85 * roomy.peak_memory_gib}})
    assert balanced(job).status == "infeasible"
    (cutting,) = every_leaf(job)
    found = cut.cut(cutting)
    assert found.step_s < np.inf
    assert peak_bytes(cutting.workload, found.split, cutting.axes) <= cutting.limit_bytes
    assert found.split.stage_layers[0] < roomy.layout.stage_layers[0]
    (plan,) = refined(job).plans
    assert plan.peak_memory_gib <= plan.capacity_gib < plan.refined_from.peak_memory_gib


def test_the_solver_admits_only_meshes_with_room_for_the_state():
    """Adam's 18 bytes a parameter are 145 GB for Llama 8B: two GPUs must share them, or ZeRO-1 must over four."""
    job = {"model": "llama-3.1-8b", "cluster": {"gpu": "h100", "num_gpus": 8}, "layout": {"cp": 1}}
    (space,) = spaces_of(load_job(job | {"train": {"seq_len": 2048, "global_batch_size": 8}}))
    solved = meshes_within_memory(space, space.workload, 1)
    assert {*zip(solved["tp"].tolist(), solved["zero"].tolist(), strict=True)} == {*product((1, 2, 4, 8), (0, 1))} - {
        (1, 0)
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_no_place_gets_worse_and_each_plan_reproduces(random_job, seed):
    job = random_job(700 + seed, counts=(4,), top=3)
    before, after = balanced(job).plans, refined(job).plans
    assert len({plan.layout for plan in after}) == len(after) >= len(before)
    assert [plan.step_time_s for plan in after] == sorted(plan.step_time_s for plan in after)
    for old, new in zip(firsts_of_meshes(before), firsts_of_meshes(after), strict=False):
        assert new <= old * (1 + 1e-9)
    for plan in after:
        assert plan.launchable and plan.fits
        again = estimate_job(job_of_plan(job, plan))
        assert (again.step_time_s, again.peak_memory_gib) == (plan.step_time_s, plan.peak_memory_gib)
        assert all(not values or getattr(plan.layout, axis) in values for axis, values in job.layout)


def firsts_of_meshes(plans):
    meshes = {}
    for plan in plans:
        meshes.setdefault(
            tuple(getattr(plan.layout, axis) for axis in ("dp", "tp", "pp", "cp", "ep")), plan.step_time_s
        )
    return list(meshes.values())


def test_the_loss_takes_layers_from_the_last_stage():
    job = small_job("megatron", layers=18, micro_batch_size=1)
    (before,), (after,) = balanced(job).plans, refined(job).plans
    assert after.layout.stage_layers[-1] < before.layout.stage_layers[-1]
    assert (after.refined_from.layout, after.refined_from.step_time_s) == (before.layout, before.step_time_s)
    assert after.step_time_s < before.step_time_s


def test_a_switch_makes_a_job_fit_unless_the_job_forbids_it():
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": "h100", "num_gpus": 8},
        "software": {"framework": "transformers"},
    }
    job |= {"train": {"seq_len": 65536, "global_batch_size": 8}, "layout": {"cp": 1, "tp": 1}, "search": {"top": 1}}
    job = load_job(job)
    (plan,) = run_search(job).plans
    assert (plan.layout.fused_loss, plan.layout.offload) == (True, None)
    assert balanced(job).status == "infeasible"
    assert run_search(load_job(job, overrides={"software.fused_loss": False})).status == "infeasible"


def test_full_recompute_gives_way_to_a_few_layers():
    job = load_job(small_job("megatron", 0.85, pp=1), overrides={"layout.recompute": ["none", "full"]})
    (before,), (after,) = balanced(job).plans, refined(job).plans
    assert (before.layout.recompute, after.layout.recompute) == ("full", "none")
    assert 0 < after.layout.recompute_layers[0] < 9


@pytest.mark.parametrize(
    "pin", [{"stage_layers": (3, 3, 3)}, {"recompute_layers": (0, 0, 0)}, {"recompute_layers": (2, 1, 0)}]
)
def test_pins_hold(pin):
    (plan,) = refined(small_job("generic", 0.98 if "stage_layers" in pin else None, **pin)).plans
    assert plan.refined_from
    assert {axis: getattr(plan.layout, axis) for axis in pin} == pin


def test_the_command_shows_the_split_and_what_the_proof_covers(cli):
    job = ["--model", "llama-3.2-1b", "--gpu", "h100", "--num-gpus", 4, "--seq-len", 2048, "--global-batch-size", 64]
    out = " ".join(cli("search", *job, "--pp", 4, "--vpp", 1, "--top", 1, "--micro-batch-size", 1).out.split())
    plan = cli("show", 1, "--json").json
    assert plan["refined_from"]["layout"]["stage_layers"] == [4, 4, 4, 4]
    assert "layers by chunk: " in out
    assert all(words in out for words in ("CUDA graphs", "Any other split could gain nothing", ">1", "> recommended"))


def test_no_layout_is_cut_whose_logits_alone_are_too_large(monkeypatch):
    """131,072 tokens of 128,256 logits take 31 GiB in bf16."""
    monkeypatch.setattr("meshplan.planner.search.refine.frontier.cut", lambda cutting: pytest.fail(str(cutting.axes)))
    job = {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": {"base": "h100", "memory_gib": 30}, "num_gpus": 4},
        "train": {"seq_len": 131072, "global_batch_size": 4},
        "software": OLD_SOFTWARE,
        "layout": {"tp": 1, "cp": 1, "pp": 4, "vpp": 1, "offload": False},
    }
    assert run_search(load_job(job)).status == "infeasible"
