import argparse
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from meshplan.models.catalogue import builtin_models
from meshplan.models.layout import Layout

FLAGS = json.loads((Path(__file__).parent / "megatron_flags.json").read_text())["flags"]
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
    "overlap ruled out": ("deepseek-v2-lite", 16, {"pp": 2, "ep": 8}, {"ep_overlap": True}),
    **{model.name: (model.name, 8, {}, {}) for model in builtin_models()},
}


def parse(text):
    """As Megatron's parser would: an unknown flag, a wrong count of values or a bad choice is an error."""
    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag, rule in FLAGS.items():
        if rule["values"] == 0:
            parser.add_argument(flag, action="store_true")
        else:
            nargs = None if rule["values"] == 1 else rule["values"]
            parser.add_argument(flag, nargs=nargs, type=value_of, choices=rule.get("choices"))
    return vars(parser.parse_args(shlex.split(text)))


def value_of(word):
    if re.fullmatch(r"\d+,\d+", word):
        return json.loads(f"[{word}]")
    return json.loads(word) if re.fullmatch(r"[\d.]+|\[[\d,]+\]", word) else word


def layout_of(flags, world):
    """With Megatron's defaults for whatever is absent."""
    tp, pp, cp = (flags.get(f"{axis}_parallel_size", 1) for axis in ("tensor_model", "pipeline_model", "context"))
    dp = world // (tp * pp * cp)
    chunks = pp * flags.get("num_virtual_stages_per_pipeline_rank", 1)
    layers = [flags["num_layers"] // chunks] * chunks
    if written := flags.get("pipeline_model_parallel_layout"):
        layers = [sum(map(int, re.findall(r"t\*(\d+)", chunk))) for chunk in written.split("|")]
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


def test_megatron_core_builds_the_same_stages(cases, probe):
    inputs = {name: {"flags": parse(case.export.text), "world": case.layout.num_gpus} for name, case in cases.items()}
    for name, found in probe("megatron", inputs).items():
        model, layout = cases[name].workload.model, cases[name].layout
        assert found["degrees"] == layout.model_dump(include=set(found["degrees"])), name
        assert tuple(found["stage_layers"]) == layout.stage_layers, name
        assert found["windows"] == [layer.window for layer in model.layers], name
        assert bool(found["dropout"]) == (model.residual_dropout or model.attention.dropout), name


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
    }
    assert parse(cases["mla"].export.text).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("3d", "tp_comm_overlap overlap_grad_reduce overlap_param_gather cross_entropy_loss_fusion bf16", "fp16"),
        ("plain", "swiglu disable_bias_linear", "overlap_grad_reduce overlap_param_gather cross_entropy_loss_fusion"),
        ("hybrid shards", "overlap_grad_reduce", "tp_comm_overlap"),
        ("fsdp", "fp16", "bf16"),
        (
            "moe",
            "bf16 fp8_param_gather cuda_graph_impl qk_layernorm moe_grouped_gemm",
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


def test_what_megatron_cannot_build_is_said(cases):
    assert "in parallel" in cases["pythia-6.9b"].export.notes[-1]
    assert not any("cannot build" in note for note in cases["llama-3.1-8b"].export.notes)
