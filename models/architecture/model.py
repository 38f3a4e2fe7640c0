"""A decoder-only transformer, described by what it computes. No estimate reads its name."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..base import limits
from ..base.errors import InputError
from ..base.fields import Name
from ..base.values import Frozen
from .numerics import Numerics, Positions

Width = Annotated[int, Field(ge=1, le=limits.MAX_WIDTH)]
Heads = Annotated[int, Field(ge=1, le=limits.MAX_HEADS)]
HeadDim = Annotated[int, Field(ge=1, le=limits.MAX_HEAD_DIM)]
ExpertCount = Annotated[int, Field(ge=1, le=limits.MAX_EXPERTS)]


class LatentAttention(Frozen):
    """Multi-head latent attention (MLA). `Attention.head_dim` is then the query width, rotary part included."""

    query_rank: Width | None
    kv_rank: Width
    rope_dim: HeadDim
    value_dim: HeadDim


class Attention(Frozen):
    num_heads: Heads
    num_kv_heads: Heads
    head_dim: HeadDim
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["none", "head", "full", "unweighted"] = "none"  # over one head, all heads, or without weights
    sinks: bool = False
    rotary: bool = True
    fused_qkv: bool = False  # one projection in the Hugging Face model code
    softcap: bool = False
    dropout: bool = False
    chunked: bool = False  # a layer's window is a fixed block of the sequence, and does not slide
    latent: LatentAttention | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise InputError(f"{self.num_kv_heads} does not divide {self.num_heads} heads", field="num_kv_heads")
        if self.latent and self.latent.rope_dim > self.head_dim:
            raise InputError(f"wider than the head's {self.head_dim}", field="latent.rope_dim")
        return self

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim


class Experts(Frozen):
    count: ExpertCount
    top_k: ExpertCount
    mlp_size: Width
    shared_mlp_size: Annotated[int, Field(ge=0, le=limits.MAX_WIDTH)] = 0  # all shared experts together
    shared_gate: bool = False
    bias: bool = False
    router_bias: bool = False  # a trained one; a load-balancing buffer is no parameter
    groups: ExpertCount = 1  # node-limited routing: a token reaches `top_groups` of these
    top_groups: ExpertCount = 1

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.top_k > self.count:
            raise InputError(f"{self.top_k} is more than the {self.count} experts", field="top_k")
        if self.count % self.groups or self.top_groups > self.groups:
            raise InputError(f"{self.count} experts cannot be routed to {self.top_groups} of {self.groups} groups")
        return self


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
    activation: Literal["silu", "gelu", "gelu_tanh", "gelu_new", "relu", "relu2", "clamped_silu"] = "silu"
    mlp_bias: bool = False
    experts: Experts | None = None
    norm: Literal["rms", "rms_fp32_scale", "layer"] = "rms"  # rms_fp32_scale: the weight is applied before downcasting
    norm_bias: bool = False
    norm_placement: Literal["pre", "post", "both"] = "pre"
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
