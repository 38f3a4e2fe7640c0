"""The points in a block's backward pass at which memory may peak."""

from typing import NamedTuple

from ..architecture.blocks import Block
from ..graph.ops import Linear
from ..graph.tensors import Footprint, Tensor, footprint
from ..workload.setup import Setup, per_setup

WEIGHT_FRACTION_UNIT = 64


class BackwardPoint(NamedTuple):
    saved: Footprint  # not yet freed
    gradients: Footprint
    weight_gradient_64ths: int  # how much of the block's weight gradient exists by then


@per_setup
def backward_points(setup: Setup, block: Block) -> list[BackwardPoint]:
    """One for each op with scratch, less those that another exceeds in every respect."""
    graph = setup.graph(block)
    weights = [op.work.size if isinstance(op.work, Linear) and not op.work.frozen else 0 for op in graph.ops]
    total = ahead = max(sum(weights), 1)
    saved: list[Tensor] = []
    kept: list[tuple[Footprint, BackwardPoint]] = []

    def covers(larger: tuple[Footprint, BackwardPoint], smaller: tuple[Footprint, BackwardPoint]) -> bool:
        (larger_sizes, one), (smaller_sizes, other) = larger, smaller
        return one.weight_gradient_64ths >= other.weight_gradient_64ths and larger_sizes >= smaller_sizes

    for op, weight in zip(graph.ops, weights, strict=True):
        saved += op.saved
        if op.scratch or op is graph.ops[-1]:
            gradients, made = [graph.input, *op.scratch], -(-WEIGHT_FRACTION_UNIT * ahead // total)
            new = footprint(saved + gradients), BackwardPoint(footprint(saved), footprint(gradients), made)
            kept = [old for old in kept if not covers(new, old)]
            if not any(covers(old, new) for old in kept):
                kept.append(new)
        ahead -= weight
    return [point for _, point in kept]
