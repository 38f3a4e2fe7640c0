"""The numerics that an export uses, and what it must say about them."""

from ...architecture import Architecture
from ...numerics import Numerics, Rope, Router


def numerics_of(model: Architecture) -> Numerics:
    """The model's own, or its family's defaults if none were recorded. Show `numerics_notes` with them."""
    plain = Numerics(rope=Rope() if model.attention.rotary else None, router=Router() if model.experts else None)
    return model.numerics or plain


def numerics_notes(model: Architecture) -> list[str]:
    """Where an export may train another model than the one that was asked for."""
    if model.numerics is None:
        return [
            "The plan does not record the model's RoPE base, norm epsilon and the like, so its family's defaults "
            "were used. Plan it again to export the model's own."
        ]
    return [f"The model's config states {what}, which no export carries." for what in model.numerics.not_carried]
