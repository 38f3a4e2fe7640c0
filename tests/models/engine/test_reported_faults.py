"""Faults that users have reported against similar tools, each with its right value."""

import pytest

from meshplan.models.architecture.blocks import blocks_of
from meshplan.models.architecture.counts import block_forward_flops_per_token, parameter_counts
from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.base.values import GIB
from meshplan.models.catalogue import load_model
from meshplan.models.costs.calls import job_kernels
from meshplan.models.estimates.estimate import model_flops_utilisation
from meshplan.models.hardware.kernels import Gemm, GroupedGemm
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.layout.axes import axes_of
from meshplan.models.memory.parameters import piece_parameters
from meshplan.models.pipeline.shape import Piece
from meshplan.models.workload.resolve import resolve_layout


def resolved(job):
    workload = workload_of(job)
    return workload, resolve_layout(workload, job.layout, job.cluster.num_gpus[0])


def test_experts_are_split_by_etp_and_ep_and_not_by_tp(estimate_of):
    (stage,) = estimate_of("qwen3-30b-a3b", 8, tp=2, etp=1, ep=8, zero=1).stages
    assert stage.expert_params == 3_623_878_656
    # Each expert is on one GPU only, so ZeRO shards just the dense parameters, over dp = 4.
    assert stage.memory_gib["optimizer"] * GIB == 12 * (stage.expert_params + stage.dense_params // 4)


def test_a_gpu_has_as_many_expert_rows_at_any_ep(job_of):
    activations = set()
    for ep in (1, 8):
        job = job_of("mixtral-8x7b", 8, ep=ep)
        up = [
            kernel
            for kernel in job_kernels(*resolved(job))
            if isinstance(kernel, Gemm | GroupedGemm) and (kernel.n, kernel.k) == (2 * 14336, 4096)
        ]
        assert [getattr(kernel, "groups", 1) * kernel.m for kernel in up] == [8192]
        activations.add(estimate_job(job).stages[0].memory_gib["activations"])
    assert max(activations) == pytest.approx(min(activations), rel=0.02)
    assert min(activations) * GIB > 32 * 8192 * 3 * 14336 * 2  # gate, up and their product, for each row


def test_the_heaviest_stage_is_shown_and_not_the_mean(estimate_of):
    estimate = estimate_of("llama-2-7b", 4, pp=4, stage_layers=[6, 8, 8, 10], recompute="full")
    assert [stage.layers for stage in estimate.stages] == [6, 8, 8, 10]
    assert estimate.stages[-1].dense_params == 2_154_909_696
    assert estimate.peak_memory_gib == estimate.stages[-1].peak_memory_gib > estimate.stages[0].peak_memory_gib


def test_norms_are_whole_on_every_tp_rank(estimate_of):
    (stage,) = estimate_of("llama-2-7b", 32, tp=8, software={"framework": "torchtitan"}).stages
    norms = 266_240
    assert stage.dense_params == (parameter_counts(load_model("llama-2-7b")).total - norms) // 8 + norms


def test_dp_traffic_crosses_nodes_when_tp_fills_one(estimate_of):
    estimate = estimate_of("llama-2-7b", 32, tp=8, zero=0)
    ring_bytes = 2 * 3 / 4 * 4 * estimate.stages[0].dense_params
    assert estimate.traffic_bytes.by_link["scaleout"] == pytest.approx(ring_bytes)
    assert estimate_of("llama-2-7b", 8, tp=8).traffic_bytes.by_link["scaleout"] == 0


def test_zero_2_shards_the_gradients(estimate_of):
    (stage,) = estimate_of("llama-3.2-1b", 8, zero=2, software={"framework": "deepspeed"}).stages
    lasting_bytes = GIB * sum(stage.memory_gib[part] for part in ("weights", "gradients", "optimizer"))
    assert 1e9 * lasting_bytes / stage.dense_params == pytest.approx(3.75e9)


@pytest.mark.parametrize("tied", [True, False])
def test_tying_the_embeddings_does_not_change_flops(tied):
    blocks = blocks_of(load_model("llama-3.2-1b").model_copy(update={"tied_embeddings": tied}))
    assert sum(block_forward_flops_per_token(block, 4096) for block in (blocks.embedding, blocks.head)) == 525_336_576


@pytest.mark.parametrize(("name", "flops"), [("qwen3-30b-a3b", 75_497_472), ("mixtral-8x7b", 704_643_072)])
def test_expert_flops_use_the_experts_own_width(name, flops):
    model = load_model(name)
    more = model.model_copy(update={"experts": model.experts.model_copy(update={"top_k": 2 * model.experts.top_k})})
    larger, smaller = (block_forward_flops_per_token(blocks_of(each).layers[-1], 4096) for each in (more, model))
    assert larger - smaller == flops


def test_mfu_is_against_the_dense_peak(job_of):
    job = job_of("llama-2-7b", 8, gpu="B200")
    assert model_flops_utilisation(900e12, workload_of(job)) == pytest.approx(0.4)
    estimate = estimate_job(job)
    assert estimate.mfu == pytest.approx(estimate.model_flops / estimate.step_time_s / 8 / 2250e12)


def test_a_shape_that_was_never_measured_still_gets_an_estimate(estimate_of):
    model = {"model_type": "llama", "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    estimate = estimate_of(model | {"intermediate_size": 5, "vocab_size": 7}, 1, seq_len=3, batch=1)
    assert estimate.step_time_s > 0
    assert estimate.cost_basis["datasheet"] > 0
    assert sum(estimate.cost_basis.values()) == pytest.approx(1)


def test_every_expert_counts_in_memory_and_not_only_the_active_ones(job_of):
    workload, layout = resolved(job_of("mixtral-8x7b", 1))
    block = workload.setup.blocks.layers[0]
    axes = axes_of(layout)
    held = piece_parameters(SCALARS, workload.setup, Piece(block), axes.mesh, axes.sharding)
    assert held.expert == 8 * 3 * 4096 * 14336
    assert held.whole == sum(weight.size for weight in block.weights)


def test_earlier_stages_hold_more_micro_batches(estimate_of):
    def held(batch):
        return [stage.memory_gib["activations"] for stage in estimate_of("llama-2-7b", 8, pp=8, batch=batch).stages]

    plenty, one = held(64), held(1)
    each = plenty[1] - plenty[2]
    assert each == pytest.approx(one[1], rel=0.15)
    assert [(plenty[stage] - one[stage]) / each for stage in range(1, 7)] == pytest.approx([6, 5, 4, 3, 2, 1])
