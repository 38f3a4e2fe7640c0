"""A pipeline before it is cut: its ends in place, and each kind of layer priced but dealt to no chunk."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ....models.architecture.blocks import Block, Blocks
from ....models.base.values import ScheduleName
from ....models.pipeline.shape import Piece, Pipeline

COMMON_SHARE = 0.1  # of the layers. Rarer kinds, such as a MoE model's first dense layers, are bounded more loosely


@dataclass(frozen=True, eq=False)
class Probe(Pipeline):
    """Its slots hold whatever `filled` says."""

    filled: list[Counter[Piece]]

    @property
    def contents(self) -> list[Counter[Piece]]:
        return self.filled

    @cached_property
    def kinds(self) -> Counter[Block]:
        """The model's layers, by kind."""
        return Counter(self.blocks.layers)

    @cached_property
    def layer_pieces(self) -> list[Piece]:
        """What a split deals out: each kind of layer, kept or recomputed."""
        return [piece for piece in self.pieces if piece.block.role == "layer"]

    @cached_property
    def common(self) -> list[Block]:
        least = min(COMMON_SHARE * len(self.blocks.layers), max(self.kinds.values()))
        return [kind for kind, count in self.kinds.items() if count >= least]

    @cached_property
    def common_kinds(self) -> list[int]:
        """In an array by kind."""
        return [list(self.kinds).index(kind) for kind in self.common]

    @cached_property
    def placed(self) -> int:
        """The common layers, in all copies of the model."""
        return sum(self.kinds[kind] for kind in self.common) * self.schedule.copies

    @cached_property
    def most_rare(self) -> np.ndarray:
        """By stage. Each chunk before its first holds a layer, but for the model's first chunk."""
        rare = [kind not in self.common for kind in self.blocks.layers]
        return np.array([sum(rare[max(stage - 1, 0) :]) for stage in range(self.pp)])

    @cached_property
    def running(self) -> dict[Block, list[int]]:
        """Of each kind: how many lie among the model's first 0, 1, 2 ... layers."""
        return {kind: [0, *accumulate(int(block == kind) for block in self.blocks.layers)] for kind in self.kinds}

    @cached_property
    def ends(self) -> list[Counter[Piece]]:
        """By stage: the pieces that no split moves."""
        return [sum((self.filled[slot] for slot in self.slots_of(stage)), Counter()) for stage in range(self.pp)]

    @cached_property
    def inner_slots(self) -> np.ndarray:
        """Whether each must hold a layer."""
        return np.array([0 < chunk < len(self.stage_layers) - 1 for chunk in self.chunk_of_slot])

    @cached_property
    def loaded(self) -> "Probe":
        """With every layer in the first chunk, for sums that are the same under any split."""
        filled = [Counter(content) for content in self.filled]
        for route in self.routes:
            filled[route[0]].update({Piece(kind): count for kind, count in self.kinds.items()})
        return Probe(*_shape(self), self.stage_layers, self.recompute_layers, filled)

    def rows_of(self, kinds: "list[Block] | Counter[Block]", recomputed: bool = False) -> list[int]:
        """In an array by piece."""
        return [self.pieces.index(Piece(kind, recomputed)) for kind in kinds]


def probe_of(shape: Pipeline, recomputes: bool) -> Probe:
    """Its chunks count as alike, so its `in_flight` is of the moment at which a stage has just warmed up."""
    chunks, ways = len(shape.stage_layers), (False, True) if recomputes else (False,)
    layers = dict.fromkeys((Piece(kind, way) for kind in dict.fromkeys(shape.blocks.layers) for way in ways), 0)
    hollow = Pipeline(*_shape(shape), (0,) * chunks, (0,) * shape.pp)
    filled = [Counter(layers | content) for content in hollow.contents]
    return Probe(*_shape(shape), (1,) * chunks, (int(recomputes),) * shape.pp, filled)


def _shape(pipeline: Pipeline) -> tuple[Blocks, int, ScheduleName, int, int]:
    return pipeline.blocks, pipeline.mtp_layers, pipeline.schedule_name, pipeline.pp, pipeline.vpp
