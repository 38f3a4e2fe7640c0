"""The numerics that an export uses, and what it must say about them."""

from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope, Router
from ...base.fields import Reading
from .families import FAMILIES
from .numerics import read_numerics

# For what a model is known to have, where its family has no default but none: GPT-2's, Gemma 2's and gpt-oss's.
_USUAL: dict[str, Any] = {
    "attention_dropout": 0.1,
    "residual_dropout": 0.1,
    "attention_softcap": 50.0,
    "logit_softcap": 30.0,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}


def numerics_of(model: Architecture) -> Numerics:
    """The model's own, or its family's defaults if none were recorded. Show `numerics_notes` with them."""
    return model.numerics or _family_numerics(model)


def numerics_notes(model: Architecture) -> list[str]:
    """Where an export may train another model than the one that was asked for."""
    if model.numerics is None:
        return [
            "The plan does not record the model's RoPE base, norm epsilon and the like, so its family's defaults "
            "were used. Plan it again to export the model's own."
        ]
    notes = [f"The model's config states {what}, which no export carries." for what in model.numerics.not_carried]
    if assumed := model.numerics.assumed:
        notes.append(f"For lack of a source, this model has {assumed}. Plan from its config.json to export its own.")
    return notes


def _family_numerics(model: Architecture) -> Numerics:
    family = model.family if model.family in FAMILIES else "llama"
    keys = {}
    if model.attention.chunked and any(layer.window for layer in model.layers):
        keys["no_rope_layers"] = [int(bool(layer.window)) for layer in model.layers]
    found = read_numerics(keys, FAMILIES[family], model.model_copy(update={"family": family}), Reading())
    usual = _USUAL | {"rope": Rope(), "router": Router()}
    fitted = {
        name: (getattr(found, name) or usual[name]) if present else Numerics.model_fields[name].default
        for name, present in model.numerics_present().items()
    }
    if family in ("gpt2", "gpt_neox"):
        fitted["embedding_dropout"] = fitted["residual_dropout"]
    return found.model_copy(update=fitted)
