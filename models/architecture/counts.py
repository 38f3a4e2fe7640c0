"""Whole-model parameter and FLOP counts, independent of layout and framework."""

from collections import Counter
from typing import NamedTuple

from ..graph.mixing import Mixing
from ..graph.ops import CoreAttention
from ..graph.weights import Weight, WeightSplit
from ..hardware.kernels import visible_keys
from .blocks import Block, blocks_of
from .model import Architecture

TRAINING_FLOPS_PER_FORWARD_FLOP = 3  # backward takes a gradient for each of a matmul's two operands


class ParameterCounts(NamedTuple):
    total: int  # as transformers counts: without multi-token prediction
    active: int
    mtp: int


def parameter_counts(model: Architecture) -> ParameterCounts:
    total = active = -model.vocab_size * model.hidden_size if model.tied_embeddings else 0
    for block, count in _block_counts(model).items():
        total += count * sum(weight.size for weight in block.weights)
        active += count * sum(_active_size(block, weight) for weight in block.weights)
    blocks = blocks_of(model)
    # A module shares the output matrix, and has its own copy of the head's other weights.
    own = blocks.mtp.weights + [weight for weight in blocks.head.weights if weight.split is not WeightSplit.VOCABULARY]
    return ParameterCounts(total, active, model.mtp_layers * sum(weight.size for weight in own))


def block_forward_flops_per_token(block: Block, seq_len: int) -> float:
    flops: float = sum(2 * _active_size(block, weight) for weight in block.weights if weight.matmul)
    for core in (op.work for op in block.plain_graph.ops if isinstance(op.work, CoreAttention)):
        flops += 2 * core.heads * (core.head_dim + core.value_dim) * visible_keys(seq_len, core.window, core.chunked)
    mixings = (op.work for op in block.plain_graph.ops if isinstance(op.work, Mixing))
    return flops + sum(work.forward_flops_per_token(seq_len) for work in mixings)


def forward_flops_per_token(model: Architecture, seq_len: int) -> float:
    """Causal matmul FLOPs, without multi-token prediction."""
    return sum(count * block_forward_flops_per_token(block, seq_len) for block, count in _block_counts(model).items())


def _active_size(block: Block, weight: Weight) -> int:
    """How much of a weight one token meets."""
    return weight.size // block.routes.experts * block.routes.top_k if weight.routed and block.routes else weight.size


def _block_counts(model: Architecture) -> Counter[Block]:
    blocks = blocks_of(model)
    return Counter([blocks.embedding, *blocks.layers, blocks.head])
