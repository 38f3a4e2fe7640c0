"""What a block keeps between forward and backward, and what it runs again instead."""

from collections.abc import Collection
from typing import NamedTuple

from .ops import BlockGraph, Footprint, Linear, Module, Tensor, footprint

WEIGHT_FRACTION_UNIT = 64


class Retention(NamedTuple):
    kept: Footprint
    replayed: frozenset[int]  # indices of the ops whose forward runs again


class BackwardPoint(NamedTuple):
    """A moment in a block's backward pass at which memory may peak."""

    saved: Footprint  # not yet freed
    gradients: Footprint
    weight_gradient_64ths: int  # how much of the block's weight gradient exists by then


def keep_everything(graph: BlockGraph) -> Retention:
    return replay_modules(graph, ())


def keep_input(graph: BlockGraph) -> Retention:
    return Retention(footprint([graph.input]), frozenset(range(len(graph.ops))))


def replay_modules(graph: BlockGraph, modules: Collection[Module]) -> Retention:
    kept = [tensor for op in graph.ops if op.module not in modules for tensor in op.saved]
    return Retention(footprint(kept), frozenset(index for index, op in enumerate(graph.ops) if op.module in modules))


def keep_outputs(graph: BlockGraph, indices: Collection[int]) -> Retention:
    """Checkpoint the block, but spare the chosen ops, and all communication, by keeping their results."""
    kept = [graph.input, *(output for index in indices if (output := graph.ops[index].output))]
    spared = {*indices, *(index for index, op in enumerate(graph.ops) if op.launches == (0, 0))}
    return Retention(footprint(kept), frozenset(range(len(graph.ops))) - spared)


def backward_points(graph: BlockGraph, experts: int) -> list[BackwardPoint]:
    """Walk backward through the ops, and drop each moment that another exceeds in every respect."""
    weights = [
        op.work.inputs * op.work.outputs * (experts if op.work.routed else 1) if isinstance(op.work, Linear) else 0
        for op in graph.ops
    ]
    total = ahead = max(sum(weights), 1)
    saved: list[Tensor] = []
    candidates: list[tuple[tuple[int, ...], BackwardPoint]] = []
    for op, weight in zip(graph.ops, weights, strict=True):
        saved += op.saved
        if op.scratch or op is graph.ops[-1]:
            made = -(-WEIGHT_FRACTION_UNIT * ahead // total)
            point = BackwardPoint(footprint(saved), footprint([graph.input, *op.scratch]), made)
            sizes = (*map(int.__add__, point.saved, point.gradients), made)
            candidates = [old for old in candidates if not all(map(int.__le__, old[0], sizes))]
            if not any(all(map(int.__le__, sizes, old[0])) for old in candidates):
                candidates.append((sizes, point))
        ahead -= weight
    return [point for _, point in candidates]
