"""Embedding tables that feed layers other than the first: by hashed n-grams, or by token."""

from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ..base.errors import InputError
from ..base.values import Frozen
from ..graph.ops import NO_LAUNCHES, Elementwise, Launches, Op, TensorExchange
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight, WeightSplit
from .common import keep, linear, matmul_input, norm, stream_norm
from .part import Build, HeadDim, Heads, Part, Width


class NgramEmbedding(Frozen):
    """Each layer that has one states its table's rows."""

    width: Width  # of all heads together
    heads: Heads  # each looks up one row
    conv_kernel: HeadDim = 4

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.width % self.heads:
            raise InputError(f"{self.heads} does not divide the width of {self.width}", field="heads")
        return self


class PerLayerEmbedding(Frozen):
    width: Width  # for each layer
    vocab_size: Width


def _lookup(build: Build, table: Weight, width: int) -> list[Op]:
    """tp splits the table's rows, so the ranks' lookups are summed."""
    row = build.style.element_bytes * width
    return [
        Op("projection", Elementwise(2 * row, 3 * row, Share.WHOLE), Launches(4, 8), weights=(table,)),
        Op("projection", TensorExchange("leave", row), NO_LAUNCHES),
    ]


@dataclass(frozen=True)
class NgramPart(Part):
    """The looked-up value is gated by how well its key meets each stream, convolved, and added to the streams."""

    config: NgramEmbedding
    rows: int
    streams: int

    def ops(self, build: Build) -> list[Op]:
        ngram, size, width = self.config, build.style.element_bytes, self.streams * build.hidden_size
        table = Weight("ngram_embedding", (self.rows, ngram.width // ngram.heads), WeightSplit.TENSOR)
        ops = [
            *_lookup(build, table, ngram.width),
            keep("projection", matmul_input(build, ngram.width, Share.SEQUENCE)),
        ]
        ops += linear(build, ngram.width, {"key_proj": width, "value_proj": build.hidden_size}, "none")
        for name in ("norm_key", "norm_query", "norm_conv"):
            ops += norm(build, width, Share.SEQUENCE, (Weight(name, (width,)),), "projection", feeds_matmul=False)
        # The normed key and query, the convolution's input and output, and the value.
        saved = Tensor(size * (4 * width + build.hidden_size), Share.SEQUENCE)
        work = Elementwise(18 * size * width, 30 * size * width, Share.SEQUENCE)
        taps = Weight("conv1d", (width, 1, ngram.conv_kernel))
        return [*ops, Op("projection", work, Launches(60, 30), (saved,), weights=(taps,))]

    @property
    def joins_stream_itself(self) -> bool:
        return True


@dataclass(frozen=True)
class PerLayerInputs(Part):
    """Beside the embedding: every layer's own row of a table, plus a projection of the embedding."""

    config: PerLayerEmbedding
    layers: int

    def ops(self, build: Build) -> list[Op]:
        width, size = self.layers * self.config.width, build.style.element_bytes
        table = Weight("embed_tokens_per_layer", (self.config.vocab_size, width), WeightSplit.TENSOR)
        weights = (Weight("per_layer_projection_norm", (self.config.width,)),)
        return [
            *_lookup(build, table, width),
            keep("projection", matmul_input(build, build.hidden_size, Share.SEQUENCE)),
            *linear(build, build.hidden_size, {"per_layer_model_projection": width}, "none"),
            *norm(build, width, Share.SEQUENCE, weights, "projection", feeds_matmul=False),
            Op("projection", Elementwise(7 * size * width, 4 * size * width, Share.SEQUENCE), Launches(3, 2)),
            keep("projection", Tensor(size * width, Share.SEQUENCE)),
        ]


@dataclass(frozen=True)
class PerLayerPart(Part):
    """After the feed-forward, the stream gates the layer's own input, which is projected back and added."""

    config: PerLayerEmbedding

    def ops(self, build: Build) -> list[Op]:
        width, hidden, size = self.config.width, build.hidden_size, build.style.element_bytes
        saved = Tensor(2 * size * width, Share.SEQUENCE), matmul_input(build, width, Share.SEQUENCE)
        return [
            keep("projection", matmul_input(build, hidden, Share.SEQUENCE)),
            *linear(build, hidden, {"per_layer_input_gate": width}, "none"),
            Op("projection", Elementwise(5 * size * width, 9 * size * width, Share.SEQUENCE), Launches(2, 3), saved),
            *linear(build, width, {"per_layer_projection": hidden}, "none"),
            *stream_norm(build, feeds_matmul=False),
            Op("residual", Elementwise(3 * size * hidden, 3 * size * hidden, Share.SEQUENCE)),
        ]

    @property
    def joins_stream_itself(self) -> bool:
        return True
