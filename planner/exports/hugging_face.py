"""What the DeepSpeed and accelerate exports share: both train Hugging Face model code with a script of ours."""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from ...models.base.errors import InputError
from ...models.catalogue.huggingface.writer import transformers_config, transformers_notes
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from .common import Launch, Setting, micro_batches

SETTINGS = (
    Setting("TRAIN_STEPS", "5", "Optimizer steps. The first two warm up."),
    Setting("LEARNING_RATE", "1e-5", "AdamW's learning rate, which stays constant."),
    Setting("DATA_PATH", "", "A UTF-8 text file with one document to a line. Empty: random tokens."),
    Setting("TOKENIZER", "", "With DATA_PATH: the tokenizer's folder, or its name on the Hugging Face Hub."),
)


def attention_implementation(workload: Workload) -> str:
    """SDPA has neither soft caps nor sinks. The estimate takes sinks as fused only in compiled code."""
    model, stack = workload.model, workload.stack
    if not stack.style.fused_attention or model.family == "mpt" or (model.attention.sinks and not stack.compiled):
        return "eager"
    return "flex_attention" if model.attention.sinks or model.family == "gemma2" else "sdpa"


def model_notes(workload: Workload) -> Iterator[str]:
    try:
        _model_config(workload)
    except InputError as error:
        yield f"These settings need model code of your own, so there is no launch folder: {error}"
    else:
        yield from transformers_notes(workload.model)


def script_launch(workload: Workload, layout: Layout, script: str, command: str) -> Launch:
    layers = workload.model.num_layers
    plan = {
        "seq_len": workload.train.seq_len,
        "micro_batch_size": layout.micro_batch_size,
        "micro_batches": micro_batches(workload, layout),
        "precision": workload.train.precision,
        "zero": layout.zero,
        "shard_size": layout.shard_size,
        "recomputed_layers": layers if layout.recompute == "full" else sum(layout.recompute_layers),
        "attention": attention_implementation(workload),
        "fused_loss": workload.stack.style.fused_loss,
        "compiled": workload.stack.compiled,
    }
    scripts = files(__package__) / "hugging_face_scripts"
    texts = {
        "config.json": json.dumps(_model_config(workload), indent=2) + "\n",
        "plan.json": json.dumps(plan, indent=2) + "\n",
        "train.py": (scripts / script).read_text(encoding="utf-8"),
        "training.py": (scripts / "training.py").read_text(encoding="utf-8"),
    }
    return Launch(texts, f"exec {command}", SETTINGS)


def _model_config(workload: Workload) -> dict[str, Any]:
    model, seq_len = workload.model, workload.train.seq_len
    if 0 < model.learned_positions < seq_len:
        problem = f"the model has learned {model.learned_positions} positions, too few for {seq_len} tokens"
        raise InputError(problem, field="train.seq_len", fix="Plan shorter sequences, or more positions.")
    config = transformers_config(model)
    if model.family == "mpt":  # its ALiBi table reaches only this far
        config["max_seq_len"] = max(config.get("max_seq_len", 0), seq_len)
    return config
