"""The parameters of each block, shaped as in the Hugging Face model code."""

from enum import Enum
from math import prod
from typing import NamedTuple

from ..architecture.blocks import Block
from ..architecture.model import Architecture


class WeightSplit(Enum):
    REPLICATED = "whole on every rank"
    TENSOR = "split by tp"
    VOCABULARY = "split by tp, after the framework's padding"
    EXPERT = "split by ep and etp"
    EXPERT_ONLY = "split by ep"


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    split: WeightSplit = WeightSplit.REPLICATED
    matmul: bool = False  # every token that reaches it multiplies with it

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def routed(self) -> bool:
        return self.split in (WeightSplit.EXPERT, WeightSplit.EXPERT_ONLY)


def block_weights(model: Architecture, block: Block) -> list[Weight]:
    """The head lists its matrix even when tied: whoever counts decides whether the embedding's copy serves."""
    hidden = model.hidden_size
    if block.role == "embedding":
        positions = [Weight("positions", (model.learned_positions, hidden))] if model.learned_positions else []
        return [Weight("embedding", (model.vocab_size, hidden), WeightSplit.VOCABULARY), *positions]
    if block.role == "head":
        head = Weight("head", (model.vocab_size, hidden), WeightSplit.VOCABULARY, matmul=True)
        return [*_norms(model, 1), head]
    mlp = _moe(model) if block.moe else _mlp(model, "mlp", model.mlp_size, model.mlp_bias)
    weights = [*_norms(model, 4 if model.norm_placement == "both" else 2), *_attention(model), *mlp]
    if block.role == "mtp":
        weights += [*_norms(model, 3), *_column("mtp_projection", 2 * hidden, hidden, bias=False)]
    return weights


def _norms(model: Architecture, count: int) -> list[Weight]:
    return [Weight("norm", (model.hidden_size,))] * count * (2 if model.norm_bias else 1)


def _column(name: str, inputs: int, outputs: int, bias: bool, split: WeightSplit = WeightSplit.TENSOR) -> list[Weight]:
    matrix = Weight(name, (outputs, inputs), split, matmul=True)
    return [matrix, Weight(f"{name}_bias", (outputs,), split)] if bias else [matrix]


def _row(name: str, inputs: int, outputs: int, bias: bool) -> list[Weight]:
    matrix = Weight(name, (outputs, inputs), WeightSplit.TENSOR, matmul=True)
    return [matrix, Weight(f"{name}_bias", (outputs,))] if bias else [matrix]


def _attention(model: Architecture) -> list[Weight]:
    attention, hidden = model.attention, model.hidden_size
    heads, bias = attention.num_heads, attention.qkv_bias
    query_width = heads * attention.head_dim
    weights = _row("attention_output", heads * attention.value_dim, hidden, attention.output_bias)
    if latent := attention.latent:
        if latent.query_rank:
            weights += _column("query_down", hidden, latent.query_rank, bias, WeightSplit.REPLICATED)
            weights.append(Weight("query_latent_norm", (latent.query_rank,)))
        weights += _column("query", latent.query_rank or hidden, query_width, bias=False)
        weights += _column("kv_down", hidden, latent.kv_rank + latent.rope_dim, bias, WeightSplit.REPLICATED)
        weights.append(Weight("kv_latent_norm", (latent.kv_rank,)))
        kv_up_width = heads * (attention.head_dim - latent.rope_dim + latent.value_dim)
        return weights + _column("kv_up", latent.kv_rank, kv_up_width, bias=False)
    kv_width = attention.num_kv_heads * attention.head_dim
    for name, width in (("query", query_width), ("key", kv_width), ("value", kv_width)):
        weights += _column(name, hidden, width, bias)
    if attention.qk_norm == "head":
        weights += [Weight("qk_norm", (attention.head_dim,))] * 2
    elif attention.qk_norm == "full":
        weights += [Weight("qk_norm", (query_width,)), Weight("qk_norm", (kv_width,))]
    if attention.sinks:
        weights.append(Weight("sinks", (heads,), WeightSplit.TENSOR))
    return weights


def _mlp(model: Architecture, name: str, width: int, bias: bool) -> list[Weight]:
    up = _column(f"{name}_up", model.hidden_size, width, bias) * (2 if model.gated_mlp else 1)
    return up + _row(f"{name}_down", width, model.hidden_size, bias)


def _moe(model: Architecture) -> list[Weight]:
    experts, hidden = model.experts, model.hidden_size
    assert experts is not None
    up_width = experts.mlp_size * (2 if model.gated_mlp else 1)
    weights = _column("router", hidden, experts.count, experts.router_bias, WeightSplit.REPLICATED)
    weights.append(Weight("experts_up", (experts.count, up_width, hidden), WeightSplit.EXPERT, matmul=True))
    weights.append(Weight("experts_down", (experts.count, hidden, experts.mlp_size), WeightSplit.EXPERT, matmul=True))
    if experts.bias:
        weights.append(Weight("experts_up_bias", (experts.count, up_width), WeightSplit.EXPERT))
        weights.append(Weight("experts_down_bias", (experts.count, hidden), WeightSplit.EXPERT_ONLY))
    if experts.shared_mlp_size:
        weights += _mlp(model, "shared", experts.shared_mlp_size, model.mlp_bias)
    if experts.shared_gate:
        weights += _column("shared_gate", hidden, 1, False, WeightSplit.REPLICATED)
    return weights
