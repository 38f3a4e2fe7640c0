import json
import os
import re
import shlex
import subprocess

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models
from meshplan.models.layout.layout import Layout
from meshplan.planner.exports.folder import save_folder
from meshplan.planner.exports.run import launch_folder

SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 4}
UNBUILDABLE = {
    "deepseek-v2-lite": "query norm",
    "gemma-2-2b": "soft-capped",
    "gemma-3-27b": "second RoPE",
    "gemma-4-26b-a4b": "keys that are also the values",
    "gpt2": "1024 learned positions",  # at these tests' 4,096 tokens
    "granite-4.0-h-tiny": "scaled logits",
    "kimi-linear-48b-a3b": "Kimi delta attention",
    "llama-4-scout": "chunked attention",
    "minimax-m2.5": "across all heads",
    "olmo-3-7b": "norms after attention",
    "olmoe-1b-7b": "across all heads",
    "pythia-6.9b": "in parallel",
}
CASES = {
    "plain": ("llama-3.1-8b", 8, {"zero": 0}, {"dp_overlap": False, "fused_loss": False}),
    "3d": ("llama-3.1-70b", 64, {"tp": 4, "pp": 4, "vpp": 5, "cp": 2, "recompute": "selective"}, {}),
    "uneven": ("llama-2-7b", 16, {"pp": 4, "stage_layers": [6, 8, 8, 10], "micro_batch_size": 2}, {}),
    "empty ends": ("llama-3.1-405b", 1024, {"tp": 8, "pp": 16, "vpp": 8, "recompute": "full"}, {}),
    "some layers": ("llama-2-7b", 8, {"pp": 2, "vpp": 2, "recompute_layers": [6, 6]}, {}),
    "hybrid shards": ("llama-3.1-8b", 64, {"tp": 2, "shard_size": 8, "sequence_parallel": False}, {}),
    "fsdp": ("llama-3.1-8b", 16, {"zero": 3}, {"train": {"precision": "fp16"}}),
    "moe": ("qwen3-30b-a3b", 32, {"tp": 2, "ep": 8, "recompute": "selective"}, {"train": {"precision": "fp8"}}),
    "split experts": ("mixtral-8x7b", 32, {"tp": 2, "etp": 2, "ep": 4}, {"routing": "capacity"}),
    "mla": ("deepseek-v3", 256, {"pp": 8, "vpp": 4, "ep": 32, "recompute": "selective"}, {"ep_overlap": True}),
    "graphs ruled out": ("mixtral-8x7b", 32, {"ep": 8, "recompute": "full"}, {}),
    "overlap ruled out": ("deepseek-v3", 16, {"pp": 2, "ep": 8}, {"ep_overlap": True}),
    **{model.name: (model.name, 8, {}, {}) for model in builtin_models() if model.name not in UNBUILDABLE},
}


def parse(text):
    """Each flag's value, or its list of values. tests/launch puts the flags through Megatron's own parser."""
    flags = {}
    for word in shlex.split(text):
        if word.startswith("--"):
            name = word[2:].replace("-", "_")
            assert name not in flags
            values = flags[name] = []
        else:
            values.append(json.loads(word) if re.fullmatch(r"\d[\d.e-]*|\[[\d,]+\]", word) else word)
    return {name: values[0] if len(values) == 1 else values for name, values in flags.items()}


def layout_of(flags, world):
    """With Megatron's defaults for whatever is absent."""
    tp, pp, cp = (flags.get(f"{axis}_parallel_size", 1) for axis in ("tensor_model", "pipeline_model", "context"))
    dp = world // (tp * pp * cp)
    chunks = pp * flags.get("num_virtual_stages_per_pipeline_rank", 1)
    layers = [flags["num_layers"] // chunks] * chunks
    if written := flags.get("pipeline_model_parallel_layout"):
        layers = [sum(map(int, re.findall(r"t\*(\d+)", chunk))) for chunk in written.split("|")]
    if pattern := flags.get("hybrid_layer_pattern"):  # a layer with both a mixer and experts is two symbols
        layers = [len(re.findall(r"[WCH]E|.", chunk)) for chunk in pattern.split("/")[0].split("|")]
    block = flags["recompute_num_layers"] if flags.get("recompute_method") == "block" else 0
    zero = int("use_distributed_optimizer" in flags)
    if "use_megatron_fsdp" in flags:
        zero = ["optim", "optim_grads", "optim_grads_params"].index(flags["data_parallel_sharding_strategy"]) + 1
    return Layout(
        dp=dp,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=flags.get("expert_model_parallel_size", 1),
        etp=flags.get("expert_tensor_parallel_size", tp),
        vpp=len(layers) // pp,
        zero=zero,
        shard_size=dp * cp // flags.get("num_distributed_optimizer_instances", 1),
        micro_batch_size=flags["micro_batch_size"],
        recompute="none" if block else flags.get("recompute_granularity", "none"),
        recompute_layers=[sum(min(block, count) for count in layers[stage::pp]) for stage in range(pp)],
        sequence_parallel="sequence_parallel" in flags,
        schedule="interleaved" if len(layers) > pp else "1f1b",
        stage_layers=layers,
    )


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("megatron", *job, **more) for name, (*job, more) in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_flags_read_back_as_the_plan(cases, name):
    workload, layout, export = cases[name]
    flags = parse(export.text)
    assert layout_of(flags, layout.num_gpus) == layout
    assert (flags["seq_length"], flags["global_batch_size"]) == (4096, 256)
    assert ("untie_embeddings_and_output_weights" not in flags) == workload.model.tied_embeddings


def test_deepseek_v3_has_its_published_shape(cases):
    expected = {
        "num_layers": 61,
        "hidden_size": 7168,
        "ffn_hidden_size": 18432,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_head_dim": 128,
        "qk_pos_emb_head_dim": 64,
        "v_head_dim": 128,
        "num_experts": 256,
        "moe_router_topk": 8,
        "moe_ffn_hidden_size": 2048,
        "moe_shared_expert_intermediate_size": 2048,
        "moe_layer_freq": [0] * 3 + [1] * 58,
        "mtp_num_layers": 1,
        "vocab_size": 129280,
        "norm_epsilon": 1e-6,
        "rotary_base": 10000,
        "rotary_scaling_factor": 40,
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": 2.5,
    }
    assert parse(cases["mla"].export.text).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("3d", "tp_comm_overlap overlap_grad_reduce overlap_param_gather cross_entropy_loss_fusion bf16", "fp16"),
        ("plain", "swiglu disable_bias_linear", "overlap_grad_reduce overlap_param_gather cross_entropy_loss_fusion"),
        ("hybrid shards", "overlap_grad_reduce", "tp_comm_overlap"),
        ("fsdp", "fp16 init_model_with_meta_device", "bf16"),
        (
            "moe",
            "bf16 fp8_param_gather cuda_graph_impl qk_layernorm moe_grouped_gemm moe_router_fusion",
            "moe_router_force_load_balancing",
        ),
        ("split experts", "moe_expert_capacity_factor", "overlap_moe_expert_parallel_comm"),
        ("mla", "overlap_moe_expert_parallel_comm", "group_query_attention"),
        ("overlap ruled out", "multi_latent_attention", "overlap_moe_expert_parallel_comm"),
        ("graphs ruled out", "recompute_method", "cuda_graph_impl"),
        ("qwen2.5-7b", "add_qkv_bias disable_bias_linear", "qk_layernorm"),
    ],
)
def test_assumptions_become_flags(cases, name, present, absent):
    flags = parse(cases[name].export.text).keys()
    assert flags >= set(present.split())
    assert flags.isdisjoint(absent.split())


@pytest.mark.parametrize("command", ["printf '%s\\n' {}", "xargs -a flags printf '%s\\n'"])
def test_a_shell_passes_every_word_unchanged(cases, command, tmp_path):
    text = cases["mla"].export.text
    (tmp_path / "flags").write_text(text)
    assert all(special in text for special in "*|[")
    shell = ["bash", "-O", "failglob", "-c", command.format(text)]
    assert subprocess.check_output(shell, cwd=tmp_path, text=True).splitlines() == shlex.split(text)


def test_the_vocabulary_is_padded_as_the_plan_assumes(cases):
    assert parse(cases["3d"].export.text)["padded_vocab_size"] == 251 * 128 * 4  # 128,256 tokens at tp 4


def test_a_window_leaves_the_ring_and_other_layers_keep_it(exported):
    model = {"model_type": "qwen2", **SMALL, "use_sliding_window": True, "max_window_layers": 2}
    kinds = {
        tp: parse(exported("megatron", model, 8, {"tp": tp, "cp": 2}).export.text)["cp_comm_type"] for tp in (2, 4)
    }
    assert kinds == {2: ["p2p", "p2p", "a2a", "a2a"], 4: ["p2p", "p2p", "all_gather", "all_gather"]}


@pytest.mark.parametrize(
    ("layout", "more", "connections"),
    [
        ({"ep": 8}, {}, None),
        ({"ep": 8, "tp": 2}, {}, "1"),
        ({"ep": 8, "tp": 2}, {"gpu": "b200"}, None),
        ({"ep": 8, "tp": 2}, {"ep_overlap": True}, "32"),
        ({"ep": 8, "tp": 2, "zero": 3}, {}, "32"),
    ],
)
def test_one_hardware_queue_only_where_nothing_needs_more(exported, layout, more, connections):
    environment = exported("megatron", "mixtral-8x7b", 16, layout, **more).export.environment
    assert environment.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def test_transformer_engines_loss_comes_with_a_warning(exported, cases):
    export = exported("megatron", "llama-3.2-1b", 8, {}, loss_kernel="te").export
    assert parse(export.text)["cross_entropy_fusion_impl"] == "te"
    assert any("Megatron-Bridge" in note for note in export.notes)
    assert parse(cases["3d"].export.text)["cross_entropy_fusion_impl"] == "native"


@pytest.mark.parametrize(
    ("model", "feature"),
    [
        *UNBUILDABLE.items(),
        ({"model_type": "mpt"}, "ALiBi"),
        ({"model_type": "llama", **SMALL, "attention_bias": True}, "biases in only some"),
        ({"model_type": "llama", **SMALL, "hidden_act": "gelu"}, "gated gelu"),
        ({"model_type": "llama", **SMALL, "rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic RoPE"),
        ({"model_type": "mixtral", **SMALL, "num_experts_per_tok": 1}, "one chosen score"),
        ({"model_type": "deepseek_v3", "norm_topk_prob": False}, "not normalised"),
    ],
)
def test_what_megatron_cannot_build_is_refused_by_name(exported, model, feature):
    with pytest.raises(InputError, match=f"cannot build .*{feature}"):
        exported("megatron", model, 8, {})


def test_the_users_settings_reach_the_command_as_words(cases, tmp_path):
    workload, layout, _ = cases["plain"]
    save_folder(launch_folder(workload, layout, None).files, tmp_path)
    (tmp_path / "torchrun").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    (tmp_path / "torchrun").chmod(0o755)
    settings = {"MEGATRON_DIR": "/my code", "DATA_PATH": "0.3 a* 0.7 b", "TOKENIZER": "$(id) x", "TRAIN_STEPS": "7"}
    environment = settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.check_output([tmp_path / "launch.sh", "--seed", "1"], env=environment, text=True).splitlines()
    flags = parse(shlex.join(words[words.index("/my code/pretrain_gpt.py") + 1 :]))
    expected = {"data_path": [0.3, "a*", 0.7, "b"], "tokenizer_model": "$(id) x", "train_iters": 7, "seed": 1}
    assert flags.items() >= expected.items()
    assert "mock_data" not in flags


def test_a_lora_folder_stops_instead_of_training_every_weight(exported, tmp_path):
    workload, layout, export = exported("megatron", "llama-3.1-8b", 8, {}, train={"lora": {"rank": 16}})
    assert "Megatron-Bridge" in export.notes[0] and "rank 16" in export.notes[0]
    save_folder(launch_folder(workload, layout, None).files, tmp_path)
    done = subprocess.run([tmp_path / "launch.sh"], capture_output=True, text=True)
    assert done.returncode == 2 and export.notes[0] in done.stderr


@pytest.mark.parametrize("model", builtin_models(), ids=lambda model: model.name)
def test_a_plan_from_before_numerics_is_still_written(exported, model):
    workload, _, export = exported("megatron", model.model_copy(update={"numerics": None}), 8, {})
    assert workload.model.numerics is None
    assert f"--hidden-size {model.hidden_size} " in export.text
