"""A stage's memory as a linear function of its layers, read off the estimator's own terms.

A stage's peak is the largest of a few instants, each linear in its layers. This is the instant early in backward, so
it is never above the peak, and equals it wherever activations are what fills the GPU.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ....models.architecture.blocks import Block
from ....models.base.arithmetic import ARRAYS
from ....models.layout.axes import Axes
from ....models.memory.in_flight import Held, StagePieces, stage_pieces
from ....models.memory.saved import Rounds
from ....models.memory.stages import MemoryTerms
from ....models.pipeline.shape import UNLIMITED, Piece, Pipeline
from ....models.workload.workload import Workload
from .probe import Probe

MANY = 4096  # micro-batches in flight, so many that the activations decide which instant is the fullest


class Footprint(NamedTuple):
    """In bytes. The last axis of each array is the layout."""

    floor: np.ndarray  # by kind and stage: what a stage with layers of that kind needs beside them
    state: np.ndarray  # by kind: of a layer's weights, gradients and optimizer
    kept: np.ndarray  # by kind: of a layer's activations, for each micro-batch in flight
    kept_recomputed: np.ndarray
    held: np.ndarray  # by slot: the micro-batches in flight

    def of_layout(self, index: int) -> "Footprint":
        return Footprint._make(each[..., index] for each in self)


class Footprints:
    """Of one workload's layouts, in pipelines that all have several stages or all have one."""

    def __init__(self, workload: Workload, probes: list[Probe], axes: Axes[np.ndarray]):
        first = probes[0]
        pieces = Counter(dict.fromkeys((piece for probe in probes for piece in probe.pieces), 0))
        pp = min(first.pp, 2)
        self._workload, self._axes, self._kinds = workload, axes, list(first.kinds)
        stand_in = Probe(first.blocks, first.mtp_layers, "1f1b", pp, 1, (1,) * pp, (0,) * pp, [pieces] * pp)
        self._terms = MemoryTerms(ARRAYS, workload, stand_in, axes)
        self._terms.rounds = Rounds(UNLIMITED, pp)
        self._layers = layers = max(len(first.blocks.layers) // first.pp, 2 if first.pp > 1 else 1)
        self._floors: dict[frozenset[tuple[Piece, int]], np.ndarray] = {}

        def peaks(layers: int, in_flight: int) -> np.ndarray:
            return np.array([self._peak(Counter(), kind, layers, in_flight) for kind in self._kinds])

        # A term that levels off, as a bucket does, is met at the number of layers that a lone stage has.
        self._alone = peaks(layers, MANY)
        self._state = np.maximum(peaks(layers + 1, MANY) - self._alone, 0)
        self._kept = (peaks(layers, 2 * MANY) - self._alone) / MANY
        self._kept_recomputed = self._kept
        if any(first.recompute_layers):
            of = self._terms.pieces.of
            shares = [of[Piece(kind, True)].kept / np.maximum(of[Piece(kind)].kept, 1) for kind in self._kinds]
            self._kept_recomputed = self._kept * np.array(np.broadcast_arrays(*shares, axes.mesh.dp)[:-1])

    def of(self, probe: Probe, rows: np.ndarray) -> Footprint:
        floor = np.stack([self._floor(ends)[:, rows] for ends in probe.ends], axis=1)
        micro_batches = self._workload.candidate(ARRAYS, probe, self._axes).micro_batches
        held = in_flight(self._workload, probe, np.asarray(micro_batches)[rows], np.asarray(self._axes.mesh.ep)[rows])
        return Footprint(floor, self._state[:, rows], self._kept[:, rows], self._kept_recomputed[:, rows], held)

    def _floor(self, ends: Counter[Piece]) -> np.ndarray:
        if (key := frozenset(ends.items())) not in self._floors:
            peaks = [self._peak(ends, kind, self._layers, MANY) for kind in self._kinds] if ends else self._alone
            self._floors[key] = np.array(peaks) - self._layers * self._state - MANY * self._kept
        return self._floors[key]

    def _peak(self, ends: Counter[Piece], kind: Block, layers: int, in_flight: int) -> np.ndarray:
        """`in_flight` is the layers' micro-batches together. The terms are linear, so a count may be negative."""
        once, twice = Held(1, 1, 0, 0, 0), Held(2, 2, 0, 0, 0)
        held = StagePieces({(piece, once): count for piece, count in ends.items()})
        held[Piece(kind), once], held[Piece(kind), twice] = 2 * layers - in_flight, in_flight - layers
        return np.asarray(self._terms.stage(held, with_cached=False).peak)


def in_flight(workload: Workload, pipeline: Pipeline, micro_batches: np.ndarray, ep: np.ndarray) -> np.ndarray:
    """By slot and layout: the micro-batches that its layers hold when their stage is fullest, or fewer."""
    pairs = any(held.paired for _, held in stage_pieces(workload.setup, pipeline, 0))
    paired = np.arange(len(pipeline.chunk_of_slot)) % pipeline.slots_per_stage == 0
    held = np.array([slot.held for slot in pipeline.in_flight])[:, None] + pairs * paired[:, None] * (ep > 1)
    return np.minimum(held, np.maximum(micro_batches // pipeline.schedule.copies, 1))
