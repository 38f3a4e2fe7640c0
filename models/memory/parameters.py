"""How many of a piece's parameters one GPU computes with, and how many it owns under ZeRO."""

from collections import Counter
from collections.abc import Iterator
from typing import Generic, NamedTuple, get_args

from ..base.arithmetic import Arithmetic, N, Value, ceil_div
from ..frameworks.state import Kind
from ..graph.ops import Linear
from ..graph.weights import Weight, WeightSplit
from ..layout.axes import Mesh, Sharding
from ..pipeline.shape import Piece
from ..workload.setup import Setup, per_setup

Kinds = frozenset[Kind]
ALL: Kinds = frozenset(get_args(Kind))
TRAINED: Kinds = frozenset({"other", "matrices"})
FROZEN = ALL - TRAINED
MATRICES: Kinds = frozenset({"matrices"})  # trained ones
FROZEN_MATRICES: Kinds = frozenset({"frozen_matrices"})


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
    largest: dict[WeightSplit, int]


def _kind(piece: Piece, weight: Weight) -> Kind:
    if weight.matmul and piece.block.is_layer:
        return "frozen_matrices" if weight.frozen else "matrices"
    return "frozen_other" if weight.frozen else "other"


def _weights(setup: Setup, piece: Piece, kinds: Kinds) -> Iterator[Weight]:
    for weight in (weight for op in setup.graph(piece.block).ops for weight in op.weights):
        borrowed = piece.borrowed and (weight.split is WeightSplit.VOCABULARY or piece.block.role == "embedding")
        if not borrowed and _kind(piece, weight) in kinds:
            yield weight


@per_setup
def kinds_of(setup: Setup, piece: Piece) -> Kinds:
    return frozenset(_kind(piece, weight) for weight in _weights(setup, piece, ALL))


@per_setup
def _sizes(setup: Setup, piece: Piece, kinds: Kinds) -> _Sizes:
    sizes = _Sizes(Counter(), Counter(), {})
    for weight in _weights(setup, piece, kinds):
        sizes.by_split[weight.split] += weight.size
        sizes.largest[weight.split] = max(weight.size, sizes.largest.get(weight.split, 0))
        if not weight.routed:
            sizes.by_first_dimension[weight.split, weight.shape[0]] += weight.size // weight.shape[0]
    return sizes


def vocabulary_rows(setup: Setup, tp: Value[N]) -> Value[N]:
    multiple = setup.framework.vocabulary_multiple
    return ceil_div(setup.model.vocab_size, multiple * tp) * multiple


def piece_parameters(
    math: Arithmetic[N], setup: Setup, piece: Piece, mesh: Mesh[N], sharding: Sharding[N], kinds: Kinds = ALL
) -> Parameters[N]:
    sizes, by_first_dimension, _ = _sizes(setup, piece, kinds)
    if not sizes:
        return Parameters(0, 0, 0, 0, 0, 0)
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
    routes = piece.block.routes
    if not (routes and sizes[WeightSplit.EXPERT] + sizes[WeightSplit.EXPERT_ONLY]):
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


def largest_weight(math: Arithmetic[N], setup: Setup, piece: Piece, mesh: Mesh[N], kinds: Kinds) -> Value[N]:
    """One rank's elements of it. All its experts' matrices of one name are one weight."""
    ranks = {WeightSplit.REPLICATED: 1, WeightSplit.EXPERT: mesh.ep * mesh.etp, WeightSplit.EXPERT_ONLY: mesh.ep}
    largest = _sizes(setup, piece, kinds).largest
    return math.maximum(0, *(ceil_div(size, ranks.get(split, mesh.tp)) for split, size in largest.items()))


def largest_matrix(math: Arithmetic[N], setup: Setup, piece: Piece, mesh: Mesh[N], routed: bool) -> Value[N]:
    """One rank's elements of the largest trained matrix, of a single expert or outside the experts."""
    sizes: list[Value[N]] = [0]
    for op in setup.graph(piece.block).ops if piece.block.is_layer else ():
        if isinstance(work := op.work, Linear) and not work.frozen and bool(work.routes) == routed:
            ranks = 1 if work.split == "none" else mesh.etp if routed else mesh.tp
            sizes.append(ceil_div(work.inputs * work.outputs, ranks))
    return math.maximum(*sizes)


@per_setup
def model_parameters(setup: Setup, kinds: Kinds) -> int:
    """In the whole model as the framework trains it, without padding. A tied matrix counts once."""
    blocks, tied = setup.blocks, setup.model.tied_embeddings
    pieces = Counter([Piece(blocks.embedding), *map(Piece, blocks.layers), Piece(blocks.head, borrowed=tied)])
    pieces.update([Piece(blocks.mtp), Piece(blocks.head, borrowed=True)] * setup.mtp_layers)
    return sum(count * _sizes(setup, piece, kinds).by_split.total() for piece, count in pieces.items())
