"""Muon's Newton-Schulz iterations on one piece's matrices, and how the ranks share them."""

from collections import Counter
from typing import NamedTuple

from ..base.arithmetic import ceil_div
from ..graph.weights import Weight, WeightSplit
from ..hardware.kernels import Collective, Gemm, Kernel, Stream
from ..layout.axes import Mesh
from ..layout.placement import Group, Placement
from ..pipeline.shape import Piece
from ..workload.setup import Setup

ITERATIONS = 5
ELEMENT_BYTES = 2  # the iterations run in bf16
LAUNCHES_PER_MATRIX = 3 * ITERATIONS + 8  # with the momentum, the cast, the norm and the update


class Spread(NamedTuple):
    """For dense weights or for experts: the ranks that split a matrix, and those that ZeRO shards it over."""

    tensor: Group
    shards: Group


class Matrices(NamedTuple):
    """Some of one shape."""

    calls: list[tuple[Kernel, float]]  # for one of them, each with its repeats
    per_rank: float  # how many the mean rank takes
    exchanges: list[tuple[Collective, float]]  # for all of them


def spreads_of(placement: Placement) -> tuple[Spread, Spread]:
    return Spread(placement.layer.tp, placement.dense.shards), Spread(placement.layer.etp, placement.experts.shards)


def newton_schulz(rows: int, columns: int) -> list[tuple[Kernel, float]]:
    """With X the matrix laid wide, an iteration makes A = X X', B = b A + c A A, and a X + B X."""
    short, long = sorted((rows, columns))
    shapes = (short, short, long), (short, short, short), (short, long, short)
    # From the fp32 momentum: it is cast, normed and scaled, and the result is read for the update.
    around = Stream("copy", (4 + 5 * ELEMENT_BYTES) * rows * columns)
    return [*((Gemm("bf16", *shape), ITERATIONS) for shape in shapes), (around, 1)]


def piece_matrices(setup: Setup, piece: Piece, mesh: Mesh[int], spreads: tuple[Spread, Spread]) -> list[Matrices]:
    """Embeddings, the head and vectors stay with Adam."""
    weights = (weight for op in setup.graph(piece.block).ops for weight in op.weights) if piece.block.is_layer else ()
    alike = Counter(weight._replace(name="") for weight in weights if weight.matmul and not weight.frozen)
    return [_matrices(setup, weight, count, mesh.ep, spreads[weight.routed]) for weight, count in alike.items()]


def _matrices(setup: Setup, weight: Weight, count: int, ep: int, spread: Spread) -> Matrices:
    rows, columns = weight.shape[-2:]
    stacked = weight.size // (rows * columns)
    held = count * (ceil_div(stacked, ep) if weight.routed else stacked)
    split = weight.split in (WeightSplit.TENSOR, WeightSplit.EXPERT)
    tensor, shards = spread.tensor if split else Group(1, 1), spread.shards
    share, size, exchanges = held / shards.ranks, rows * columns, []
    match setup.framework.habits.muon:
        case "local":  # the longer side is taken to be the one that is split
            rows, columns = min(rows, columns), ceil_div(max(rows, columns), tensor.ranks)
        case "repeated" if tensor.ranks > 1:
            exchanges = [(tensor.collective("all_gather", 4 * size), share)]
        case "exchanged" if tensor.ranks * shards.ranks > 1:
            owners, share = tensor.joined(shards), share / tensor.ranks
            exchanges = [(owners.collective("all_to_all", ELEMENT_BYTES * size * share), 2.0)]
    return Matrices(newton_schulz(rows, columns), share, exchanges)
