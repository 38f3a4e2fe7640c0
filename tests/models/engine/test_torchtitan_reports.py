"""Runs that torchtitan's users reported. Memory is what the allocator reserved, so a tenth either way is allowed."""

import pytest

from meshplan.models.graph.policy import KEEP_ALL, REPLAY_ALL
from meshplan.models.graph.tensors import ByHeads
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import RecomputeMode
from meshplan.models.pipeline.shape import Piece

H100_96G = {"base": "H100_80G_SXM", "memory_gib": 95, "hbm_gb_per_s": 2400}
EAGER = {"framework": "torchtitan", "year": 2025}
COMPILED = EAGER | {"compiled": True}
QWEN3_32B = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
QWEN3_32B |= {"tie_word_embeddings": False}
CHUNKED = COMPILED | {"fused_loss": True}


@pytest.mark.parametrize(
    ("model", "gpu", "num_gpus", "seq_len", "batch", "software", "layout", "reserved_gib"),
    [
        ("deepseek-v2-lite", "b200", 8, 6144, 32, COMPILED, (4, "none", {}), 157.0),  # pull request 1993
        (QWEN3_32B, H100_96G, 8, 4096, 16, COMPILED, (2, "full", {}), 81.85),  # 1690
        (QWEN3_32B, H100_96G, 32, 4096, 64, EAGER, (16, "full", {"tp": 8}), 43.45),  # 1690
        ("llama-3.1-8b", H100_96G, 4, 8192, 2, EAGER, (1, "full", {"cp": 2}), 44.85),  # 1884
        # pith-train's issue 79. Whole blocks compile only up to 0.3, which has 2025's policy. 0.4's keeps 96 GiB more.
        ("qwen3-30b-a3b", "b200", 8, 8192, 64, CHUNKED, (8, "selective", {}), 141.8),
    ],
    ids=["fp32 expert rows", "gradients' own stream", "parallel loss", "cp", "selective experts"],
)
def test_reported_memory(estimate_of, model, gpu, num_gpus, seq_len, batch, software, layout, reserved_gib):
    size, recompute, axes = layout
    options = {"gpu": gpu, "seq_len": seq_len, "batch": batch, "software": software}
    estimate = estimate_of(model, num_gpus, **options, micro_batch_size=size, recompute=recompute, **axes)
    assert estimate.fits
    assert estimate.peak_memory_gib == pytest.approx(reserved_gib, rel=0.1)


def test_selective_checkpointing_lets_experts_fit(estimate_of):
    """torchtitan's report 1789 ran its own recipe, which compiles the loss. An eager one takes 12 bytes a logit."""
    layout = {"micro_batch_size": 8, "recompute": "selective"}
    assert estimate_of("deepseek-v2-lite", 8, software=EAGER, **layout).fits
    assert not estimate_of("deepseek-v2-lite", 8, software=EAGER | {"fused_loss": False}, **layout).fits


def test_eager_tensor_parallel_step(estimate_of):
    """Pull request 1690. Its norms, on the stream and on each head, are taken to be unfused."""
    estimate = estimate_of(QWEN3_32B, 32, gpu=H100_96G, software=EAGER, tp=8, micro_batch_size=16, recompute="full")
    assert estimate.step_time_s == pytest.approx(9.352, rel=0.15)


def test_accumulation_around_a_pipeline(estimate_of):
    """Two logs of one job, with 32 micro-batches a step and a flush after every 8."""
    options = {"gpu": "h200", "seq_len": 1024, "software": EAGER, "pp": 4, "micro_batch_size": 2}
    options |= {"stage_layers": [8, 9, 8, 7], "pipeline_micro_batches": 8}
    assert estimate_of("llama-3.1-8b", 4, **options).step_time_s == pytest.approx(2.673, rel=0.15)
    assert estimate_of("llama-3.1-8b", 4, **options, schedule="gpipe").fits


def test_remat_leaves_prediction_layers_alone(job_of):
    setup = workload_of(job_of("deepseek-v3", 256, software={"framework": "torchtitan"})).setup
    assert setup.policy(Piece(setup.blocks.mtp), RecomputeMode.full) == KEEP_ALL
    assert setup.policy(Piece(setup.blocks.layers[-1]), RecomputeMode.full) == REPLAY_ALL


@pytest.mark.parametrize("mode", [RecomputeMode.none, RecomputeMode.selective])
def test_cp_saves_the_gathered_keys_and_values(job_of, mode):
    setup = workload_of(job_of("llama-3.1-8b", 8, software={"framework": "torchtitan"})).setup
    kept = setup.retention(setup.blocks.layers[0], setup.stack.policy(mode)).kept
    assert kept[ByHeads(8, all_keys=True, may_deal_heads=False)] == 2 * 2 * 1024
