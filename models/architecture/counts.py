"""Whole-model parameter and FLOP counts, independent of layout and framework."""

from collections import Counter
from typing import NamedTuple

from ..graph.weights import Weight, block_weights
from .blocks import EMBEDDING, HEAD, Block, layer_blocks, mtp_block
from .model import Architecture

TRAINING_FLOPS_PER_FORWARD_FLOP = 3  # backward takes a gradient for each of a matmul's two operands


class ParameterCounts(NamedTuple):
    total: int  # as transformers counts: without multi-token prediction
    active: int
    mtp: int


def parameter_counts(model: Architecture) -> ParameterCounts:
    total = active = -model.vocab_size * model.hidden_size if model.tied_embeddings else 0
    for block, count in _block_counts(model).items():
        weights = block_weights(model, block)
        total += count * sum(weight.size for weight in weights)
        active += count * sum(active_size(model, weight) for weight in weights)
    mtp = model.mtp_layers * sum(weight.size for weight in block_weights(model, mtp_block(model)))
    return ParameterCounts(total, active, mtp)


def active_size(model: Architecture, weight: Weight) -> int:
    """How much of a weight one token meets."""
    if weight.routed and model.experts:
        return weight.size // model.experts.count * model.experts.top_k
    return weight.size


def visible_keys(seq_len: int, window: int | None, chunked: bool = False) -> float:
    """Keys that the mean query attends to under a causal mask: the triangle's area, cut to the window's band."""
    band = min(window or seq_len, seq_len)
    if chunked:  # a triangle for each whole chunk, and one for the rest
        chunks, rest = divmod(seq_len, band)
        return (chunks * band**2 + rest**2) / (2 * seq_len)
    return band * (1 - band / (2 * seq_len))


def block_forward_flops_per_token(model: Architecture, block: Block, seq_len: int) -> float:
    flops: float = sum(2 * active_size(model, weight) for weight in block_weights(model, block) if weight.matmul)
    if block.is_layer:
        attention = model.attention
        flops_per_key = 2 * attention.num_heads * (attention.head_dim + attention.value_dim)
        flops += flops_per_key * visible_keys(seq_len, block.window, attention.chunked)
    if block.role == "mtp":
        flops += block_forward_flops_per_token(model, HEAD, seq_len)
    return flops


def forward_flops_per_token(model: Architecture, seq_len: int) -> float:
    """Causal matmul FLOPs, without multi-token prediction."""
    counts = _block_counts(model)
    return sum(count * block_forward_flops_per_token(model, block, seq_len) for block, count in counts.items())


def _block_counts(model: Architecture) -> Counter[Block]:
    return Counter([EMBEDDING, *layer_blocks(model), HEAD])
