"""A decoder-only transformer, described by what it computes. No estimate reads its name."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..base import limits
from ..base.errors import InputError
from ..base.fields import Name
from ..layers.attention import Attention
from ..layers.config import LATER, Extended
from ..layers.gated_delta import GatedDelta
from ..layers.hyper_connections import HyperConnections
from ..layers.kimi_delta import KimiDelta
from ..layers.layer_embeddings import NgramEmbedding, PerLayerEmbedding
from ..layers.mamba import Mamba2
from ..layers.mlp import Activation
from ..layers.moe import Experts
from ..layers.part import NormKind, Width
from ..layers.residual import NormPlacement
from .numerics import Numerics, Positions

Mixer = Literal["attention", "gated_delta", "kimi_delta", "mamba2"]  # each is a field of `Architecture`
RECURRENT_MIXERS = ("gated_delta", "kimi_delta", "mamba2")
MAX_ATTENTION_VARIANTS = 16
MAX_TABLE_ROWS = 2**36


class Layer(Extended):
    """A mixer and then a feed-forward. Either may be absent."""

    moe: bool = False
    window: Positions | None = None  # keys that a query can see, at most
    mixer: Annotated[Mixer | None, LATER] = "attention"
    feed_forward: Annotated[bool, LATER] = True
    variant: Annotated[int, Field(ge=0), LATER] = 0  # 0: the model's `attention`. 1: its first `attention_variants`
    mlp_size: Annotated[Width | None, LATER] = None  # where its dense MLP's differs from the model's
    ngram_rows: Annotated[int, Field(ge=0, le=MAX_TABLE_ROWS), LATER] = 0  # of its own n-gram table

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.feed_forward and (self.moe or self.mlp_size or not self.mixer):
            raise InputError("a layer with `moe` or `mlp_size`, or without a mixer, needs one", field="feed_forward")
        if self.mixer != "attention" and (self.window or self.variant):
            raise InputError("only attention has a `window` or a `variant`", field="mixer")
        return self

    @property
    def dense(self) -> bool:
        return self.feed_forward and not self.moe


class Architecture(Extended):
    name: Name
    family: Name  # the Hugging Face model_type
    hidden_size: Width
    vocab_size: Width
    layers: Annotated[tuple[Layer, ...], Field(min_length=1, max_length=limits.MAX_LAYERS)]
    attention: Attention  # of the layers that attend: see `attention_of` and `attentions`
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
    attention_variants: Annotated[tuple[Attention, ...], Field(max_length=MAX_ATTENTION_VARIANTS), LATER] = ()
    gated_delta: Annotated[GatedDelta | None, LATER] = None
    kimi_delta: Annotated[KimiDelta | None, LATER] = None
    mamba2: Annotated[Mamba2 | None, LATER] = None
    hyper_connections: Annotated[HyperConnections | None, LATER] = None
    ngram_embedding: Annotated[NgramEmbedding | None, LATER] = None
    per_layer_embedding: Annotated[PerLayerEmbedding | None, LATER] = None
    mtp_layer: Annotated[Layer | None, LATER] = None  # of a prediction module, where it is not like the last layer

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        layers = self.layer_kinds
        users: dict[str, tuple[str, bool]] = {
            "experts": ("`moe`", any(layer.moe for layer in layers)),
            "ngram_embedding": ("`ngram_rows`", any(layer.ngram_rows for layer in layers)),
            **{name: ("it as its `mixer`", any(layer.mixer == name for layer in layers)) for name in RECURRENT_MIXERS},
        }
        for name, (use, used) in users.items():
            if used != (getattr(self, name) is not None):
                raise InputError(f"must be given if a layer has {use}, and only then", field=name)
        if (variant := max(layer.variant for layer in layers)) > len(self.attention_variants):
            raise InputError(f"a layer names variant {variant}, which is missing", field="attention_variants")
        for name, present in self.numerics_present().items() if self.numerics else ():
            if bool(getattr(self.numerics, name)) != present:
                problem = "missing, but the model has it" if present else "given, but the model has none"
                raise InputError(problem, field=f"numerics.{name}", fix="Make them agree, or remove `numerics`.")
        return self

    def numerics_present(self) -> dict[str, bool]:
        """The fields of `Numerics` that value something with a cost, and whether this model has that."""
        return {
            "rope": any(attention.rotary for attention in (self.attention, *self.attention_variants)),
            "router": self.experts is not None,
            "attention_dropout": self.attention.dropout,
            "residual_dropout": self.residual_dropout,
            "attention_softcap": self.attention.softcap,
            "logit_softcap": self.logit_softcap,
            "swiglu_limit": self.activation in ("clamped_silu", "bounded_silu"),
            "swiglu_alpha": self.activation == "clamped_silu",
        }

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def layer_kinds(self) -> tuple[Layer, ...]:
        """The distinct layers, in order of appearance, and that of the prediction modules."""
        return tuple(dict.fromkeys((*self.layers, self.mtp_layer or self.layers[-1])))

    @property
    def attentions(self) -> tuple[Attention, ...]:
        """Those that some layer has. Empty if no layer attends."""
        return tuple(dict.fromkeys(filter(None, map(self.attention_of, self.layer_kinds))))

    @property
    def is_hybrid(self) -> bool:
        """Whether its layers differ in their mixers, or some have no feed-forward."""
        return len({(layer.mixer, layer.variant, layer.feed_forward) for layer in self.layers}) > 1

    @property
    def streams(self) -> int:
        """The residual stream is this many times `hidden_size` wide."""
        return self.hyper_connections.streams if self.hyper_connections else 1

    def attention_of(self, layer: Layer) -> Attention | None:
        return (self.attention, *self.attention_variants)[layer.variant] if layer.mixer == "attention" else None
