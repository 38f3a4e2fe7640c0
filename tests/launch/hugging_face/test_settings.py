"""Each training setting, under both engines: it reaches the ranks and trains, or a rule refuses it by name."""

import json

import pytest

from meshplan import InputError

BF16, FP32, BYTE = "torch.bfloat16", "torch.float32", "torch.uint8"
PURE_BF16 = {"master_weights": False, "optimizer_state_dtype": "bf16", "gradient_dtype": "bf16"}
BOTH = {"optimizer": True, "weights": True}


def lora(targets="all", base_dtype="bf16"):
    return {"lora": {"rank": 4, "targets": targets, "base_dtype": base_dtype}}


ADAPTED = [
    ("transformers", "llama", 1, {"zero": 0} | lora()),
    ("transformers", "llama tied", 2, {"zero": 3, "recompute": "full", "fused_loss": True} | lora("attention")),
    ("transformers", "llama", 2, {"zero": 2} | lora(["q_proj", "down_proj", "lm_head"], "fp32")),
    ("transformers", "llama", 2, {"zero": 0, "recompute": "full"} | lora(base_dtype="nf4")),
    ("transformers", "llama", 2, {"zero": 3} | lora(base_dtype="nf4")),
    ("transformers", "phi3", 1, {"zero": 0} | lora(["qkv_proj", "gate_up_proj"])),
    ("transformers", "gpt2", 1, {"zero": 0} | lora("attention")),
    ("transformers", "deepseek_v3", 2, {"zero": 3} | lora("attention")),
    ("deepspeed", "llama", 2, {"zero": 2, "recompute": "full"} | lora()),
    ("deepspeed", "llama", 2, {"zero": 3, "cp": 2, "fused_loss": True} | lora("attention")),
    ("deepspeed", "llama", 2, {"zero": 2} | lora(base_dtype="nf4")),
    ("deepspeed", "llama", 2, {"zero": 3} | lora(base_dtype="nf4")),
]


@pytest.mark.parametrize(("framework", "model", "ranks", "settings"), ADAPTED, ids=str)
def test_only_the_planned_adapters_train(tiny_folder, forked, own_data, learns, framework, model, ranks, settings):
    folder = tiny_folder(framework, model, ranks, **settings)
    learns(run := forked(folder, **own_data))
    for rank in run.ranks:
        assert rank["trainable"] == folder.estimate.trainable_params
        assert not rank["frozen_moved"]
        assert rank["trained_dtypes"] == [FP32 if framework == "transformers" else BF16]
        assert ("Linear4bit" in rank["modules"]) == (settings["lora"]["base_dtype"] == "nf4")


# The optimizers that step, and the dtypes of their first moments. bitsandbytes keeps small tensors in fp32.
OPTIMIZED = [
    ("transformers", {"zero": 3} | PURE_BF16, {"AdamW": [BF16]}),
    ("transformers", {"zero": 0} | PURE_BF16, {"AdamW": [BF16]}),
    ("transformers", {"zero": 3, "optimizer": "muon"}, {"Muon": [FP32], "AdamW": [FP32]}),
    ("transformers", {"zero": 3, "tp": 2, "optimizer": "muon"}, {"Muon": [FP32], "AdamW": [FP32]}),
    ("transformers", {"zero": 0, "optimizer_state_dtype": "int8"}, {"AdamW8bit": [FP32, BYTE]}),
    ("transformers", {"zero": 3, "optimizer_state_dtype": "int8"}, {"AdamW8bit": [FP32, BYTE]}),
    ("transformers", {"zero": 3, "offload": BOTH}, {"AdamW": [FP32]}),
    ("deepspeed", {"zero": 2} | PURE_BF16, {"AdamW": [BF16]}),
    ("deepspeed", {"zero": 3} | PURE_BF16, {"AdamW": [BF16]}),
    *(("deepspeed", {"zero": zero, "gradient_dtype": "fp32"}, {"AdamW": [FP32]}) for zero in (1, 3)),
    ("deepspeed", {"zero": 0, "optimizer": "muon"}, {"MuonWithAuxAdam": [FP32], "AdamW": [FP32]}),
    ("deepspeed", {"zero": 2, "optimizer": "muon"}, {"MuonWithAuxAdam": [BF16, FP32], "AdamW": [BF16, FP32]}),
    ("deepspeed", {"zero": 3, "optimizer": "muon"}, {"MuonWithAuxAdam": [BF16, FP32], "AdamW": [BF16, FP32]}),
    ("deepspeed", {"zero": 0, "optimizer_state_dtype": "int8"}, {"AdamW8bit": [FP32, BYTE]}),
    ("deepspeed", {"zero": 3, "optimizer_state_dtype": "int8"}, {"AdamW8bit": [BYTE]}),
    ("deepspeed", {"zero": 1, "offload": {"optimizer": True}}, {"DeepSpeedCPUAdam": [FP32]}),
    ("deepspeed", {"zero": 2, "offload": {"optimizer": True}, "master_weights": False}, {"DeepSpeedCPUAdam": [BF16]}),
    ("deepspeed", {"zero": 3, "offload": BOTH}, {"DeepSpeedCPUAdam": [FP32]}),
    ("deepspeed", {"zero": 3, "offload": {"weights": True}}, {"AdamW": [FP32]}),
]


@pytest.mark.parametrize(("framework", "settings", "optimizers"), OPTIMIZED, ids=str)
def test_the_planned_optimizer_steps(tiny_folder, forked, own_data, learns, framework, settings, optimizers):
    folder = tiny_folder(framework, "llama", 2, **settings)
    learns(run := forked(folder, TORCHDYNAMO_DISABLE="1", **own_data))  # DeepSpeed would compile its Muon
    assert [rank["optimizers"] for rank in run.ranks] == [optimizers] * 2


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fp8_converts_the_layers_by_its_recipe(tiny_folder, forked, own_data, learns, recipe):
    learns(
        run := forked(
            tiny_folder(
                "transformers", "llama", 2, tp=2 if recipe == "rowwise" else 1, precision="fp8", fp8_recipe=recipe
            ),
            **own_data,
        )
    )
    assert run.ranks[0]["fp8_scales"] == [{"tensorwise": "tensorwise", "rowwise": "axiswise"}[recipe]] * 14


@pytest.mark.parametrize(("framework", "attention"), [("transformers", "flash"), ("deepspeed", "unfused")])
def test_packed_documents_do_not_see_each_other(tiny_folder, forked, own_data, tmp_path, framework, attention):
    """Then their order cannot change the gradient. Each line fills half a sequence, and all start with one token."""
    one, other = "a b c d d c b\n", "a d d b b c a\n"
    sums = []
    for lines, length in ((one + other, 8), (other + one, 8), (other + one, None)):
        (tmp_path / "text.txt").write_text(lines * 2)
        settings = {"mean_document_len": length, "attention": attention, "precision": "fp32", "micro_batch_size": 1}
        folder = tiny_folder(framework, "llama", 1, global_batch_size=1, **settings)
        run = forked(folder, **own_data | {"TRAIN_STEPS": "1"})
        assert run.ended_well, run.log[-6000:]
        sums.append(run.ranks[0]["summed_moments"])
    assert sums[0] == pytest.approx(sums[1], rel=1e-5) and sums[1] != pytest.approx(sums[2], rel=1e-3)


def test_deepspeed_takes_the_deepep_settings(tiny_folder):
    """DeepEP itself needs GPUs, so this goes only as far as DeepSpeed's reader."""
    from deepspeed.module_inject.auto_ep_config import parse_autoep_config, validate_autoep_config

    folder = tiny_folder("deepspeed", "mixtral", 2, ep=2, dispatcher="deepep")
    config = parse_autoep_config(json.loads((folder.path / "ds_config.json").read_text())["expert_parallel"])
    validate_autoep_config(config, world_size=2, pp_size=1, tp_size=1, sp_size=1)
    assert (config.comm_backend, config.comm_max_tokens_per_rank) == ("deepep", 32)


REFUSED_BY_BOTH = [
    ("llama", {"precision": "fp4", "gpu": "b200"}, "no_fp4"),
    ("llama", {"recompute_modules": ["mlp"]}, "no_recompute_modules"),
    ("llama", {"cuda_graphs": "full"}, "no_cuda_graphs"),
    ("llama", {"loss_kernel": "te"}, "no_loss_kernel"),
    ("llama", {"pipeline_micro_batches": 1}, "no_pipeline_micro_batches"),
    ("llama", {"offload": {"activations": 0.5}}, "offloads_checkpoints_only"),
    ("llama", {"offload": {"activations": ["core_attn"]}, "recompute": "full"}, "offloads_checkpoints_only"),
    ("llama", {"precision": "fp32"} | lora(), "lora_base_matches_precision"),
    ("llama", {"fused_loss": True} | lora(["lm_head"]), "fused_loss_without_adapter"),
    ("mixtral", lora(), "lora_leaves_experts"),
    ("mixtral", lora("attention", "nf4"), "nf4_without_experts"),
    ("granitemoehybrid", lora("attention"), "lora_leaves_mamba_output"),
    ("llama", {"cp": 2, "mean_document_len": 8}, "cp_without_documents"),
    *((model, {"cp": 2}, "cp_needs_full_attention") for model in ("mistral", "qwen3_next", "deepseek_v32")),
    ("llama", {"cp": 2, "attention": "unfused"}, "cp_needs_sdpa"),
    ("qwen3_next", {"mean_document_len": 8}, "documents_stay_apart"),
    ("gpt2", {"mean_document_len": 8}, "documents_need_flex_attention"),
    ("deepseek_v4", {"compiled": True}, "fused_attention_exists"),
    ("llama", {"optimizer": "muon", "optimizer_state_dtype": "int8"}, "muon_state_exists"),
]
REFUSED = {
    "transformers": [
        ("llama", {"optimizer_state_dtype": "bf16"}, "state_matches_weights"),
        ("llama", {"master_weights": False}, "state_matches_weights"),
        ("llama", {"gradient_dtype": "bf16"}, "gradients_match_weights"),
        ("llama", {"precision": "fp16"} | PURE_BF16, "fp16_needs_master"),
        ("mixtral", {"optimizer": "muon"}, "muon_takes_matrices"),
        ("llama", {"precision": "fp8", "fp8_recipe": "delayed"}, "fp8_recipe_exists"),
        ("llama", {"precision": "fp8"} | lora(), "lora_without_fp8"),
        ("llama", {"offload": {"optimizer": True}}, "offloads_all_or_none"),
        ("llama", {"offload": BOTH, "zero": 0}, "offload_needs_fsdp"),
        ("llama", {"offload": BOTH, "optimizer": "muon"}, "offload_needs_plain_adam"),
        ("mixtral", {"dispatcher": "deepep"}, "no_dispatcher"),
        ("llama", {"cp": 2, "cp_kind": "all_to_all"}, "cp_kind_exists"),
        ("llama", {"tp": 2, "zero": 0}, "tp_and_cp_need_fsdp"),
        ("llama", {"cp": 2, "shard_size": 1}, "cp_within_shards"),
        ("llama", {"cp": 2, "seq_len": 18}, "cp_splits_sequence"),
        ("llama", {"tp": 2} | lora(), "lora_without_tp"),
        ("qwen3_5_text", {"tp": 2}, "tp_plan_knows_family"),
    ],
    "deepspeed": [
        ("llama", {"precision": "fp8"}, "no_fp8"),
        ("llama", {"optimizer_state_dtype": "bf16"}, "bf16_state_without_master"),
        ("llama", {"master_weights": False}, "no_master_needs_bf16"),
        ("llama", {"zero": 0} | PURE_BF16, "no_master_needs_zero"),
        ("llama", {"zero": 0, "gradient_dtype": "fp32"}, "fp32_gradients_need_zero"),
        ("llama", {"precision": "fp16", "gradient_dtype": "bf16"}, "gradients_match_precision"),
        ("llama", {"offload": {"optimizer": 0.5}}, "optimizer_offload_needs_zero"),
        ("llama", {"offload": {"optimizer": True}, "optimizer_state_dtype": "int8"}, "offload_needs_cpu_adam"),
        ("llama", {"offload": {"weights": True}}, "weight_offload_needs_zero_3"),
        ("llama", {"offload": {"weights": 0.5}, "zero": 3}, "offloads_all_weights"),
        ("llama", lora(base_dtype="fp32"), "lora_base_matches_precision"),
        ("llama", {"tp": 2} | lora(), "lora_without_tp_or_ep"),
        ("mixtral", {"ep": 2, "dispatcher": "hybridep"}, "dispatcher_exists"),
        ("mixtral", {"ep": 2, "optimizer_state_dtype": "int8"}, "int8_state_without_ep"),
        ("llama", {"cp": 2, "cp_kind": "ring"}, "cp_kind_exists"),
        ("deepseek_v3", {"cp": 2}, "ulysses_knows_family"),
    ],
}


@pytest.mark.parametrize(
    ("framework", "model", "settings", "rule"),
    [(framework, *case) for framework, own in REFUSED.items() for case in (*REFUSED_BY_BOTH, *own)],
    ids=str,
)
def test_what_the_framework_lacks_is_refused_by_name(tiny_folder, framework, model, settings, rule):
    with pytest.raises(InputError, match=f"would refuse this layout: .*{rule}:"):
        tiny_folder(framework, model, 2, **settings)
