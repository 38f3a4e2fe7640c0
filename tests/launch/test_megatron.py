"""Launch folders against megatron-core 0.21.0: its parser, its validation, its rank groups and its model."""

import json
import os
import random
import subprocess
import sys
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args
from unittest import mock

import numpy as np
import pytest

import meshplan
from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.base.errors import InputError
from meshplan.models.base.values import CpKind, CudaGraphs, Dispatcher
from meshplan.models.catalogue import builtin_models, load_model, numerics_of
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import axes_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.workload import features_of, launch_rules
from meshplan.planner.exports import megatron
from meshplan.planner.search.run import run_search

FRAMEWORKS = Path(sys.prefix) / "frameworks"
SEED = int(os.environ.get("MESHPLAN_TEST_SEED", "0"))
FEWEST_PLANS = 100

SMALL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
SMALL |= {"num_key_value_heads": 4, "vocab_size": 32000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
# Beside the built-in ones: the other families, and what none of those has.
CONFIGS = {
    "mpt": {"model_type": "mpt", "d_model": 1024, "n_layers": 8, "n_heads": 16},
    "olmo2": {"model_type": "olmo2", **SMALL},
    "phi3": {"model_type": "phi3", **SMALL, "partial_rotary_factor": 0.5, "pad_token_id": 0},
    "windows": {"model_type": "mistral", **SMALL, "sliding_window": 512},
    "some windows": {"model_type": "qwen2", **SMALL, "use_sliding_window": True, "max_window_layers": 4},
    "yarn": {"model_type": "qwen3", **SMALL, "rope_scaling": YARN | {"beta_fast": 16}},
    "yarn's factor": {"model_type": "qwen3", **SMALL, "rope_scaling": YARN | {"attention_factor": 1.5}},
    "linear": {"model_type": "llama", **SMALL, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "biases": {"model_type": "llama", **SMALL, "attention_bias": True, "mlp_bias": True, "attention_dropout": 0.2},
}
LATENT = {"num_key_value_heads": 16, "n_routed_experts": 32, "num_nextn_predict_layers": 1}
MAMBA = {"mamba_num_heads": 32, "mamba_head_dim": 64, "n_routed_experts": 16, "moe_intermediate_size": 512}
CONFIGS |= {
    "delta": {"model_type": "qwen3_5_moe", **SMALL, "num_experts": 32, "mtp_num_hidden_layers": 1},
    "mamba": {"model_type": "nemotron_h", **SMALL, **MAMBA, "hybrid_override_pattern": "MEM*M-ME"},
    "latent experts": {"model_type": "nemotron_h", **SMALL, **MAMBA, "hybrid_override_pattern": "MEM*EMEM"}
    | {"moe_latent_size": 256, "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
    "whole mamba layers": {"model_type": "granitemoehybrid", **SMALL, "attention_multiplier": 0.125}
    | {"layer_types": ["mamba", "attention"] * 4, "mamba_n_groups": 4, "position_embedding_type": "nope"},
    "indexed": {"model_type": "deepseek_v32", **SMALL, **LATENT},
    "shared indexers": {"model_type": "glm_moe_dsa", **SMALL, **LATENT, "index_topk_freq": 2},
    "compressed": {"model_type": "deepseek_v4", **SMALL, **LATENT, "num_key_value_heads": 1}
    | {"moe_intermediate_size": SMALL["intermediate_size"]},
    "qwen4_exp": {"model_type": "qwen4_exp", **SMALL, "indexer_n_heads": 4, "indexer_head_dim": 64}
    | {"indexer_kv_heads": 1, "indexer_budget": 512, "indexer_compress_ratio": 4},
}
COVERED = {model.family for model in builtin_models()} | {config["model_type"] for config in CONFIGS.values()}
CONFIGS |= {family: {"model_type": family, **SMALL} for family in FAMILIES if family not in COVERED}
MODELS = {model.name: model.name for model in builtin_models()} | CONFIGS
# Each search draws one value of each. None leaves the key out.
CHOICES = {
    "cluster.gpu": ["h100", "h100", "a100", "b200", "gb200", "l40s"],
    "train.seq_len": [2048, 4096, 8192, 32768],
    "train.precision": ["bf16", "bf16", "fp8", "fp8", "fp16", "fp32"],
    "train.total_tokens": [None, "1T"],
    "software.year": [None, None, None, 2025, 2023],
    "software.attention": ["flash"] * 5 + ["unfused"],
    "software.tp_overlap": [None, False],
    "software.dp_overlap": [None, False],
    "software.ep_overlap": [None, True],
    "software.fused_loss": [None, None, False],
    "software.routing": ["balanced", "capacity", "dropless"],
    "layout.zero": [None, None, 0, 2, 3],
    "layout.recompute": [None, "selective", "full"],
    "layout.tp": [None, 2, 4],
    "layout.cp": [None, 2],
    "layout.pp": [1, 2, 4, [8, 16]],
    "layout.micro_batch_size": [1, 2],
    "layout.sequence_parallel": [None, None, False],
}
FP8, BLACKWELL = {"train.precision": "fp8"}, {"cluster.gpu": "b200"}
# Few combinations of these launch, so each gets a search of its own, and others are combined on pinned layouts.
SETTINGS = {
    "muon": {"train.optimizer": "muon"},
    "bf16 state": {"train.optimizer_state_dtype": "bf16"},
    "8-bit state": {"train.optimizer_state_dtype": "int8"},
    "bf16 gradients": {"train.gradient_dtype": "bf16"},
    "fp32 gradients": {"train.gradient_dtype": "fp32", "train.precision": "fp16"},
    "no master": {"train.master_weights": False, "train.precision": "bf16", "layout.zero": 3},
    "delayed": FP8 | {"software.fp8_recipe": "delayed"},
    "blockwise": FP8 | {"software.fp8_recipe": "blockwise"},
    "mxfp8": FP8 | BLACKWELL | {"software.fp8_recipe": "mxfp8"},
    "fp4": BLACKWELL | {"train.precision": "fp4"},
    "packed": {"train.mean_document_len": 512},
    "optimizer offload": {"layout.offload": {"optimizer": 0.5}},
    "layer offload": {"layout.offload": {"activations": 0.5}, "layout.pp": 1, "layout.recompute": "none"},
    "attention offload": {"layout.offload": {"activations": ["attn_norm", "qkv_linear", "core_attn", "attn_proj"]}},
    "expert offload": {"layout.offload": {"activations": ["mlp_norm", "expert_fc1", "moe_act"]}},
    "fused expert offload": {"layout.offload": {"activations": ["fused_group_mlp"]}},
    "one flush": {"layout.pipeline_micro_batches": 32},
    **{
        f"recompute {modules}": {"layout.recompute": "selective", "layout.recompute_modules": modules.split()}
        for modules in ("core_attn mlp", "moe layernorm", "mla_up_proj moe_act shared_experts gdn_norm_out", "gdn")
    },
    **{kind: {"software.cp_kind": kind, "layout.cp": 2} for kind in get_args(CpKind)},
    **{name: {"software.dispatcher": name} for name in get_args(Dispatcher)},
    **{f"{graphs} graphs": {"software.cuda_graphs": graphs} for graphs in get_args(CudaGraphs)},
}
EXPERT_MODULES = ("expert_fc1", "moe_act", "fused_group_mlp")
COMBINATIONS = 150
COMBINED_MODELS = ["biases", "some windows", "qwen1.5-moe-a2.7b", "qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3"]
COMBINED_MODELS += ["delta", "mamba", "indexed", "compressed"]
LONG = {"train.seq_len": 131072, "layout.recompute": "full"}
OVERLAP = {"software.ep_overlap": True}
SELECTIVE = {"recompute": "selective"}
# Layouts on 32 H100s that a draw would seldom give.
CORNERS = {
    "ep overlap with biases under graphs": ("qwen1.5-moe-a2.7b", {"ep": 4}, OVERLAP),
    "ep overlap with sinks and tp": ("gpt-oss-20b", {"ep": 8, "tp": 2}, OVERLAP),
    "ep overlap in fp32": ("mixtral-8x7b", {"ep": 8}, OVERLAP | {"train.precision": "fp32"}),
    "ep overlap with MTP at pp 1": ("deepseek-v3", {"ep": 32}, OVERLAP),
    "ep overlap with some recompute": (
        "mixtral-8x7b",
        {"ep": 8, "pp": 2, "vpp": 2, "recompute_layers": [4, 4]},
        OVERLAP,
    ),
    "MLA on A100": ("deepseek-v3", {"ep": 8, "pp": 4, "tp": 2, "cp": 2}, {"cluster.gpu": "a100"}),
    "sinks with cp": ("gpt-oss-20b", {"cp": 4, "tp": 2, "ep": 8}, LONG),
    "windows by heads": ("gemma-3-27b", {"cp": 4, "tp": 4}, LONG),
    "windows by keys": ("gemma-3-27b", {"cp": 4, "tp": 8}, LONG),
    "a window in every layer": ("windows", {"cp": 2, "tp": 8}, {}),
    "FSDP with tied embeddings": ("llama-3.2-1b", {"zero": 3, "shard_size": 8}, {}),
    "FSDP with a pipeline": ("llama-3.1-8b", {"zero": 3, "pp": 2, "tp": 2}, {}),
    "split experts": ("mixtral-8x7b", {"tp": 2, "etp": 2, "ep": 4, "shard_size": 8}, {}),
    "Mamba with tp, cp and chunks": ("mamba", {"tp": 2, "cp": 2, "pp": 2, "vpp": 2, "ep": 4}, OVERLAP),
    "Mamba with empty ends": ("latent experts", {"tp": 2, "pp": 4, "stage_layers": [0, 5, 3, 0]}, {}),
    "some Mamba layers recomputed": ("whole mamba layers", {"pp": 2, "recompute_layers": [1, 1]}, {}),
    "delta with tp and cp": ("delta", {"tp": 8, "cp": 2, "ep": 8, "pp": 2, "stage_layers": [8, 0]}, {}),
    "sparse with tp and cp": ("shared indexers", {"tp": 2, "cp": 2, "pp": 2, "stage_layers": [3, 5]}, {}),
    "compressed with stages": ("compressed", {"pp": 2, "ep": 8}, {}),
    "empty ends": ("llama-2-7b", {"pp": 4, "stage_layers": [0, 16, 16, 0]}, {}),
}
# The rule that each breaks, and a word of the refusal by Megatron or Transformer Engine.
UNLAUNCHABLE = {
    "tp_divides_heads": ("qwen2.5-7b", {"tp": 8}, {}, "num_attention_heads"),
    "sequence_splits_for_ring": ("llama-3.2-1b", {"cp": 2}, {"train.seq_len": 4098}, "multiple of 2"),
    "ep_divides_experts": ("qwen1.5-moe-a2.7b", {"ep": 8}, {}, "multiple of expert"),
    "experts_tile_stage": ("mixtral-8x7b", {"ep": 8, "dp": 12}, {"cluster.num_gpus": 12}, "not divisible"),
    "expert_biases_need_etp_1": ("gpt-oss-20b", {"tp": 2, "etp": 2}, {}, "Bias"),
    "cp_needs_fused_attention": ("llama-3.2-1b", {"cp": 2}, {"software.attention": "unfused"}, "no attention backend"),
    "sinks_need_cp_by_heads": ("gpt-oss-20b", {"tp": 8, "cp": 2}, {}, "no attention backend"),
    "kv_heads_share_evenly": ("nemotron-4-340b", {"tp": 6, "dp": 2}, {"cluster.num_gpus": 12}, "num_query_groups"),
    "fp8_recipe_exists": ("llama-3.2-1b", {}, FP8 | {"software.fp8_recipe": "rowwise"}, "rowwise"),
    "muon_dtypes_exist": ("llama-3.2-1b", {}, SETTINGS["muon"] | SETTINGS["bf16 state"], "only supported with adam"),
    "muon_shards_by_matrix": ("llama-3.2-1b", {"zero": 3}, SETTINGS["muon"], "does not support the muon"),
    "optimizer_offload_runs": ("llama-3.2-1b", {"offload": {"optimizer": 1}}, SETTINGS["muon"], "with adam"),
    "recompute_module_exists": ("llama-3.2-1b", SELECTIVE | {"recompute_modules": ["mlp_act"]}, {}, "mlp_act"),
    "delayed_scaling_keeps_outputs": (
        "mixtral-8x7b",
        SELECTIVE | {"recompute_modules": ["moe_act"]},
        SETTINGS["delayed"],
        "Delayed scaling",
    ),
    "layer_offload_runs": ("llama-3.2-1b", {"pp": 2, "offload": {"activations": 0.5}}, {}, "Pipeline parallelism"),
    "attn_proj_offload_needs_core": ("llama-3.2-1b", {"offload": {"activations": ["attn_proj"]}}, {}, "core_attn"),
    "recomputed_experts_stay": (
        "mixtral-8x7b",
        {},
        SETTINGS["expert offload"] | SETTINGS["recompute moe layernorm"],
        "entire MoE",
    ),
    "cp_kind_runs_model": ("windows", {}, SETTINGS["ring"], "no attention backend"),
    "packing_needs_other_cp": ("llama-3.2-1b", {}, SETTINGS["all_gather"] | SETTINGS["packed"], "no attention backend"),
    "cp_splits_heads": ("llama-3.2-1b", {"tp": 8}, SETTINGS["all_to_all"], "no attention backend"),
    "graphed_layers_stay_whole": ("llama-3.2-1b", {"recompute": "full"}, SETTINGS["partial graphs"], "full iteration"),
    "graphs_replay_no_dropout": ("biases", SELECTIVE, SETTINGS["full graphs"], "dropout"),
    "full_graph_needs_fixed_experts": (
        "mixtral-8x7b",
        {"ep": 8},
        SETTINGS["full graphs"] | SETTINGS["deepep"],
        "hybridep",
    ),
    "ep_overlap_combines": ("mixtral-8x7b", {"ep": 8}, OVERLAP | SETTINGS["allgather"], "alltoall/flex"),
    "recomputed_modules_are_apart": ("delta", SELECTIVE | {"recompute_modules": ["gdn", "gdn_norm_out"]}, {}, "gdn"),
    "sparse_cp_gathers": ("indexed", {}, SETTINGS["ring"], "allgather only"),
    "chunks_start_with_an_indexer": ("shared indexers", {"pp": 2, "stage_layers": [2, 6]}, {}, "index-share"),
    "compressed_attention_is_whole": ("compressed", {"tp": 2}, {}, "TP size 1"),
    "compressed_core_is_kept": ("compressed", SELECTIVE | {"recompute_modules": ["core_attn"]}, {}, "core attention"),
    "compressed_kernels_need_hopper": ("compressed", {}, {"cluster.gpu": "a100"}, "SM90"),
    "hash_layers_see_tokens": ("compressed", {"pp": 2, "stage_layers": [2, 6]}, {}, "hash MoE"),
    "graphed_streams_stay": ("compressed", {}, SETTINGS["partial graphs"] | SETTINGS["expert offload"], "offload"),
}
# Stands in for torchrun alone, and reports what its ranks would be given.
TORCHRUN = """#!/usr/bin/env bash
printf '%s\\0' "$@" >"$0.words"
env -0 >"$0.environment"
"""


class Case(NamedTuple):
    name: str
    job: dict
    workload: object
    estimate: meshplan.Estimate
    buildable: bool
    launched: dict  # the probe's input
    found: dict | None = None


def job_of(model, keys):
    keys = {"cluster.gpu": "h100", "cluster.num_gpus": 32, "train.seq_len": 4096, "train.global_batch_size": 192} | keys
    job = {"model": MODELS[model], "layout": {}}
    for path, value in keys.items():
        section, key = path.split(".")
        if value is not None:
            job.setdefault(section, {})[key] = value
    return job


def pinned(model, layout, keys):
    return job_of(model, keys | {f"layout.{axis}": value for axis, value in layout.items()})


def drawn_keys(draw, name):
    model = load_model(MODELS[name])
    num_gpus = max(16, 2 ** (parameter_counts(model).total // 10**9).bit_length())
    keys = {path: draw.choice(values) for path, values in CHOICES.items()}
    keys["train.seq_len"] = min(keys["train.seq_len"], model.learned_positions or keys["train.seq_len"])
    return keys | {"cluster.num_gpus": min(num_gpus, 256), "train.global_batch_size": 512}


def searched(seed, names, setting):
    """The names and jobs of two plans from the first search that finds any."""
    draw, jobs = random.Random(f"{SEED} {seed}"), []
    for _ in range(60):
        name = draw.choice(names)
        job = job_of(name, drawn_keys(draw, name) | setting | {"search.top": 8, "search.refine": False})
        try:
            plans = run_search(meshplan.load_job(job)).plans
        except InputError:  # such as fp8 on an A100
            continue
        jobs = [(name, job | {"layout": plan.layout.model_dump()}) for plan in [*plans[:1], *plans[1:][-1:]]]
        if jobs:
            break
    return jobs


def combined():
    """Names and jobs with several settings at once, on layouts that no launch rule refuses."""
    draw = random.Random(f"{SEED} combined")
    while True:
        name = draw.choice(COMBINED_MODELS)
        keys = drawn_keys(draw, name) | {"layout.pp": draw.choice([1, 1, 2]), "layout.ep": draw.choice([1, 4, 8])}
        for setting in draw.sample(list(SETTINGS.values()), 4):
            keys |= setting
        try:
            job = meshplan.load_job(job_of(name, keys))
            workload = workload_of(job)
            layout = layout_of_job(workload, job)
        except InputError:
            continue
        if all(
            rule.holds for rule in launch_rules(SCALARS, workload, workload.setup.pipeline_of(layout), axes_of(layout))
        ):
            yield name, job_of(name, keys)


@pytest.fixture(scope="module")
def results(needs, exported_folder, tmp_path_factory):
    needs((FRAMEWORKS / "megatron").exists(), "megatron-core 0.21.0")
    tools = tmp_path_factory.mktemp("tools")
    torchrun = tools / "torchrun"
    torchrun.write_text(TORCHRUN)
    torchrun.chmod(0o755)

    def case(name, job, stored=False, built=True):
        try:
            folder, buildable = exported_folder(job, stored), True
        except InputError as error:
            assert "cannot build" in str(error)
            # Its layout must still be one that Megatron takes, for those who bring a layer spec of their own.
            with mock.patch.object(megatron, "refuse_unbuildable"):
                folder, buildable = exported_folder(job, stored), False
        host = {"PATH": f"{tools}:{os.environ['PATH']}", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
        subprocess.run([folder.path / "launch.sh"], env=host, check=True)
        words, variables = (
            Path(f"{torchrun}.{kind}").read_text().split("\0")[:-1] for kind in ("words", "environment")
        )
        script = next(at for at, word in enumerate(words) if "/pretrain_" in word)
        options, pp = dict(zip(words[:script:2], words[1:script:2], strict=True)), folder.estimate.layout.pp
        launched = {
            "script": Path(words[script]).name,
            "flags": words[script + 1 :],
            "environment": dict(variable.split("=", 1) for variable in variables),
            "world": int(options["--nnodes"]) * int(options["--nproc-per-node"]),
            "generation": folder.workload.gpu.generation,
            "stages": sorted({0, pp // 2, pp - 1}) if buildable and built else [],
        }
        return Case(name, job, folder.workload, folder.estimate, buildable, launched)

    groups = {
        "searched": [case(*found) for name in MODELS for found in searched(name, [name], {})],
        "settings": [
            case(label, job, built=False)
            for label, setting in SETTINGS.items()
            for _, job in searched(label, COMBINED_MODELS, setting)
        ],
        "combined": [case(*found, built=False) for found in islice(combined(), COMBINATIONS)],
        "corners": [case(name, pinned(*row)) for name, row in CORNERS.items()],
        "unlaunchable": [case(rule, pinned(*row[:3]), stored=True) for rule, row in UNLAUNCHABLE.items()],
        "te": [case("te", pinned("llama-3.2-1b", {}, {"software.loss_kernel": "te"}))],
    }
    (tools / "cases.json").write_text(json.dumps([case.launched for group in groups.values() for case in group]))
    probe = [sys.executable, Path(__file__).parent / "megatron_cpu" / "probe.py", FRAMEWORKS]
    done = subprocess.run([*probe, tools / "cases.json", tools / "found.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = iter(json.loads((tools / "found.json").read_text()))
    return {name: [case._replace(found=next(found)) for case in group] for name, group in groups.items()}


@pytest.fixture(scope="module")
def offered(results):
    return [case for group in ("searched", "settings", "combined", "corners") for case in results[group]]


@pytest.fixture(scope="module")
def accepted(offered):
    return [case for case in offered if "refusal" not in case.found]


def test_the_plans_cover_every_family_and_setting(results):
    cases = results["searched"]
    assert len(cases) >= FEWEST_PLANS
    assert {case.name for case in cases} == set(MODELS)
    assert {case.workload.model.family for case in cases} == set(FAMILIES)
    for path, values in CHOICES.items():
        section, key = path.split(".")
        if section != "layout":
            assert {case.job[section].get(key) for case in cases} >= set(values), path
    assert {case.name for case in results["settings"]} == set(SETTINGS)
    layouts = [case.estimate.layout for case in cases]
    assert {layout.zero for layout in layouts} == {0, 1, 2, 3}
    assert {layout.recompute for layout in layouts} == {"none", "selective", "full"}
    assert all(any(getattr(layout, axis) > 1 for layout in layouts) for axis in ("tp", "pp", "cp", "ep", "vpp"))


def test_megatron_accepts_every_plan(offered):
    refused = [f"{case.job}\n{case.found['where']}" for case in offered if "refusal" in case.found]
    assert not refused, "\n".join([f"{len(refused)} of {len(offered)}", *refused[:8]])


def test_it_refuses_what_we_call_unlaunchable(results):
    for case in results["unlaunchable"]:
        assert any(warning.startswith(f"{case.name}:") for warning in case.estimate.warnings), case.name
        assert UNLAUNCHABLE[case.name][3] in case.found.get("refusal", ""), (case.name, case.found.get("where"))


def test_it_refuses_transformer_engines_loss_as_the_export_says(results):
    assert "cross entropy loss fusion is disabled" in results["te"][0].found["refusal"]


def test_it_lays_the_model_out_as_planned(accepted):
    for case in accepted:
        layout, settings = case.estimate.layout, case.found["settings"]
        axes = ("data", "tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
        degrees = [settings[f"{axis}_parallel_size"] for axis in axes]
        assert degrees == [layout.dp, layout.tp, layout.pp, layout.cp, layout.ep, layout.etp], case.job
        halves = settings["num_layers"] // case.workload.model.num_layers  # HybridModel counts mixers and feed-forwards
        assert case.found["stage_layers"] == [halves * layers for layers in layout.stage_layers], case.job
        assert settings["log_interval"] == settings["log_memory_interval"] == 1


def test_each_stage_has_the_parameters_that_the_plan_says(accepted):
    for case in accepted:
        stages = [case.estimate.stages[stage] for stage in case.launched["stages"]]
        for stage, found in zip(stages, case.found["parameters"], strict=True):
            # Under multi-token prediction Megatron keeps the model's last norm with its last layer, which may be a
            # stage before the head.
            model = case.workload.model
            norms = (-1, 0, 1) if model.mtp_layers else (0,)
            assert (stage.dense_params - found["dense"]) / model.hidden_size in norms, case.job
            assert stage.expert_params == found["expert"], case.job


def test_it_turns_on_what_was_priced(accepted):
    for case in accepted:
        workload, layout, settings = case.workload, case.estimate.layout, case.found["settings"]
        features, style = features_of(workload, layout), workload.stack.style
        flex = settings["moe_token_dispatcher_type"] == "flex"
        assert (features.tp_overlap, features.ep_overlap, features.dispatcher, features.cuda_graphs) == (
            settings["tp_comm_overlap"],
            settings["overlap_moe_expert_parallel_comm"],
            settings["moe_flex_dispatcher_backend"]
            if flex
            else settings["moe_token_dispatcher_type"]
            if workload.model.experts
            else "alltoall",
            {"transformer_engine": "partial", "full_iteration": "full", "none": "none"}[settings["cuda_graph_impl"]],
        ), case.job
        assert settings["moe_router_fusion"] == bool(workload.model.experts)
        if case.found["backends"]:
            assert (case.found["backends"] != ["unfused"]) == style.fused_attention, case.job
        else:
            assert (settings["dsa_kernel_backend"] != "none") == style.fused_sparse, case.job
        assert not (features.ep_overlap and case.launched["environment"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1")
        assert settings["init_model_with_meta_device"] == (layout.zero == 3)
        if layout.zero >= 2:
            gradients = settings["megatron_fsdp_main_grads_dtype"] or settings["params_dtype"]
            assert (gradients == "torch.float32") == (workload.setup.state(layout.zero, False).reduce_bytes == 4), (
                case.job
            )


def test_it_has_each_setting_that_the_job_states(accepted):
    for case in accepted:
        train, layout, settings = case.workload.train, case.estimate.layout, case.found["settings"]
        software, offload, model = case.job.get("software", {}), case.workload.stack.offload, case.workload.model
        dtypes = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "int8": "torch.uint8"}
        assert settings["optimizer"] == train.optimizer
        assert {settings["exp_avg_dtype"], settings["exp_avg_sq_dtype"]} == {dtypes[train.optimizer_state_dtype]}
        if train.precision != "fp32":
            assert (settings["megatron_fsdp_main_params_dtype"] == dtypes["fp32"]) == train.master_weights
            wide = train.gradient_dtype == "fp32" if train.gradient_dtype else train.precision != "fp16"
            assert settings["grad_reduce_in_fp32"] == wide, case.job
        assert (bool(settings["fp8"]), bool(settings["fp4"])) == (train.precision == "fp8", train.precision == "fp4")
        assert not settings["fp8"] or settings["fp8_recipe"] == software.get("fp8_recipe", "tensorwise")
        assert settings["dataloader_inter_document_masking"] == bool(train.mean_document_len)
        assert settings["optimizer_cpu_offload"] * settings["optimizer_offload_fraction"] == offload.optimizer
        if isinstance(offload.activations, tuple):
            present = {name for name in offload.activations if model.experts or name not in EXPERT_MODULES}
            assert set(settings["offload_modules"] or ()) == present, case.job
        else:
            assert abs(settings["cpu_offloading_num_layers"] - offload.activations * model.num_layers) <= 0.5
        if layout.recompute == "selective" and "core_attn" in layout.recompute_modules:
            named = {*layout.recompute_modules}  # a model may have experts in place of every MLP
            assert named - ({"mlp"} if model.experts else set()) <= {*settings["recompute_modules"]} <= named
        if layout.cp > 1 and (kind := software.get("cp_kind")):
            assert settings["cp_comm_type"] == {"ring": "p2p", "all_to_all": "a2a"}.get(kind, kind), case.job
        if model.experts and layout.ep > 1 and "dispatcher" in software:
            assert features_of(case.workload, layout).dispatcher == software["dispatcher"]
        if "cuda_graphs" in software:
            assert features_of(case.workload, layout).cuda_graphs == software["cuda_graphs"]


def test_its_config_has_the_models_constants(accepted):
    for case in (case for case in accepted if case.buildable):
        model, numerics = case.workload.model, numerics_of(case.workload.model)
        expected = {
            "layernorm_epsilon": numerics.norm_epsilon,
            "layernorm_zero_centered_gamma": numerics.zero_centered_norm,
            "init_method_std": numerics.init_std,
            "attention_dropout": numerics.attention_dropout,
            "hidden_dropout": numerics.residual_dropout,
            "activation_func_clamp_value": numerics.swiglu_limit,
        }
        if router := numerics.router:
            expected["moe_router_enable_expert_bias"] = router.balancing_bias
            expected["moe_aux_loss_coeff"] = router.aux_loss_coefficient
        assert {key: case.found["settings"][key] for key in expected} == expected, case.name
        if model.attention.compressed:
            assert {case.found["settings"]["csa_window_size"]} == {layer.window for layer in model.layers}
        elif case.launched["script"] == "pretrain_gpt.py":
            assert case.found["windows"] == [layer.window for layer in model.layers], case.name


@pytest.fixture(scope="module")
def in_transformers(accepted):
    """One case of each model, with the last attention layer and the rotary embedding that transformers builds."""
    import torch
    import transformers

    from meshplan.models.catalogue.huggingface.writer import transformers_config

    built = []
    for case in {
        str(case.job["model"]): case for case in accepted if case.buildable and case.found["rotation"]
    }.values():
        config = transformers.AutoConfig.for_model(**transformers_config(case.workload.model))
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
        layer = next(layer for layer in reversed(model.layers) if hasattr(layer, "self_attn"))
        built.append((case, layer, type(model.rotary_emb)(config)))
    assert len(built) > 20
    return built


def test_it_rotates_and_scales_as_transformers_does(in_transformers):
    for case, layer, rotary in in_transformers:
        found, kind = case.found["rotation"], case.found["rotation"]["kind"]
        np.testing.assert_allclose(found["angles"], getattr(rotary, f"{kind}inv_freq"), rtol=1e-4, err_msg=case.name)
        assert found["factor"] == pytest.approx(getattr(rotary, f"{kind}attention_scaling")), case.name
        assert found["scale"] == pytest.approx(layer.self_attn.scaling), case.name


def test_it_routes_as_transformers_does(in_transformers):
    import torch

    for case, layer, _ in in_transformers:
        if routing := case.found["routing"]:
            router = (layer.mlp.router if hasattr(layer.mlp, "router") else layer.mlp.gate).to_empty(device="cpu")
            logits = torch.tensor(routing["logits"])
            with torch.no_grad():  # an identity, so that the inputs are the logits
                for tensor in router.state_dict().values():
                    tensor.copy_(torch.eye(*tensor.shape) if tensor.ndim == 2 else 0)
                inputs = torch.nn.functional.pad(logits, (0, router.weight.shape[1] - logits.shape[1]))
                takes_bias = "e_score_correction_bias" in signature(router.forward).parameters
                _, weights, chosen = router(inputs, *[torch.zeros(logits.shape[1])] * takes_bias)
            expected = torch.zeros_like(logits).scatter(1, chosen, weights.float())
            np.testing.assert_allclose(routing["weights"], expected, atol=1e-5, err_msg=case.name)
