"""A model that a file gives by its shape: as a job writes it, and the vocabulary that the file may leave out."""

import re
from collections import Counter
from typing import Any

from ...models.architecture.counts import parameter_counts
from ...models.architecture.model import Architecture
from ...models.base.scalars import folded
from ...models.catalogue import builtin_models
from ...models.catalogue.stored import model_to_dict
from .findings import Findings

# Of no built-in model.
_OTHER_TOKENIZERS = {
    "Mistral-Nemo": 131072,
    "tekken": 131072,
    "bloom": 250880,
    "gpt-neox": 50432,
}


def job_model(model: Architecture, found: Findings) -> str | dict[str, Any]:
    """A built-in name where the shape is that model's, and else the shape itself, less its defaults."""
    if twin := next((each for each in _of_like_size(model) if _shape(each) == _shape(model)), None):
        found.note(f"model: the shape is that of {twin.name}, whose RoPE and other constants an export would write")
        return twin.name
    brief = model.model_dump(mode="json", exclude_defaults=True)
    plain = {"moe": False, "window": None}
    runs = [
        {key: value for key, value in run.items() if (key, value) not in plain.items()}
        for run in model_to_dict(model)["layers"]
    ]
    return brief | {"name": f"{model.family}-{parameter_counts(model).total / 1e9:.3g}b", "layers": runs}


def vocabulary_of_shape(model: Architecture) -> tuple[int, str] | None:
    """With the built-in model that has it."""
    twins = {each.vocab_size: each.name for each in _of_like_size(model) if _widths(each) == _widths(model)}
    return next(iter(twins.items())) if len(twins) == 1 else None


def vocabulary_of_tokenizer(text: str) -> tuple[int, str] | None:
    """By the built-in models whose names start most like a part of the text. That start must hold a version."""
    text, best = folded(text[:1000]), 0
    if name := next((name for name in _OTHER_TOKENIZERS if folded(name) in text), None):
        return _OTHER_TOKENIZERS[name], name
    sizes: Counter[int] = Counter()
    owners: dict[int, str] = {}
    for model in builtin_models():
        name = folded(model.name)
        stem = re.match(r"\D*+\d?", name)
        ends = range(stem.end() if stem else len(name), len(name) + 1)
        if (length := max((end for end in ends if name[:end] in text), default=0)) > best:
            best, sizes, owners = length, Counter(), {}
        if length and length == best:
            sizes[model.vocab_size] += 1
            owners.setdefault(model.vocab_size, model.name)
    return next(((size, owners[size]) for size, _ in sizes.most_common(1)), None)


def _of_like_size(model: Architecture) -> list[Architecture]:
    return [each for each in builtin_models() if each.hidden_size == model.hidden_size]


def _widths(model: Architecture) -> tuple[object, ...]:
    mlp_size = model.experts.mlp_size if model.experts else model.mlp_size
    return model.num_layers, model.attention.num_heads, model.attention.num_kv_heads, mlp_size


def _shape(model: Architecture) -> dict[str, Any]:
    """Without what only the Hugging Face model code tells apart."""
    shape = model.model_dump(exclude={"name", "family", "numerics", "max_positions"})
    shape["attention"].pop("fused_qkv")
    shape["norm"] = model.norm == "layer"
    shape["activation"] = model.activation.replace("gelu_new", "gelu_tanh")
    if not any(layer.dense for layer in model.layer_kinds):
        del shape["mlp_size"], shape["mlp_bias"]
    return shape
