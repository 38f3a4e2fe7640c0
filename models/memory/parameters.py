"""How many of a piece's parameters one GPU computes with, and how many it owns under ZeRO."""

from collections import Counter
from typing import Generic, NamedTuple

from ..base.arithmetic import Arithmetic, N, Value, ceil_div
from ..graph.weights import WeightSplit
from ..layout.axes import Mesh, Sharding
from ..pipeline.shape import Piece
from ..workload.setup import Setup, per_setup


class Parameters(NamedTuple, Generic[N]):
    dense: Value[N]
    expert: Value[N]
    dense_shard: Value[N]
    expert_shard: Value[N]
    gathered: Value[N]  # dense and expert, with the shards' padding
    one_of_each: Value[N]  # the dense ones and a single expert

    @property
    def whole(self) -> Value[N]:
        return self.dense + self.expert

    @property
    def shard(self) -> Value[N]:
        return self.dense_shard + self.expert_shard


class _Sizes(NamedTuple):
    by_split: Counter[WeightSplit]
    by_first_dimension: Counter[tuple[WeightSplit, int]]  # elements in one row of each such weight


@per_setup
def _sizes(setup: Setup, piece: Piece) -> _Sizes:
    sizes = _Sizes(Counter(), Counter())
    for weight in piece.block.weights:
        if not (piece.borrowed and (weight.split is WeightSplit.VOCABULARY or piece.block.role == "embedding")):
            sizes.by_split[weight.split] += weight.size
            if not weight.routed:
                sizes.by_first_dimension[weight.split, weight.shape[0]] += weight.size // weight.shape[0]
    return sizes


def vocabulary_rows(setup: Setup, tp: Value[N]) -> Value[N]:
    multiple = setup.framework.vocabulary_multiple
    return ceil_div(setup.model.vocab_size, multiple * tp) * multiple


def piece_parameters(
    math: Arithmetic[N], setup: Setup, piece: Piece, mesh: Mesh[N], sharding: Sharding[N]
) -> Parameters[N]:
    sizes, by_first_dimension = _sizes(setup, piece)
    pads_shards = setup.framework.pads_shards
    dense = sizes[WeightSplit.REPLICATED] + ceil_div(sizes[WeightSplit.TENSOR], mesh.tp)
    if sizes[WeightSplit.VOCABULARY]:
        dense = dense + vocabulary_rows(setup, mesh.tp) * setup.model.hidden_size
    if pads_shards == "nothing":
        dense_shard, gathered = ceil_div(dense, sharding.shard_size), dense
    else:
        dense_shard = sum(
            row * ceil_div(rows, sharding.shard_size * (1 if split is WeightSplit.REPLICATED else mesh.tp))
            for (split, rows), row in by_first_dimension.items()
        )
        gathered = dense_shard * sharding.shard_size
    if not (routes := piece.block.routes):
        return Parameters(dense, 0, dense_shard, 0, gathered, dense)
    one = (
        ceil_div(sizes[WeightSplit.EXPERT] // routes.experts, mesh.etp)
        + sizes[WeightSplit.EXPERT_ONLY] // routes.experts
    )
    local, shards = ceil_div(routes.experts, mesh.ep), sharding.expert_shard_size(math, mesh)
    expert = local * one
    if pads_shards == "all":
        expert_shard = ceil_div(local, shards) * one
        return Parameters(dense, expert, dense_shard, expert_shard, gathered + expert_shard * shards, dense + one)
    return Parameters(dense, expert, dense_shard, ceil_div(expert, shards), gathered + expert, dense + one)
