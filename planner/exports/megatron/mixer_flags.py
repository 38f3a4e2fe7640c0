"""The flags of recurrent and sparse mixers, and the pattern that tells HybridModel its layers."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from ....models.architecture.model import Architecture, Layer
from ....models.architecture.numerics import Numerics
from ....models.layers.compressed_attention import CompressedAttention
from .table import flags_of
from .words import Flag, layer_pattern

RECURRENT_SYMBOLS = {"mamba2": "M", "gated_delta": "G", "kimi_delta": "K", None: ""}
COMPRESSED_SYMBOLS = {0: "W", 4: "C", 128: "H"}  # by ratio
INDEXER_LOSS_COEFFICIENT = 0.001  # no config states one, and at 0 Megatron freezes the indexer
_INTERLEAVED_INDEXERS = ("glm_moe_dsa",)  # families. DeepSeek's rotates the two halves of a head


def symbols(model: Architecture, layer: Layer) -> str:
    """To HybridModel, a mixer and a feed-forward are a layer each."""
    if not (attention := model.attention_of(layer)):
        mixer = RECURRENT_SYMBOLS[layer.mixer]
    elif attention.compressed:
        mixer = COMPRESSED_SYMBOLS.get(attention.compressed.ratio, "W")
    else:
        mixer = "+" if attention.latent else "*"
    return mixer + ("E" if layer.moe else "-" * layer.feed_forward)


def hybrid_pattern(model: Architecture, stage_layers: tuple[int, ...]) -> str:
    layers = [symbols(model, layer) for layer in model.layers]
    chunks = ("".join(layers[start:end]) for start, end in pairwise((0, *accumulate(stage_layers))))
    return "|".join(chunks) + f"/{symbols(model, model.mtp_layer or model.layers[-1])}" * model.mtp_layers


def index_sharing(model: Architecture) -> tuple[int, int] | None:
    """The first `offset` layers have an indexer, and then every `period`-th. None if the model has another pattern."""
    indexers = (attention and attention.indexer for attention in map(model.attention_of, model.layers))
    owners = [number for number, indexer in enumerate(indexers, 1) if indexer and not indexer.borrowed]
    offset = sum(number == place for place, number in enumerate(owners, 1))
    if offset == model.num_layers:
        return 1, 1
    period = owners[offset] - offset if offset < len(owners) else model.num_layers
    return (offset, period) if owners[offset - 1 :] == [*range(offset, model.num_layers + 1, period)] else None


def mixer_flags(model: Architecture, numerics: Numerics, hybrid: bool) -> Iterator[Flag]:
    if mamba := model.mamba2:
        yield from flags_of("mamba2", mamba)
    if delta := model.gated_delta:
        if not hybrid:
            yield "--experimental-attention-variant", "gdn"
            yield "--linear-attention-freq", layer_pattern(layer.mixer == "gated_delta" for layer in model.layers)
        yield from flags_of("gated_delta", delta)
    if compressed := model.attention.compressed:
        yield from _compressed(model, compressed, numerics)
    elif model.attention.indexer and model.attention.latent:
        yield from _indexed(model)
    if indexer := next((attention.indexer for attention in model.attentions if attention.indexer), None):
        yield from flags_of("indexer", indexer)
        yield from (("--dsa-indexer-loss-coeff", INDEXER_LOSS_COEFFICIENT), ("--dsa-indexer-use-sparse-loss",))
    if streams := model.hyper_connections:
        yield from (("--enable-mhc-connections",), *flags_of("hyper_connections", streams), ("--use-fused-mhc",))


def _indexed(model: Architecture) -> Iterator[Flag]:
    yield from (("--experimental-attention-variant", "dsa"), ("--no-rope-fusion",))
    if model.family in _INTERLEAVED_INDEXERS:
        yield ("--dsa-indexer-rope-interleaved",)
    offset, period = index_sharing(model) or (1, 1)
    if period > 1:
        yield from (("--dsa-indexer-skip-topk-offset", offset), ("--dsa-indexer-topk-freq", period))


def _compressed(model: Architecture, compressed: CompressedAttention, numerics: Numerics) -> Iterator[Flag]:
    yield from (("--multi-latent-attention",), ("--qk-layernorm",))
    yield from flags_of("latent", compressed, "query_rank", "rope_dim")
    yield "--v-head-dim", model.attention.head_dim
    yield from flags_of("compressed", compressed)
    yield "--csa-window-size", max(layer.window or 0 for layer in model.layers)
    if rope := numerics.compressed_rope:
        yield "--csa-compress-rotary-base", rope.base
