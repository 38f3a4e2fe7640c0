"""What the DeepSpeed and accelerate exports share: both train Hugging Face model code with a script of ours."""

import json
import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from ...models.base.errors import InputError
from ...models.catalogue.huggingface.writer import transformers_config, transformers_notes
from ...models.frameworks.model_code_rules import attention_implementation
from ...models.layout.layout import Layout
from ...models.workload.lora import ALIASES, named_matrices
from ...models.workload.workload import Workload, features_of
from .common import Launch, Setting, micro_batches

SHARED_SCRIPTS = ("training.py", "batches.py", "fused_loss.py", "adapters.py")
SCAN_PACKAGES = {"gated_delta": ("fla",), "kimi_delta": ("fla",), "mamba2": ("mamba_ssm", "causal_conv1d")}
DISTRIBUTIONS = {"fla": "fla-core", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}  # as pip names them
SETTINGS = (
    Setting("TRAIN_STEPS", "5", "Optimizer steps. The first two warm up."),
    Setting("LEARNING_RATE", "1e-5", "The learning rate, which stays constant."),
    Setting("DATA_PATH", "", "A UTF-8 text file with one document to a line. Empty: random tokens."),
    Setting("TOKENIZER", "", "With DATA_PATH: the tokenizer's folder, or its name on the Hugging Face Hub."),
)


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
        "config.json": json.dumps(_model_config(workload), indent=2) + "\n",
        "plan.json": json.dumps(_plan(workload, layout), indent=2) + "\n",
        "train.py": (scripts / script).read_text(encoding="utf-8"),
        **{name: (scripts / name).read_text(encoding="utf-8") for name in (*SHARED_SCRIPTS, *helpers)},
    }
    return Launch(texts, f"exec {command}", SETTINGS)


def _plan(workload: Workload, layout: Layout) -> dict[str, Any]:
    model, stack = workload.model, workload.stack
    return {
        "seq_len": workload.train.seq_len,
        "document_len": stack.mean_document_len,
        "micro_batch_size": layout.micro_batch_size,
        "micro_batches": micro_batches(workload, layout),
        "precision": workload.train.precision,
        "fp8_recipe": stack.style.fp8_recipe if workload.train.precision == "fp8" else None,
        "ranks": layout.num_gpus,
        "zero": layout.zero,
        "shard_size": layout.shard_size,
        "tp": layout.tp,
        "cp": layout.cp,
        "cp_kind": features_of(workload, layout).full_cp_kind if layout.cp > 1 else None,
        "recomputed_layers": model.num_layers if layout.recompute == "full" else sum(layout.recompute_layers),
        "offloaded_layers": _offloaded_layers(workload),
        "offloads_state": bool(stack.offload.optimizer),
        "attention": attention_implementation(model, stack),
        "scan_packages": _scan_packages(workload),
        "fused_scans": stack.style.fused_scan,
        "fused_loss": stack.style.fused_loss,
        "compiled": stack.compiled,
        "optimizer": stack.optimizer.name,
        "optimizer_state_dtype": stack.optimizer.state_dtype,
        "master_weights": stack.optimizer.master_weights,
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
