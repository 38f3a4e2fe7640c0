"""Each framework's bytes per parameter, micro-batches in flight and launch rules, as its source gives them."""

import pytest

from meshplan.models.base.values import GIB

DP = 8


@pytest.mark.parametrize(
    ("framework", "precision", "layout", "weights", "gradients", "optimizer"),
    [
        ("megatron", "bf16", {"zero": 0}, 2, 4, 12),
        ("megatron", "bf16", {"zero": 1}, 2, 4, 12 / DP),
        ("megatron", "bf16", {"zero": 1, "cp": 2}, 2, 4, 12 / DP),
        ("megatron", "bf16", {"zero": 1, "shard_size": 2}, 2, 4, 12 / 2),
        ("megatron", "bf16", {"zero": 3}, 2 / DP, 4 / DP, 12 / DP),
        ("megatron", "fp16", {"zero": 0}, 2, 6, 12),
        ("megatron", "fp16", {"zero": 1}, 2, 2 + 4 / DP, 12 / DP),
        ("megatron", "fp32", {"zero": 0}, 4, 4, 8),
        ("generic", "bf16", {"zero": 2}, 2, 4 / DP, 12 / DP),
        ("generic", "bf16", {"zero": 3}, 2 / DP, 4 / DP, 12 / DP),
        ("torchtitan", "bf16", {"zero": 3}, 0, 4 / DP, 12 / DP),
        ("torchtitan", "bf16", {"zero": 3, "shard_size": 4}, 0, 4 / 4, 12 / 4),
        ("torchtitan", "bf16", {"zero": 3, "pp": 2}, 2, 4 + 4 / DP, 12 / DP),
        ("transformers", "bf16", {"zero": 3}, 0, 4 / DP, 12 / DP),
        ("transformers", "bf16", {"zero": 0}, 2, 4 + 4, 12),
        ("deepspeed", "bf16", {"zero": 1}, 2, 2, 12 / DP),
        ("deepspeed", "bf16", {"zero": 2}, 2, 2 / DP, 12 / DP),
        ("deepspeed", "bf16", {"zero": 3}, 2 / DP, 2 / DP, 12 / DP),
    ],
)
def test_bytes_per_parameter(estimate_of, framework, precision, layout, weights, gradients, optimizer):
    software, num_gpus = {"framework": framework}, DP * layout.get("pp", 1)
    for stage in estimate_of("llama-2-7b", num_gpus, precision=precision, software=software, **layout).stages:
        each = [stage.memory_gib[part] * GIB / stage.dense_params for part in ("weights", "gradients", "optimizer")]
        assert each == pytest.approx([weights, gradients, optimizer])
        assert sum(stage.memory_gib.values()) == pytest.approx(stage.peak_memory_gib)


def test_experts_are_sharded_over_their_own_replicas(estimate_of):
    (stage,) = estimate_of("mixtral-8x7b", 64, tp=2, ep=4, etp=2, zero=1).stages
    assert stage.expert_params == 32 * 2 * 3 * 4096 * 14336 // 2
    assert stage.memory_gib["optimizer"] * GIB == 12 * (stage.dense_params // 32 + stage.expert_params // 8)


def test_megatron_pads_the_vocabulary_to_128_times_tp(estimate_of):
    first, second, _, _ = estimate_of("llama-2-7b", 32, tp=8, pp=4).stages
    assert first.dense_params - second.dense_params == 32768 // 8 * 4096


@pytest.mark.parametrize(
    ("framework", "micro_batches", "round_size"),
    [("megatron", 16, 4), ("torchtitan", 16, 4), ("torchtitan", 10, 5), ("torchtitan", 7, 7), ("megatron", 4, 4)],
)
def test_chunks_in_flight_under_interleaving(estimate_of, framework, micro_batches, round_size):
    """Under full recompute a layer keeps its input alone, so the count can be read from the bytes."""
    pp, vpp, chunk_gib = 4, 4, 2 * 4096 * 4096 * 2 / GIB

    def held_gib(batch):
        layout = {"pp": pp, "vpp": vpp, "recompute": "full"}
        estimate = estimate_of("llama-2-7b", pp, batch=batch, software={"framework": framework}, **layout)
        return [stage.memory_gib["activations"] for stage in estimate.stages]

    for stage, (many, one) in enumerate(zip(held_gib(micro_batches), held_gib(1), strict=True)):
        expected = min(2 * (pp - stage - 1) + (vpp - 1) * round_size + 1, micro_batches * vpp)
        assert (many - one) / chunk_gib + vpp == pytest.approx(expected), stage


REFUSED = [
    ("megatron", "qwen2.5-7b", 8, {"tp": 8}, "tp_divides_heads"),
    ("megatron", "llama-2-7b", 4, {"pp": 4, "vpp": 2, "batch": 6}, "rounds_are_whole"),
    ("megatron", "llama-2-7b", 1, {"vpp": 2}, "schedule_needs_stages"),
    ("megatron", "llama-2-7b", 4, {"cp": 4, "seq_len": 4100}, "sequence_splits_for_ring"),
    ("megatron", "gpt-oss-20b", 16, {"tp": 4, "cp": 4}, "sinks_need_cp_by_heads"),
    ("megatron", "llama-2-7b", 4, {"pp": 2, "schedule": "zb1p"}, "schedule_exists"),
    ("megatron", "llama-2-7b", 4, {"ep": 2}, "no_experts"),
    ("megatron", "mixtral-8x7b", 6, {"ep": 3, "batch": 6}, "ep_divides_experts"),
    ("megatron", "mixtral-8x7b", 12, {"ep": 8, "batch": 12}, "experts_tile_stage"),
    ("megatron", "mixtral-8x7b", 8, {"tp": 2, "sequence_parallel": False}, "moe_needs_sequence_parallel"),
    ("megatron", "gpt-oss-20b", 8, {"tp": 2, "etp": 2}, "expert_biases_need_etp_1"),
    ("torchtitan", "llama-3.1-70b", 16, {"tp": 16}, "tp_divides_kv_heads"),
    ("torchtitan", "llama-2-7b", 4, {"pp": 4, "batch": 3}, "micro_batches_fill_stages"),
    ("torchtitan", "llama-2-7b", 4, {"pp": 4, "vpp": 2, "batch": 9}, "rounds_are_even"),
    ("torchtitan", "llama-2-7b", 4, {"tp": 2, "cp": 2, "seq_len": 4100}, "sequence_splits"),
    ("torchtitan", "llama-3.2-1b", 2, {"pp": 2}, "pipeline_needs_untied_ends"),
    ("torchtitan", "deepseek-v3", 64, {"pp": 2}, "pipeline_needs_untied_ends"),
    ("torchtitan", "mixtral-8x7b", 8, {"tp": 4, "ep": 2}, "ep_covers_tp"),
    ("torchtitan", "mixtral-8x7b", 8, {"ep": 8, "shard_size": 4}, "ep_within_shards"),
    ("torchtitan", "mixtral-8x7b", 8, {"tp": 2, "ep": 2, "etp": 2}, "no_etp"),
    ("deepspeed", "llama-2-7b", 4, {"pp": 2, "zero": 2}, "pipeline_needs_zero_1"),
    ("deepspeed", "llama-2-7b", 4, {"pp": 2, "zero": 3}, "pipeline_needs_zero_1"),
    ("deepspeed", "llama-2-7b", 4, {"pp": 2, "zero": 1}, "no_pipeline"),
    ("transformers", "llama-2-7b", 4, {"pp": 2}, "no_pipeline"),
    ("generic", "llama-2-7b", 4, {"pp": 4, "schedule": "dualpipe", "batch": 6}, "micro_batches_fill_both_directions"),
]
LAUNCHED = [
    ("megatron", "llama-3.1-70b", 16, {"tp": 16}),  # a multiple of the KV heads
    ("megatron", "mixtral-8x7b", 8, {"tp": 4, "ep": 8}),  # ep need not divide dp
    ("megatron", "llama-2-7b", 5, {"pp": 5}),
    ("megatron", "llama-2-7b", 4, {"pp": 4, "batch": 2}),
    ("torchtitan", "llama-2-7b", 4, {"pp": 4, "vpp": 2, "batch": 10}),
    ("torchtitan", "mixtral-8x7b", 8, {"tp": 2, "ep": 8}),
    ("deepspeed", "llama-2-7b", 4, {"tp": 2, "zero": 1}),
    ("generic", "llama-2-7b", 4, {"pp": 2, "zero": 3, "schedule": "zb2p"}),
]


@pytest.mark.parametrize(("framework", "model", "num_gpus", "options", "rule"), REFUSED)
def test_a_refused_layout_is_estimated_with_its_rule_named(estimate_of, framework, model, num_gpus, options, rule):
    estimate = estimate_of(model, num_gpus, software={"framework": framework}, **options)
    assert not estimate.launchable
    assert rule in [warning.partition(":")[0] for warning in estimate.warnings]
    assert estimate.step_time_s > 0


@pytest.mark.parametrize(("framework", "model", "num_gpus", "options"), LAUNCHED)
def test_what_a_framework_allows_is_launchable(estimate_of, framework, model, num_gpus, options):
    estimate = estimate_of(model, num_gpus, software={"framework": framework}, **options)
    assert estimate.launchable, estimate.warnings


def test_postponed_weight_gradients_hold_what_recompute_made_again(estimate_of):
    """ZB-1P's stage r is r + 1 micro-batches behind with its weight gradients, which need the matmuls' inputs."""

    def held_gib(schedule, recompute):
        layout = {"pp": 4, "schedule": schedule, "recompute": recompute}
        estimate = estimate_of("llama-2-7b", 4, software={"framework": "generic"}, **layout)
        return [stage.memory_gib["activations"] for stage in estimate.stages]

    plain, whole, recomputed = held_gib("1f1b", "none"), held_gib("zb1p", "none"), held_gib("zb1p", "full")
    micro_batch_gib, inputs_gib = plain[0] - plain[1], 8 * 4096 * 4096 * 2 / GIB
    assert whole[:3] == pytest.approx([plain[0]] * 3)
    expected = [plain[0] - (3 - stage) * (micro_batch_gib - inputs_gib) for stage in range(3)]
    assert recomputed[:3] == pytest.approx(expected)
