"""What the DeepSpeed and accelerate exports share: both train Hugging Face model code with a script of ours."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from importlib.resources import files
from typing import Any

from ...models.base.errors import InputError
from ...models.base.values import CURRENT_YEAR
from ...models.catalogue.huggingface.writer import transformers_config, transformers_notes
from ...models.frameworks.model_code_rules import attention_implementation
from ...models.layout.layout import Layout
from ...models.workload.lora import ALIASES, named_matrices
from ...models.workload.workload import Workload, features_of
from .common import Launch, Setting, micro_batches

MODEL_FILE, PLAN_FILE = "config.json", "plan.json"
# The entries of plan.json that are a job's keys as they stand. `meshplan import` reads them back.
PLAN_KEYS = {
    "seq_len": "train.seq_len",
    "document_len": "train.mean_document_len",
    "precision": "train.precision",
    "optimizer": "train.optimizer",
    "optimizer_state_dtype": "train.optimizer_state_dtype",
    "master_weights": "train.master_weights",
    "micro_batch_size": "layout.micro_batch_size",
    "zero": "layout.zero",
    "tp": "layout.tp",
    "cp": "layout.cp",
    "fp8_recipe": "software.fp8_recipe",
    "cp_kind": "software.cp_kind",
    "fused_loss": "software.fused_loss",
    "compiled": "software.compiled",
    "dp_overlap": "software.dp_overlap",
    "routing": "software.routing",
    "year": "software.year",
}
SHARED_SCRIPTS = ("training.py", "batches.py", "fused_loss.py", "adapters.py")
SCAN_PACKAGES = {"gated_delta": ("fla",), "kimi_delta": ("fla",), "mamba2": ("mamba_ssm", "causal_conv1d")}
DISTRIBUTIONS = {"fla": "fla-core", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}  # as pip names them
SETTINGS = (
    Setting("TRAIN_STEPS", "5", "Optimizer steps. The first two warm up."),
    Setting("LEARNING_RATE", "1e-5", "The learning rate, which stays constant."),
    Setting("DATA_PATH", "", "A UTF-8 text file with one document to a line. Empty: random tokens."),
    Setting("TOKENIZER", "", "With DATA_PATH: the tokenizer's folder, or its name on the Hugging Face Hub."),
)


def nested(values: Mapping[Any, Any]) -> dict[str, Any]:
    """From dotted keys. None leaves a key out."""
    config: dict[str, Any] = {}
    for key, value in values.items():
        if value is not None:
            *sections, name = key.split(".")
            reduce(lambda level, section: level.setdefault(section, {}), sections, config)[name] = value
    return config


def model_notes(workload: Workload) -> Iterator[str]:
    try:
        _model_config(workload)
    except InputError as error:
        yield f"These settings need model code of your own, so there is no launch folder: {error}"
    else:
        yield from transformers_notes(workload.model)


def script_notes(workload: Workload) -> Iterator[str]:
    """What no config file states, for a script of the user's own."""
    stack = workload.stack
    attention = attention_implementation(workload.model, stack)
    yield f'Use sequences of {workload.train.seq_len} tokens, attn_implementation="{attention}" and use_cache=False.'
    if stack.mean_document_len:
        yield "Give position_ids that start again with each document, and no attention_mask."
    if packages := " and ".join(DISTRIBUTIONS[name] for name in _scan_packages(workload)):
        yield f"{'Install' if stack.style.fused_scan else 'Do not import'} {packages}, for the recurrent layers."
    if stack.lora:
        yield f"Add peft's LoRA of rank {stack.lora.rank}, without dropout, to a base in {stack.lora.base_dtype}."
    if layers := _offloaded_layers(workload):
        yield f"Keep the checkpointed inputs of {layers} layers on the host, with torch.autograd.graph.save_on_cpu."
    if stack.optimizer.state_dtype == "int8":
        yield "Use bitsandbytes' AdamW8bit."


def script_launch(workload: Workload, layout: Layout, command: str, script: str, *helpers: str) -> Launch:
    """`script` becomes train.py."""
    scripts = files(__package__) / "hugging_face_scripts"
    texts = {
        MODEL_FILE: json.dumps(_model_config(workload), indent=2) + "\n",
        PLAN_FILE: json.dumps(script_plan(workload, layout), indent=2) + "\n",
        "train.py": (scripts / script).read_text(encoding="utf-8"),
        **{name: (scripts / name).read_text(encoding="utf-8") for name in (*SHARED_SCRIPTS, *helpers)},
    }
    return Launch(texts, f"exec {command}", SETTINGS)


def script_plan(workload: Workload, layout: Layout) -> dict[str, Any]:
    model, stack, precision = workload.model, workload.stack, workload.train.precision
    job = {
        **{f"train.{name}": value for name, value in workload.train},
        **{f"layout.{name}": value for name, value in layout},
        "software.fp8_recipe": stack.style.fp8_recipe if precision == "fp8" else None,
        "software.cp_kind": features_of(workload, layout).full_cp_kind if layout.cp > 1 else None,
        "software.fused_loss": stack.style.fused_loss,
        "software.compiled": stack.compiled,
        "software.dp_overlap": stack.dp_overlap,
        "software.routing": stack.routing if model.experts else None,
        "software.year": CURRENT_YEAR - stack.age_years if stack.age_years else None,
    }
    return {
        **{name: job[key] for name, key in PLAN_KEYS.items()},
        "micro_batches": micro_batches(workload, layout),
        "ranks": layout.num_gpus,
        "shard_size": layout.shard_size,
        "recomputed_layers": model.num_layers if layout.recompute == "full" else sum(layout.recompute_layers),
        "recomputes_all": layout.recompute == "full",
        "offloaded_layers": _offloaded_layers(workload),
        "offloaded_share": stack.offload.activations,
        "offloads_state": bool(stack.offload.optimizer),
        "attention": attention_implementation(model, stack),
        "scan_packages": _scan_packages(workload),
        "fused_scans": stack.style.fused_scan,
        "lora": stack.lora and stack.lora.model_dump() | {"targets": _adapted_matrices(workload)},
    }


def _scan_packages(workload: Workload) -> list[str]:
    return sorted({name for layer in workload.model.layer_kinds for name in SCAN_PACKAGES.get(layer.mixer or "", ())})


def _offloaded_layers(workload: Workload) -> int:
    """A share of the layers, so that the share of their inputs is the plan's."""
    share = workload.stack.offload.activations
    return math.ceil(share * workload.model.num_layers) if isinstance(share, float) else 0


def _adapted_matrices(workload: Workload) -> list[str]:
    """As the job names them, and as this family's code does, which may hold several as one."""
    assert workload.stack.lora
    named = named_matrices(workload.setup.blocks, workload.stack.lora)
    aliases = {"gate_up_proj": ("gate_proj", "up_proj"), **ALIASES.get(workload.model.family, {})}
    return sorted({*workload.stack.lora.targets, *named, *(name for name, its in aliases.items() if named & {*its})})


def _model_config(workload: Workload) -> dict[str, Any]:
    model, seq_len = workload.model, workload.train.seq_len
    if 0 < model.learned_positions < seq_len:
        problem = f"the model has learned {model.learned_positions} positions, too few for {seq_len} tokens"
        raise InputError(problem, field="train.seq_len", fix="Plan shorter sequences, or more positions.")
    config = transformers_config(model)
    if model.family == "mpt":  # its ALiBi table reaches only this far
        config["max_seq_len"] = max(config.get("max_seq_len", 0), seq_len)
    return config
