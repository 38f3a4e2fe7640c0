"""From what a config calls its model to a job's `model`."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ....models.base.errors import InputError
from ....models.catalogue import builtin_models, load_model
from ....models.catalogue.huggingface.hub import CONFIG_FILE
from ....models.catalogue.huggingface.writer import transformers_config
from ..findings import Basis, Findings
from ..sources import is_unknown, on_disk

Model = str | dict[str, Any]

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_SMALL_QWEN = {"vocab_size": 151936, "tie_word_embeddings": True}
# Further sizes of built-in models, as in the model code of torchtitan and NeMo.
_SIBLINGS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-2-13b": ("llama-2-7b", (40, 5120, 40, 40, 13824), {"head_dim": 128}),
    "llama-2-70b": ("llama-2-7b", (80, 8192, 64, 8, 28672), {"head_dim": 128}),
    "llama-3.2-3b": ("llama-3.2-1b", (28, 3072, 24, 8, 8192), {"head_dim": 128}),
    "qwen2.5-0.5b": ("qwen2.5-7b", (24, 896, 14, 2, 4864), _SMALL_QWEN | {"head_dim": 64}),
    "qwen2.5-1.5b": ("qwen2.5-7b", (28, 1536, 12, 2, 8960), _SMALL_QWEN),
    "qwen2.5-3b": ("qwen2.5-7b", (36, 2048, 16, 2, 11008), _SMALL_QWEN),
    "qwen2.5-14b": ("qwen2.5-7b", (48, 5120, 40, 8, 13824), {}),
    "qwen2.5-32b": ("qwen2.5-7b", (64, 5120, 40, 8, 27648), {}),
    "qwen2.5-72b": ("qwen2.5-7b", (80, 8192, 64, 8, 29568), {}),
    "qwen3-1.7b": ("qwen3-0.6b", (28, 2048, 16, 8, 6144), {}),
    "qwen3-14b": ("qwen3-8b", (40, 5120, 40, 8, 17408), {}),
    "qwen3-32b": ("qwen3-8b", (64, 5120, 64, 8, 25600), {}),
    "mistral-7b-v0.1": ("mistral-7b-v0.3", (32, 4096, 32, 8, 14336), {"vocab_size": 32000, "sliding_window": 4096}),
    "mistral-7b-v0.2": ("mistral-7b-v0.3", (32, 4096, 32, 8, 14336), {"vocab_size": 32000}),
    "mistral-nemo": ("mistral-7b-v0.3", (40, 5120, 32, 8, 14336), {"vocab_size": 131072}),
    "mixtral-8x22b": ("mixtral-8x7b", (56, 6144, 48, 8, 16384), {"vocab_size": 32768}),
    "gemma-2-9b": ("gemma-2-2b", (42, 3584, 16, 8, 14336), {}),
    "gemma-2-27b": ("gemma-2-2b", (46, 4608, 32, 16, 36864), {"head_dim": 128, "query_pre_attn_scalar": 144}),
    "llama-4-maverick": (
        "llama-4-scout",
        (48, 5120, 40, 8, 8192),
        {"num_local_experts": 128, "moe_layers": list(range(1, 48, 2)), "use_qk_norm": False},
    ),
    "deepseek-v2": (
        "deepseek-v2-lite",
        (60, 5120, 128, 128, 12288),
        {"moe_intermediate_size": 1536, "n_routed_experts": 160, "q_lora_rank": 1536, "n_group": 8, "topk_group": 3}
        | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    ),
}
# Releases with the same shape, and torchtitan's flavors.
_SAME_SHAPE = {
    "llama-3.1-8b": ("llama-3-8b", "deepseek-r1-distill-llama-8b"),
    "llama-3.1-70b": ("llama-3-70b", "llama-3.3-70b", "deepseek-r1-distill-llama-70b"),
    "llama-3.1-405b": ("llama-3-405b",),
    "llama-3.2-1b": ("llama-3-1b",),
    "llama-3.2-3b": ("llama-3-3b",),
    "llama-4-scout": ("llama-4-scout-17b-16e", "llama-4-17bx16e", "llama-4-17b16e"),
    "llama-4-maverick": ("llama-4-maverick-17b-128e", "llama-4-17bx128e", "llama-4-17b128e"),
    "llama-2-7b": ("llama-7b",),
    "qwen2.5-0.5b": ("qwen2-0.5b",),
    "qwen2.5-1.5b": ("qwen2-1.5b",),
    "qwen2.5-7b": ("qwen2-7b", "deepseek-r1-distill-qwen-7b"),
    "qwen2.5-14b": ("deepseek-r1-distill-qwen-14b",),
    "qwen2.5-32b": ("deepseek-r1-distill-qwen-32b", "qwq-32b"),
    "qwen2.5-72b": ("qwen2-72b",),
    "deepseek-v2-lite": ("deepseek-v3-16b",),
    "deepseek-v2": ("deepseek-v3-236b",),
    "deepseek-v3": ("deepseek-v3-671b", "deepseek-v3.1", "deepseek-r1"),
    "deepseek-v4-flash": ("deepseek-v4-deepseek-v4-flash",),
    "mixtral-8x7b": ("mixtral-8x7b-v0.1",),
    "mixtral-8x22b": ("mixtral-8x22b-v0.1",),
}
_TUNING = re.compile(
    r"^(meta|nvidia)[-_]|[-_](instruct|base|chat|hf|it|pt|sft|thinking|coder|math|deduped|bf16|fp16|fp8|bnb|nf4|4bit"
    r"|unsloth|flex|varlen|irope|\d{4})(?=[-_]|$)"
)
_QUANTIZED = re.compile(r"(?i)[-_](gptq|awq|aqlm|fp8|nvfp4|[48]bit|int[48]|nf4)(?![a-z0-9])")
_HUB_ID = re.compile(r"\w[\w.-]*+/\w[\w.-]*+", re.ASCII)
_LONGEST_NAME = 300


def model_named(name: str) -> Model | None:
    """Of a Hub id, a folder, a file or a flavor such as `llama3 8B`, judged by its last part."""
    last = re.sub(r"\.(ya?ml|json|nemo)$", "", re.split(r"[/\\]", name.strip().rstrip("/\\"))[-1].lower())
    known = _known_names().get(_folded(_TUNING.sub("", last))) if len(last) < _LONGEST_NAME else None
    if known not in _SIBLINGS:
        return known
    base, sizes, rest = _SIBLINGS[known]
    config = {key: value for key, value in transformers_config(load_model(base)).items() if key != "layer_types"}
    return {"name": known, **config, **dict(zip(_SIZES, sizes, strict=True)), **rest}


def model_within(name: str) -> Model | None:
    """Of a name that goes on after the model's, such as a recipe's: the longest start that names one."""
    parts = re.split(r"[-_]", name[:_LONGEST_NAME])
    return next(filter(None, (model_named("-".join(parts[:end])) for end in range(len(parts), 0, -1))), None)


def state_model(found: Findings, name: object, source: str, folder: Path | None, layers: int | None = None) -> None:
    """A checkpoint that is at hand comes first. A known name needs neither the Hub nor a licence."""
    text = str(name).strip()
    if _QUANTIZED.search(Path(text).name) and not text.endswith((".yaml", ".yml")):
        found.not_modelled(f"{source}: {text} (its weights are priced as the other settings would load them)")
    config = on_disk(f"{text}/{CONFIG_FILE}", folder)
    if config and config.parent.name == Path(text).name and not layers:  # not any config.json beside the file
        return found.state("model", os.fspath(config.parent.absolute()), source, Basis.INFERRED)
    if model := model_named(text):
        model = with_layers(model, layers) if layers else model
        found.note(f"{source} is {text}, which was taken by its name as {label(model)}; --model gives another")
        return found.state("model", model, source, Basis.INFERRED)
    if _HUB_ID.fullmatch(text) and not (is_unknown(text) or layers):
        return found.state("model", text, source, Basis.INFERRED)
    return found.ask("model", f"{source} is {text}, whose config.json is not here")


def with_layers(model: Model, layers: int) -> Model:
    """The same model, cut short for a trial."""
    whole = load_model(model, allow_files=False)
    if layers == whole.num_layers:
        return model
    config = transformers_config(whole)
    by_layer = {key: it[:layers] for key, it in config.items() if isinstance(it, list) and len(it) == whole.num_layers}
    if "moe_layers" in config:  # by number, and not one for each layer
        by_layer["moe_layers"] = [at for at in config["moe_layers"] if at < layers]
    return {**config, **by_layer, "name": f"{whole.name} with {layers} layers", "num_hidden_layers": layers}


def label(model: Model) -> str:
    return model if isinstance(model, str) else model["name"]


def by_name_if_builtin(config: Mapping[str, Any]) -> Model:
    for model in builtin_models():
        if model.vocab_size == config.get("vocab_size"):
            try:
                if transformers_config(model) == config:
                    return model.name
            except InputError:
                continue
    return dict(config)


def _folded(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name)


@cache
def _known_names() -> dict[str, str]:
    names = {name: name for name in (*(model.name for model in builtin_models()), *_SIBLINGS)}
    names |= {alias: name for name, aliases in _SAME_SHAPE.items() for alias in aliases}
    return {_folded(spelling): name for spelling, name in names.items()}
