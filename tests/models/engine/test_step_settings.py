"""What the optimizer, the dtypes, offload, hooks, graphs and flushes do to a step, against closed forms."""

from collections import Counter

import pytest

from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS
from meshplan.models.costs.muon import newton_schulz
from meshplan.models.hardware.fabric import HOST_LINK_OF_PEAK
from meshplan.models.hardware.kernels import Gemm
from meshplan.models.hardware.rooflines import flops
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of

PARAMETERS = 6_738_415_616  # of llama-2-7b
MATRICES = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)


def estimate(num_gpus=8, *, model="llama-2-7b", gpu="H100", train=(), software=(), **layout):
    job = {
        "model": model,
        "cluster": {"gpu": gpu, "num_gpus": num_gpus},
        "train": {"seq_len": 4096, "global_batch_size": 32, **dict(train)},
        "software": dict(software),
        "layout": layout,
    }
    return estimate_job(load_job(job))


def sent(estimate, op):
    """Bytes of the whole buffer, of which each of eight ranks sends seven eighths."""
    return estimate.traffic_bytes.by_collective[op] * 8 / 7


@pytest.mark.parametrize(("dtype", "size"), [("fp32", 4), ("bf16", 2)])
def test_gradients_are_reduced_in_their_dtype(dtype, size):
    assert sent(estimate(train={"gradient_dtype": dtype}), "reduce_scatter") == pytest.approx(size * PARAMETERS, 1e-3)


@pytest.mark.parametrize(
    ("precision", "recipe", "size"), [("fp8", "tensorwise", 1), ("fp8", "mxfp8", 2), ("fp4", None, 9 / 16)]
)
def test_matrices_are_gathered_as_their_recipe_keeps_them(precision, recipe, size):
    found = estimate(gpu="B200", train={"precision": precision}, software={"fp8_recipe": recipe})
    assert sent(found, "all_gather") == pytest.approx(size * MATRICES + 2 * (PARAMETERS - MATRICES), rel=1e-3)


def test_frozen_weights_are_gathered_where_they_are_sharded_and_never_reduced():
    train = {"lora": {"rank": 16, "targets": "attention"}, "global_batch_size": 8}
    adapters = 32 * 4 * 2 * 16 * 4096
    whole, sharded = (estimate(train=train, software={"framework": "deepspeed"}, zero=zero) for zero in (2, 3))
    assert sent(whole, "all_reduce") / 2 == sent(sharded, "reduce_scatter") == pytest.approx(2 * adapters)
    assert sent(whole, "all_gather") == pytest.approx(2 * adapters)
    assert sent(sharded, "all_gather") == pytest.approx(2 * 2 * (PARAMETERS + adapters), rel=1e-3)


def test_the_optimizers_step_follows_its_bytes():
    def step_s(**train):
        return estimate(1, train=train, software={"framework": "torchtitan"}).time_breakdown_s["optimizer"]

    # The gradient is read twice; the weight and both moments are read and written.
    assert step_s(optimizer_state_dtype="bf16") / step_s() == pytest.approx(24 / 32, rel=0.02)
    assert step_s(optimizer_state_dtype="bf16", master_weights=False) / step_s() == pytest.approx(16 / 32, rel=0.02)


def test_newton_schulz_does_the_flops_of_five_iterations():
    done = sum(repeats * flops(call) for call, repeats in newton_schulz(11008, 4096) if isinstance(call, Gemm))
    assert done == 5 * 2 * 4096**2 * (2 * 11008 + 4096)


def muon_s(num_gpus, framework="megatron", **layout):
    train = {"optimizer": "muon", "global_batch_size": 1024}
    return estimate(num_gpus, train=train, software={"framework": framework}, **layout).time_breakdown_s["optimizer"]


def test_muon_takes_its_flops_at_a_matmuls_rate_and_is_shared_until_one_matrix_is_left():
    work = 32 * 5 * 2 * 4096**2 * (4 * 3 * 4096 + 3 * (2 * 11008 + 4096))
    assert 0.5 < work / muon_s(1) / 989e12 < 0.75
    assert muon_s(8) == pytest.approx(muon_s(1) / 8, rel=0.1)
    assert muon_s(1024) > 0.9 * 5 * 2 * 4096**2 * (2 * 11008 + 4096) / 989e12 + muon_s(1) / 1024


def test_megatron_repeats_muon_on_every_tp_rank_and_torchtitan_shares_it():
    assert muon_s(8, tp=8) > 0.85 * muon_s(1)
    assert muon_s(8, "torchtitan", tp=8) == pytest.approx(muon_s(1, "torchtitan") / 8, rel=0.05)


def test_the_ranks_of_a_host_share_its_processors_for_adam():
    found = estimate(software={"framework": "deepspeed"}, offload={"optimizer": True})
    whole_s = DEFAULT_CONSTANTS.cpu_adam_s_per_billion * PARAMETERS / 1e9
    copies_s = (4 + 2) * PARAMETERS / 8 / (64e9 * HOST_LINK_OF_PEAK)
    assert found.time_breakdown_s["optimizer"] == pytest.approx(whole_s / 8 + copies_s, rel=1e-3)
    assert found.time_breakdown_s["host"] == pytest.approx(whole_s * 7 / 8, rel=1e-3)
    assert found.traffic_bytes.by_link["host"] == pytest.approx((4 * 2 + 4) * PARAMETERS / 8, rel=1e-3)


def on_link(gb_per_s, **layout):
    gpu = {"base": "H100", "host_link_gb_per_s": gb_per_s}
    return estimate(1, gpu=gpu, software={"framework": "deepspeed"}, recompute="full", zero=3, **layout)


def test_offloaded_activations_are_free_on_a_fast_link_and_set_the_pace_on_a_slow_one():
    offload, inputs = {"activations": True}, 32 * 32 * 4096 * 4096 * 2
    assert on_link(450, offload=offload).step_time_s == pytest.approx(on_link(450).step_time_s)
    slow = on_link(0.1, offload=offload)
    assert slow.traffic_bytes.by_link["host"] == inputs
    assert slow.step_time_s == pytest.approx(2 * inputs / (0.1e9 * HOST_LINK_OF_PEAK), rel=1e-3)


def test_offloaded_weights_come_in_for_both_passes():
    slow = on_link(0.1, offload={"weights": True})
    assert slow.step_time_s == pytest.approx(32 * 2 * 2 * PARAMETERS / (0.1e9 * HOST_LINK_OF_PEAK), rel=1e-3)


def test_zero_3_is_bound_by_its_hooks_until_a_micro_batch_is_large():
    def compute_s(zero, seq_len):
        return estimate(train={"seq_len": seq_len}, software={"framework": "deepspeed"}, zero=zero).compute_time_s

    assert compute_s(3, 128) > 4 * 32 * 9 * 2 * DEFAULT_CONSTANTS.module_hook_s
    assert compute_s(3, 128) > 2 * compute_s(2, 128)
    assert compute_s(3, 16384) == pytest.approx(compute_s(2, 16384), rel=0.03)


@pytest.mark.parametrize(("model", "layout"), [("llama-3.2-1b", {}), ("olmoe-1b-7b", {"ep": 8})])
def test_cuda_graphs_lift_the_hosts_limit(model, layout):
    def compute_s(graphs):
        software = {"framework": "generic", "cuda_graphs": graphs}
        return estimate(model=model, train={"seq_len": 128}, software=software, **layout).compute_time_s

    assert compute_s("none") > 1.2 * compute_s("partial") > 1.3 * compute_s("full")


def test_narrower_matmuls_are_faster_and_finer_scales_slower():
    def compute_s(precision, recipe=None):
        options = {"train": {"precision": precision, "seq_len": 8192}, "software": {"fp8_recipe": recipe}}
        return estimate(gpu="B200", micro_batch_size=4, **options).compute_time_s

    assert compute_s("fp4") < compute_s("fp8", "delayed") < compute_s("fp8", "rowwise") < compute_s("bf16")


def test_each_flush_has_its_own_bubble_and_the_step_one_sync():
    one, flushed = estimate(8, pp=4), estimate(8, pp=4, pipeline_micro_batches=4)
    short = estimate(8, pp=4, train={"global_batch_size": 8})
    assert flushed.time_breakdown_s["bubble"] == pytest.approx(4 * short.time_breakdown_s["bubble"])
    assert flushed.time_breakdown_s["compute"] == pytest.approx(one.time_breakdown_s["compute"])
    assert flushed.traffic_bytes == one.traffic_bytes


def test_megatron_all_reduces_the_gradients_of_muons_matrices():
    found = estimate(train={"optimizer": "muon"})
    assert sent(found, "all_reduce") == pytest.approx(2 * 4 * MATRICES, rel=1e-3)
    assert sent(found, "reduce_scatter") == pytest.approx(4 * (PARAMETERS - MATRICES), rel=1e-3)


@pytest.mark.parametrize(("schedule", "vpp"), [("dualpipe", 1), ("dualpipev", 2)])
def test_a_folded_stage_holds_one_embedding_for_the_model_and_its_prediction_module(schedule, vpp):
    job = {"model": "deepseek-v3", "cluster": {"gpu": "H800"}, "train": {"seq_len": 4096, "global_batch_size": 64}}
    pipeline = workload_of(load_job(job)).setup.pipeline(schedule, 4, vpp, None, None)
    held = sum((pipeline.contents[slot] for slot in pipeline.slots_of(0)), Counter())
    assert {piece.borrowed: count for piece, count in held.items() if piece.block.role == "embedding"} == {
        False: 1,
        True: 1,
    }
