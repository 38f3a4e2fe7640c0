"""A decoder-only transformer, described by what it computes. No estimate reads its name."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ..base import limits
from ..base.errors import InputError
from ..base.fields import Name
from ..base.values import Frozen
from ..layers.attention import Attention
from ..layers.mlp import Activation
from ..layers.moe import Experts
from ..layers.part import NormKind, Width
from ..layers.residual import NormPlacement
from .numerics import Numerics, Positions


class Layer(Frozen):
    moe: bool = False
    window: Positions | None = None  # keys that a query can see, at most


class Architecture(Frozen):
    name: Name
    family: Name  # the Hugging Face model_type
    hidden_size: Width
    vocab_size: Width
    layers: Annotated[tuple[Layer, ...], Field(min_length=1, max_length=limits.MAX_LAYERS)]
    attention: Attention
    mlp_size: Width  # of the dense layers
    gated_mlp: bool = True
    activation: Activation = "silu"
    mlp_bias: bool = False
    experts: Experts | None = None
    norm: NormKind = "rms"
    norm_bias: bool = False
    norm_placement: NormPlacement = "pre"
    parallel_residual: bool = False
    residual_dropout: bool = False
    tied_embeddings: bool = False
    learned_positions: Annotated[int, Field(ge=0, le=limits.MAX_POSITIONS)] = 0
    logit_softcap: bool = False
    mtp_layers: Annotated[int, Field(ge=0, le=limits.MAX_MTP_LAYERS)] = 0  # multi-token prediction, after `layers`
    max_positions: Positions | None = None  # only where the config states it
    numerics: Numerics | None = None  # None in a job that was stored before these were recorded

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if any(layer.moe for layer in self.layers) != (self.experts is not None):
            raise InputError("must be given if a layer has `moe`, and only then", field="experts")
        for name, present in self.numerics_present().items() if self.numerics else ():
            if bool(getattr(self.numerics, name)) != present:
                problem = "missing, but the model has it" if present else "given, but the model has none"
                raise InputError(problem, field=f"numerics.{name}", fix="Make them agree, or remove `numerics`.")
        return self

    def numerics_present(self) -> dict[str, bool]:
        """The fields of `Numerics` that value something with a cost, and whether this model has that."""
        return {
            "rope": self.attention.rotary,
            "router": self.experts is not None,
            "attention_dropout": self.attention.dropout,
            "residual_dropout": self.residual_dropout,
            "attention_softcap": self.attention.softcap,
            "logit_softcap": self.logit_softcap,
            **dict.fromkeys(("swiglu_limit", "swiglu_alpha"), self.activation == "clamped_silu"),
        }

    @property
    def num_layers(self) -> int:
        return len(self.layers)
