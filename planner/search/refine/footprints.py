"""A stage's memory as a linear function of its layers, read off the estimator's own terms.

A stage's peak is the largest of a few instants, each linear in its layers. This is the instant early in backward, so
it is never above the peak, and equals it wherever activations are what fills the GPU.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import ARRAYS
from ....models.memory.in_flight import Held, StagePieces, holds_a_pair
from ....models.memory.saved import Rounds
from ....models.memory.stages import MemoryTerms
from ....models.pipeline.shape import UNLIMITED, Piece, Pipeline
from ....models.workload.workload import Workload
from .grid import Grid
from .probe import Probe
from .recipes import Recipe

MANY = 4096  # micro-batches in flight, so many that the activations decide which instant is the fullest
_ONCE, _TWICE = Held(1, 1, 0, 0, 0), Held(2, 2, 0, 0, 0)
_Ends = frozenset[tuple[Piece, int]]  # a stage's pieces other than its layers


class Footprint(NamedTuple):
    """In bytes. The last axis of each array is the layout."""

    floor: np.ndarray  # by kind and stage: what a stage with layers of that kind needs beside them
    state: np.ndarray  # by kind: of a layer's weights, gradients and optimizer
    kept: np.ndarray  # by kind: of a layer's activations, for each micro-batch in flight
    kept_recomputed: np.ndarray
    held: np.ndarray  # by slot: the micro-batches in flight

    def of_layout(self, index: int | np.ndarray) -> "Footprint":
        return Footprint._make(each[..., index] for each in self)


class Footprints:
    """Over a grid's bases, for all the recipes that have this one's `memory_key`. They are measured as needed."""

    def __init__(self, grid: Grid, recipe: Recipe):
        self._grid, self._recipe, self._workload = grid, recipe, recipe.software.space.workload
        self._probes = [grid.probe(shape, grid.ways[recipe.mode][-1]) for shape in range(len(grid.shapes))]
        self._measured = np.zeros(grid.base_of.max() + 1, dtype=bool)
        self._shape = len(self._probes[0].kinds), len(self._measured)
        self._slopes = np.empty((3, *self._shape))  # state, kept and kept_recomputed
        self._floors = defaultdict[_Ends, np.ndarray](lambda: np.empty(self._shape))
        self._bare = defaultdict[_Ends, np.ndarray](lambda: np.zeros(len(self._measured)))  # the peak with no layer

    def of(self, recipe: Recipe, probe: Probe, rows: np.ndarray) -> Footprint:
        bases, columns, workload = self._grid.base_of[rows], self._grid.columns, recipe.software.space.workload
        state, kept, kept_recomputed = self._slopes[..., bases]
        floor = np.repeat(self._floors[frozenset()][:, None, bases], probe.pp, axis=1)
        ends = {stage: frozenset(probe.ends[stage].items()) for stage in (0, probe.pp - 1)}
        for stage, pieces in ends.items():
            floor[:, stage] = self._floors[pieces][:, bases]
        # Where the logits alone are too large, no split helps: every stage is then given as full.
        bare = np.maximum(*(self._bare[ends[stage]][bases] for stage in (0, probe.pp - 1)))
        floor = np.where(bare > self._grid.space.memory_limit_bytes, np.maximum(floor, bare), floor)
        held = in_flight(workload, probe, self._grid.micro_batches[rows], columns["ep"][rows])
        return Footprint(floor, state, kept, kept_recomputed if any(probe.recompute_layers) else kept, held)

    def measure(self, rows: np.ndarray) -> None:
        grid = self._grid
        rows = rows[np.unique(grid.base_of[rows], return_index=True)[1]]
        rows = rows[~self._measured[grid.base_of[rows]]]
        self._measured[grid.base_of[rows]] = True
        for pp, own in ((1, rows[grid.pp[rows] == 1]), (2, rows[grid.pp[rows] > 1])):
            if len(own):
                self._measure(own, [probe for probe in self._probes if min(probe.pp, 2) == pp], pp)

    def _measure(self, rows: np.ndarray, probes: list[Probe], pp: int) -> None:
        """Terms tell a lone stage from several, but are otherwise the same for every shape."""
        first, bases, kinds = probes[0], self._grid.base_of[rows], list(probes[0].kinds)
        pieces = Counter(dict.fromkeys((piece for probe in probes for piece in probe.pieces), 0))
        stand_in = Probe(first.blocks, first.mtp_layers, "1f1b", pp, 1, (1,) * pp, (0,) * pp, [pieces] * pp)
        terms = MemoryTerms(ARRAYS, self._workload, stand_in, self._grid.axes(rows, self._recipe.mode))
        terms.rounds = Rounds(UNLIMITED, pp)
        # A term that levels off, as a bucket does, is met at the number of layers that a lone stage has.
        layers = max(len(first.blocks.layers) // pp, pp)

        def peaks(ends: _Ends, layers: int, in_flight: int) -> np.ndarray:
            """`in_flight` is the layers' micro-batches together. The terms are linear, so a count may be negative."""
            held = _held_once(ends)
            counts = (
                {(Piece(kind), _ONCE): 2 * layers - in_flight, (Piece(kind), _TWICE): in_flight - layers}
                for kind in kinds
            )
            return np.array([terms.stage(StagePieces({**held, **each}), with_cached=False).peak for each in counts])

        alone = peaks(frozenset(), layers, MANY)
        state = np.maximum(peaks(frozenset(), layers + 1, MANY) - alone, 0)
        kept = kept_recomputed = (peaks(frozenset(), layers, 2 * MANY) - alone) / MANY
        if any(first.recompute_layers):
            of = terms.pieces.of
            shares = [of[Piece(kind, True)].kept / np.maximum(of[Piece(kind)].kept, 1) for kind in kinds]
            kept_recomputed = kept * np.array(np.broadcast_arrays(*shares, bases)[:-1])
        self._slopes[..., bases] = state, kept, kept_recomputed
        for ends in {frozenset(), *(frozenset(probe.ends[stage].items()) for probe in probes for stage in (0, -1))}:
            self._floors[ends][:, bases] = (peaks(ends, layers, MANY) if ends else alone) - layers * state - MANY * kept
            if ends:
                self._bare[ends][bases] = terms.stage(_held_once(ends), with_cached=False).peak


def _held_once(ends: _Ends) -> StagePieces:
    return StagePieces({(piece, _ONCE): count for piece, count in ends})


def in_flight(workload: Workload, pipeline: Pipeline, micro_batches: np.ndarray, ep: np.ndarray) -> np.ndarray:
    """By slot and layout: the micro-batches that its layers hold when their stage is fullest, or fewer."""
    held = np.array([slot.held for slot in pipeline.in_flight])[:, None] + np.zeros(len(ep), dtype=np.int64)
    if holds_a_pair(workload.setup, pipeline):
        held[:: pipeline.slots_per_stage] += ep > 1
    return np.minimum(held, np.maximum(micro_batches // pipeline.schedule.copies, 1))
