"""How many of a piece's parameters one GPU computes with, and how many it owns under ZeRO."""

from collections import Counter
from typing import NamedTuple

from ..base.arithmetic import Arithmetic, Value, ceil_div
from ..graph.weights import WeightSplit, block_weights
from ..layout.axes import Axes
from ..pipeline.shape import Piece
from ..workload.workload import Workload, per_workload


class Parameters(NamedTuple):
    dense: Value
    expert: Value
    dense_shard: Value
    expert_shard: Value
    gathered: Value  # dense and expert, with the shards' padding
    one_of_each: Value  # the dense ones and a single expert

    @property
    def whole(self) -> Value:
        return self.dense + self.expert

    @property
    def shard(self) -> Value:
        return self.dense_shard + self.expert_shard


class _Sizes(NamedTuple):
    by_split: Counter[WeightSplit]
    by_first_dimension: Counter[tuple[WeightSplit, int]]  # elements in one row of each such weight


@per_workload
def _sizes(workload: Workload, piece: Piece) -> _Sizes:
    sizes = _Sizes(Counter(), Counter())
    for weight in block_weights(workload.model, piece.block):
        if not (piece.borrowed and (weight.split is WeightSplit.VOCABULARY or piece.block.role == "embedding")):
            sizes.by_split[weight.split] += weight.size
            if not weight.routed:
                sizes.by_first_dimension[weight.split, weight.shape[0]] += weight.size // weight.shape[0]
    return sizes


def vocabulary_rows(workload: Workload, tp: Value) -> Value:
    multiple = workload.framework.vocabulary_multiple
    return ceil_div(workload.model.vocab_size, multiple * tp) * multiple


def piece_parameters(math: Arithmetic, workload: Workload, piece: Piece, axes: Axes) -> Parameters:
    sizes, by_first_dimension = _sizes(workload, piece)
    pads_shards = workload.framework.pads_shards
    dense = sizes[WeightSplit.REPLICATED] + ceil_div(sizes[WeightSplit.TENSOR], axes.tp)
    if sizes[WeightSplit.VOCABULARY]:
        dense = dense + vocabulary_rows(workload, axes.tp) * workload.model.hidden_size
    if pads_shards == "nothing":
        dense_shard, gathered = ceil_div(dense, axes.shard_size), dense
    else:
        dense_shard = sum(
            row * ceil_div(rows, axes.shard_size * (1 if split is WeightSplit.REPLICATED else axes.tp))
            for (split, rows), row in by_first_dimension.items()
        )
        gathered = dense_shard * axes.shard_size
    experts = workload.model.experts
    if not (experts and piece.block.moe):
        return Parameters(dense, 0, dense_shard, 0, gathered, dense)
    one = (
        ceil_div(sizes[WeightSplit.EXPERT] // experts.count, axes.etp) + sizes[WeightSplit.EXPERT_ONLY] // experts.count
    )
    local, shards = ceil_div(experts.count, axes.ep), axes.expert_shard_size(math)
    expert = local * one
    if pads_shards == "all":
        expert_shard = ceil_div(local, shards) * one
        return Parameters(dense, expert, dense_shard, expert_shard, gathered + expert_shard * shards, dense + one)
    return Parameters(dense, expert, dense_shard, ceil_div(expert, shards), gathered + expert, dense + one)
