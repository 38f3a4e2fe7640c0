"""The distinct blocks that a model is made of. Everything is priced once for each block, and then counted."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from ..graph.ops import CoreAttention, Graph, Routes
from ..graph.style import Style
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layers.ends import Embedding, Head, PredictionInput
from ..layers.hyper_connections import StreamsHead
from ..layers.layer_embeddings import NgramPart, PerLayerInputs, PerLayerPart
from ..layers.mlp import Mlp
from ..layers.model_code import model_code
from ..layers.moe import MoePart
from ..layers.part import Build, Part
from ..layers.residual import Residual
from .model import Architecture, Layer


@dataclass(frozen=True, eq=False)  # a key of many caches, so it compares by identity
class Block:
    """The embedding, the head, one kind of layer, or a multi-token prediction module."""

    role: Literal["embedding", "layer", "mtp", "head"]
    parts: tuple[Part, ...]
    model: Architecture = field(repr=False)

    @cached_property
    def is_layer(self) -> bool:
        return self.role in ("layer", "mtp")

    @cached_property
    def routes(self) -> Routes | None:
        """None without experts."""
        return next((part.config.routes for part in self.parts if isinstance(part, MoePart)), None)

    @cached_property
    def has_window(self) -> bool:
        return any(isinstance(op.work, CoreAttention) and op.work.window for op in self.plain_graph.ops)

    @cached_property
    def plain_graph(self) -> Graph:
        """For what no style changes: weights, and the shapes of the work."""
        return self.graph(Style(fused_scan=True, fused_sparse=True), seq_len=1)

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for op in self.plain_graph.ops for weight in op.weights]

    def graph(self, style: Style, seq_len: int) -> Graph:
        model = self.model
        build = Build(model.hidden_size, model.norm, model.norm_bias, model_code(model.family, style), style, seq_len)
        if self.is_layer:
            ops = PredictionInput().ops(build) if self.role == "mtp" else []
            residual = Residual(
                model.norm_placement, model.parallel_residual, model.residual_dropout, model.hyper_connections
            )
            ops += residual.join(build, self.parts)
        else:
            ops = [op for part in self.parts for op in part.ops(build)]
        return Graph(tuple(ops), Tensor(style.element_bytes * model.streams * model.hidden_size, Share.SEQUENCE))


class Blocks(NamedTuple):
    model: Architecture
    embedding: Block
    layers: tuple[Block, ...]  # in model order; equal layers are one object
    head: Block
    mtp: Block  # a layer, by default like the last, which has its own pass through the embedding and the head


@lru_cache(maxsize=256)
def blocks_of(model: Architecture) -> Blocks:
    kinds = {layer: Block("layer", tuple(_parts(model, layer)), model) for layer in model.layer_kinds}
    dropout = model.residual_dropout and model.learned_positions > 0
    embedding: list[Part] = [Embedding(model.vocab_size, model.learned_positions, dropout)]
    if model.per_layer_embedding:
        embedding.append(PerLayerInputs(model.per_layer_embedding, model.num_layers))
    head = Head(model.vocab_size, model.logit_softcap)
    return Blocks(
        model,
        Block("embedding", tuple(embedding), model),
        tuple(kinds[layer] for layer in model.layers),
        Block("head", (StreamsHead(model.hyper_connections, head) if model.hyper_connections else head,), model),
        Block("mtp", kinds[model.mtp_layer or model.layers[-1]].parts, model),
    )


def _parts(model: Architecture, layer: Layer) -> Iterator[Part]:
    if model.ngram_embedding and layer.ngram_rows:
        yield NgramPart(model.ngram_embedding, layer.ngram_rows, model.streams)
    if attention := model.attention_of(layer):
        yield attention.part(layer.window, beside_windows=any(other.window for other in model.layers))
    elif layer.mixer:
        yield getattr(model, layer.mixer).part()
    if layer.feed_forward:
        dense = Mlp(layer.mlp_size or model.mlp_size, model.gated_mlp, model.activation, model.mlp_bias)
        yield model.experts.part(dense) if layer.moe and model.experts else dense
    if model.per_layer_embedding:
        yield PerLayerPart(model.per_layer_embedding)
