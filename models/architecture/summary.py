"""A model's counts and shapes, as the commands and the service report them."""

from typing import Any

from ..base.values import Frozen
from .counts import forward_flops_per_token, parameter_counts
from .model import Architecture

DEFAULT_SEQ_LEN = 4096


class ModelSummary(Frozen):
    name: str
    family: str
    total_params: int
    active_params: int
    mtp_params: int
    seq_len: int
    forward_flops_per_token: float
    num_layers: int
    moe_layers: int
    windowed_layers: int
    shapes: dict[str, Any]
    numerics: dict[str, Any] | None = None


def model_summary(model: Architecture, seq_len: int = DEFAULT_SEQ_LEN) -> ModelSummary:
    counts = parameter_counts(model)
    return ModelSummary(
        name=model.name,
        family=model.family,
        total_params=counts.total,
        active_params=counts.active,
        mtp_params=counts.mtp,
        seq_len=seq_len,
        forward_flops_per_token=forward_flops_per_token(model, seq_len),
        num_layers=model.num_layers,
        moe_layers=sum(layer.moe for layer in model.layers),
        windowed_layers=sum(layer.window is not None for layer in model.layers),
        shapes=model.model_dump(mode="json", exclude={"name", "family", "layers", "numerics"}),
        numerics=model.numerics.model_dump(mode="json") if model.numerics else None,
    )
