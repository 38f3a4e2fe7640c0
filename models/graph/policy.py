"""Recompute: for each module of a layer, whether it keeps its saved tensors or runs again in backward."""

from typing import NamedTuple, get_args

from .ops import NO_LAUNCHES, CoreAttention, Graph, Linear, Module
from .tensors import Footprint, footprint

ALL_MODULES: frozenset[Module] = frozenset(get_args(Module))


class Policy(NamedTuple):
    replayed: frozenset[Module] = frozenset()
    # Replayed modules whose attention and matmuls keep their results instead. Communication is then spared as well.
    spared: frozenset[Module] = frozenset()
    spares_every_nth_matmul: int = 1

    @property
    def checkpoints(self) -> bool:
        """Whether the replay starts from the layer's input."""
        return self.replayed == ALL_MODULES


KEEP_ALL = Policy()
REPLAY_ALL = Policy(ALL_MODULES)


class Retention(NamedTuple):
    """A policy, applied to one graph."""

    kept: Footprint
    replayed: frozenset[int]  # indices of the ops whose forward runs again


def retention(graph: Graph, policy: Policy) -> Retention:
    spared = _spared_ops(graph, policy) if policy.spared else set()
    kept = [tensor for op in graph.ops if op.module not in policy.replayed for tensor in op.saved]
    kept += [output for index in spared if (output := graph.ops[index].output)] + [graph.input] * policy.checkpoints
    replayed = frozenset(index for index, op in enumerate(graph.ops) if op.module in policy.replayed)
    return Retention(footprint(kept), replayed - spared)


def _spared_ops(graph: Graph, policy: Policy) -> set[int]:
    def indices(kind: type) -> list[int]:
        return [index for index, op in enumerate(graph.ops) if isinstance(op.work, kind) and op.module in policy.spared]

    exchanges = [index for index, op in enumerate(graph.ops) if op.launches == NO_LAUNCHES]
    return {*indices(CoreAttention), *indices(Linear)[:: policy.spares_every_nth_matmul], *exchanges}
