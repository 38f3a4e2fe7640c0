"""One layout, all but its split: what its layers cost, and what a given split of them comes to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from ....models.architecture.blocks import Block
from ....models.base.arithmetic import SCALARS
from ....models.costs.step import StepCosts
from ....models.layout.axes import Axes, RecomputeMode
from ....models.memory.in_flight import heaviest_stages, stage_pieces
from ....models.memory.stages import MemoryTerms
from ....models.pipeline.shape import Pipeline
from ....models.workload.workload import Workload
from ..solve import host_rules
from ..space import Space
from .footprints import Footprint
from .grid import Grid
from .levelled import Splits
from .probe import Probe
from .recipes import Recipe
from .relaxed import Relaxation


@dataclass(frozen=True, eq=False)
class Cutting:
    grid: Grid
    recipe: Recipe
    start: Pipeline  # the balanced split, or the pinned one
    probe: Probe
    axes: Axes[int]
    limit_bytes: int
    footprint: Footprint | None  # None where there is nothing to cut
    levelled: Splits | None
    least_s: float  # a bound on its step under any split

    @property
    def space(self) -> Space:
        return self.recipe.software.space

    @property
    def workload(self) -> Workload:
        return self.space.workload

    @cached_property
    def costs(self) -> StepCosts:
        """Of the probe."""
        return StepCosts(self.recipe.software.prices, self.probe, [self.axes])

    @cached_property
    def relaxation(self) -> Relaxation:
        return Relaxation(self.costs, self.probe, alike=False)

    @cached_property
    def piece_s(self) -> np.ndarray:
        """By the probe's piece: all passes of one micro-batch."""
        return (self.costs.pieces.pass_s.sum(axis=0) + self.costs.pieces.weight_gradient_s)[:, 0]

    @cached_property
    def plain(self) -> list[tuple[float, Pipeline]]:
        """The balanced split and the levelled one, with their steps' times. They need not fit."""
        assert self.levelled
        recomputed = (
            self.space.pins.recompute_layers or self.start.by_stage(self.levelled.recomputed).sum(axis=-1).tolist()
        )
        levelled = self.with_split(tuple(self.levelled.sizes.tolist()), tuple(recomputed))
        splits = [self.start] if is_same_split(levelled, self.start) else [self.start, levelled]
        if any(levelled.recompute_layers) and not any(self.start.recompute_layers):
            splits = [levelled]
        return [(self.step_s(split), split) for split in splits]

    @property
    def plain_s(self) -> float:
        return min(step_s for step_s, _ in self.plain)

    def with_split(self, stage_layers: tuple[int, ...], recompute_layers: tuple[int, ...]) -> Pipeline:
        return replace(self.start, stage_layers=stage_layers, recompute_layers=recompute_layers)

    def step_s(self, split: Pipeline) -> float:
        return StepCosts(self.recipe.software.prices, split, [self.axes]).simulate(0)[0]

    def peak_bytes(self, split: Pipeline) -> int:
        terms = self._terms(split)
        return max(terms.stage(held).peak for held in heaviest_stages(self.workload.setup, split))

    def stage_bytes(self, split: Pipeline) -> list[int]:
        terms = self._terms(split)
        return [terms.stage(stage_pieces(self.workload.setup, split, stage)).peak for stage in range(split.pp)]

    def counts_of(self, split: Pipeline) -> np.ndarray:
        """By slot and layer piece, as are the next two."""
        return np.array([[held[piece] for piece in self.probe.layer_pieces] for held in split.contents], dtype=float)

    def most_layers(self) -> np.ndarray:
        """Under any split. Each inner chunk before and after a slot's holds a layer."""
        probe, chunks = self.probe, np.array(self.probe.chunk_of_slot)
        running = np.array([probe.running[piece.block] for piece in probe.layer_pieces])
        before, after = np.maximum([chunks - 1, len(probe.stage_layers) - 2 - chunks], 0)
        return (running[:, -1 - after] - running[:, before]).T

    def layer_bytes(self, held: np.ndarray) -> np.ndarray:
        """Of one layer, with `held` micro-batches in flight in each slot."""
        footprint, kinds, pieces = self.footprint, list(self.probe.kinds), self.probe.layer_pieces
        assert footprint
        rows, recomputed = [kinds.index(piece.block) for piece in pieces], [piece.recomputed for piece in pieces]
        kept = np.where(recomputed, footprint.kept_recomputed[rows], footprint.kept[rows])
        return footprint.state[rows] + held[:, None] * kept

    def room_bytes(self, stage: int, kinds: Iterable[Block]) -> float:
        """For the layers of a stage that holds at least one of those kinds."""
        assert self.footprint
        floors = dict(zip(self.probe.kinds, self.footprint.floor[:, stage].tolist(), strict=True))
        return max(self.limit_bytes - min(floors[kind] for kind in kinds), 0)

    def is_offered(self, split: Pipeline) -> bool:
        """It launches, what it offloads fits its hosts, and it is not full recompute by another name."""
        spare = [split.layers_of(stage) - count for stage, count in enumerate(split.recompute_layers)]
        if min(spare) < 0 or not (
            any(spare) or self.space.pins.recompute_layers or RecomputeMode.full not in self.grid.ways
        ):
            return False
        if not all(rule.holds for rule in self.space.rules(SCALARS, split, self.axes)):
            return False
        return all(rule.holds for rule in host_rules(self.space, split, cast("Axes[Any]", self.axes)))

    def _terms(self, split: Pipeline) -> MemoryTerms[int]:
        return MemoryTerms(SCALARS, self.workload, split, self.axes)


def is_same_split(one: Pipeline, other: Pipeline) -> bool:
    return (one.stage_layers, one.recompute_layers) == (other.stage_layers, other.recompute_layers)
