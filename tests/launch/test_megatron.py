"""Launch folders against megatron-core 0.21.0: its parser, its validation, its rank groups and its model."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import meshplan
from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models, load_model, numerics_of
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.workload.workload import features_of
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
LONG = {"train.seq_len": 131072, "layout.recompute": "full"}
OVERLAP = {"software.ep_overlap": True}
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


def searched(name):
    """The jobs of two plans from each of two searches that find any."""
    draw, model, jobs = random.Random(f"{SEED} {name}"), load_model(MODELS[name]), []
    num_gpus = max(16, 2 ** (parameter_counts(model).total // 10**9).bit_length())
    for _ in range(40):
        keys = {path: draw.choice(values) for path, values in CHOICES.items()}
        keys |= {"cluster.num_gpus": min(num_gpus, 256), "train.global_batch_size": 512, "search.top": 8}
        keys["train.seq_len"] = min(keys["train.seq_len"], model.learned_positions or keys["train.seq_len"])
        job = job_of(name, keys)
        try:
            plans = run_search(meshplan.load_job(job)).plans
        except InputError:  # such as fp8 on an A100
            continue
        jobs += [job | {"layout": plan.layout.model_dump()} for plan in [*plans[:1], *plans[1:][-1:]]]
        if len(jobs) >= 3:
            break
    return jobs


@pytest.fixture(scope="module")
def results(needs, exported_folder, tmp_path_factory):
    needs((FRAMEWORKS / "megatron").exists(), "megatron-core 0.21.0")
    tools = tmp_path_factory.mktemp("tools")
    torchrun = tools / "torchrun"
    torchrun.write_text(TORCHRUN)
    torchrun.chmod(0o755)

    def case(name, job, stored=False):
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
        script = next(at for at, word in enumerate(words) if word.endswith("/pretrain_gpt.py"))
        options, pp = dict(zip(words[:script:2], words[1:script:2], strict=True)), folder.estimate.layout.pp
        launched = {
            "flags": words[script + 1 :],
            "environment": dict(variable.split("=", 1) for variable in variables),
            "world": int(options["--nnodes"]) * int(options["--nproc-per-node"]),
            "generation": folder.workload.gpu.generation,
            "stages": sorted({0, pp // 2, pp - 1}) if buildable else [],
        }
        return Case(name, job, folder.workload, folder.estimate, buildable, launched)

    groups = {
        "searched": [case(name, job) for name in MODELS for job in searched(name)],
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
def accepted(results):
    return [case for case in results["searched"] + results["corners"] if "refusal" not in case.found]


def test_the_plans_cover_every_family_and_setting(results):
    cases = results["searched"]
    assert sum(case.buildable for case in cases) >= FEWEST_PLANS
    assert {case.name for case in cases} == set(MODELS)
    assert {case.workload.model.family for case in cases} == set(FAMILIES)
    for path, values in CHOICES.items():
        section, key = path.split(".")
        if section != "layout":
            assert {case.job[section].get(key) for case in cases} >= set(values), path
    layouts = [case.estimate.layout for case in cases]
    assert {layout.zero for layout in layouts} == {0, 1, 2, 3}
    assert {layout.recompute for layout in layouts} == {"none", "selective", "full"}
    assert all(any(getattr(layout, axis) > 1 for layout in layouts) for axis in ("tp", "pp", "cp", "ep", "vpp"))


def test_megatron_accepts_every_plan(results):
    cases = results["searched"] + results["corners"]
    refused = [f"{case.job}\n{case.found['where']}" for case in cases if "refusal" in case.found]
    assert not refused, "\n".join([f"{len(refused)} of {len(cases)}", *refused[:8]])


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
        assert tuple(case.found["stage_layers"]) == layout.stage_layers, case.job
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
        assert (features.tp_overlap, features.ep_overlap, features.dispatcher, features.cuda_graphs != "none") == (
            settings["tp_comm_overlap"],
            settings["overlap_moe_expert_parallel_comm"],
            settings["moe_flex_dispatcher_backend"] if flex else "alltoall",
            settings["cuda_graph_impl"] != "none",
        ), case.job
        assert settings["moe_router_fusion"] == bool(workload.model.experts)
        assert (case.found["backends"] != ["unfused"]) == style.fused_attention, case.job
        assert not (features.ep_overlap and case.launched["environment"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1")
        assert settings["init_model_with_meta_device"] == (layout.zero == 3)
        if layout.zero >= 2:
            gradients = settings["megatron_fsdp_main_grads_dtype"] or settings["params_dtype"]
            assert (gradients == "torch.float32") == (workload.setup.state(layout.zero, False).reduce_bytes == 4), (
                case.job
            )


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
        assert case.found["windows"] == [layer.window for layer in model.layers], case.name


@pytest.fixture(scope="module")
def in_transformers(accepted):
    """One case of each model, with the first layer and the rotary embedding that transformers builds for it."""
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
        built.append((case, model.layers[-1], type(model.rotary_emb)(config)))
    assert len(built) > 20
    return built


def test_it_rotates_and_scales_as_transformers_does(in_transformers):
    for case, layer, rotary in in_transformers:
        found = case.found["rotation"]
        np.testing.assert_allclose(found["angles"], rotary.inv_freq, rtol=1e-4, err_msg=case.name)
        assert found["factor"] == pytest.approx(rotary.attention_scaling), case.name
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
                _, weights, chosen = router(inputs)
            expected = torch.zeros_like(logits).scatter(1, chosen, weights.float())
            np.testing.assert_allclose(routing["weights"], expected, atol=1e-5, err_msg=case.name)
