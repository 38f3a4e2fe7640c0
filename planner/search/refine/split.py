"""CP-SAT's variables for one layout: the layers of each chunk, those that are recomputed, and each stage's memory."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from ....models.architecture.blocks import Block
from ....models.base.arithmetic import ceil_div
from ....models.base.values import MIB
from ....models.pipeline.shape import Piece, Pipeline
from .cutting import Cutting
from .footprints import in_flight
from .recipes import Recomputing

LEAST_REACH = 4  # layers that the edge of a chunk may move; more where chunks are larger


class _Place(NamedTuple):
    """Between two of the model's layers."""

    layers_before: Any
    least: int
    most: int


class SplitModel:
    """A chunk is a range of the model's layers, and a slot recomputes the first few of its chunk's."""

    def __init__(self, cutting: Cutting, *, every_split: bool):
        """Without `every_split`, each edge stays near where equal counts or equal times would put it."""
        self.cutting, self.model, self._every_split = cutting, cp_model.CpModel(), every_split
        start, probe = cutting.start, cutting.probe
        self._blocks, self._kinds = start.blocks.layers, [kind for kind, _ in probe.kinds.most_common()]
        self.pieces = probe.layer_pieces
        self.sizes, edges = self._chunks()
        self.recomputed = self._recomputed_layers()

        before = list(map(self._rare_layers_before, edges))
        self.counts: list[list[Any]] = []  # by slot and piece
        for chunk, recomputed in zip(start.chunk_of_slot, self.recomputed, strict=True):
            edge, kept_from = edges[chunk], before[chunk]
            if cutting.recipe.recomputing is not Recomputing.NONE:
                kept_from = self._rare_layers_before(
                    _Place(edge.layers_before + recomputed, edge.least, edges[chunk + 1].most)
                )
            counts = self._pieces(before[chunk], kept_from, recomputed, True)
            counts |= self._pieces(kept_from, before[chunk + 1], self.sizes[chunk] - recomputed, False)
            self.counts.append([counts[piece] for piece in self.pieces])

    def total(self, each: np.ndarray, slots: Sequence[int] | None = None) -> Any:
        """`each` is by slot and piece, and is rounded down."""
        slots = range(len(self.counts)) if slots is None else slots
        factors = np.floor(each).astype(np.int64).tolist()
        terms = [
            pair
            for slot, row in zip(slots, factors, strict=True)
            for pair in zip(self.counts[slot], row, strict=True)
            if pair[1]
        ]
        return cp_model.LinearExpr.weighted_sum([count for count, _ in terms], [factor for _, factor in terms])

    def limit_memory(self) -> None:
        """Of every stage, by its footprint."""
        cutting, footprint = self.cutting, self.cutting.footprint
        assert footprint
        kinds = cutting.probe.kinds if self._every_split else cutting.probe.common
        moments = [footprint.held] if self._every_split else [footprint.held, self._held(cutting.start)]
        for stage in range(cutting.start.pp):
            slots = cutting.start.slots_of(stage)
            for held in {tuple(moment[slots].tolist()) for moment in moments}:
                self._limit(slots, cutting.layer_bytes(np.array(held)), cutting.room_bytes(stage, kinds))

    def tighten_memory(self, split: Pipeline, stage: int, excess_bytes: int) -> None:
        """Where the split's stage peaks at another instant than the footprint's. The new limit is exact there."""
        slots = split.slots_of(stage)
        each = np.floor(self.cutting.layer_bytes(self._held(split)[slots]) / MIB) * MIB
        self._limit(slots, each, (each * self.cutting.counts_of(split)[slots]).sum() - max(excess_bytes, MIB))

    def split_in(self, solution: cp_model.CpSolver | cp_model.CpSolverSolutionCallback) -> Pipeline:
        start = self.cutting.start
        recomputed = start.by_stage(np.array(list(map(solution.value, self.recomputed)))).sum(axis=-1)
        return self.cutting.with_split(tuple(map(solution.value, self.sizes)), tuple(recomputed.tolist()))

    def new_count(self, value: Any = None) -> Any:
        count = self.model.new_int_var(0, 2 * len(self._blocks), "")
        if value is not None:
            self.model.add(count == value)
        return count

    def _limit(self, slots: range, each_bytes: np.ndarray, room_bytes: float) -> None:
        self.model.add(self.total(each_bytes / MIB, slots) <= int(room_bytes // MIB))

    def _held(self, split: Pipeline) -> np.ndarray:
        cutting = self.cutting
        micro_batches = cutting.costs.flush_micro_batches
        return in_flight(cutting.workload, split, micro_batches, np.array([cutting.axes.mesh.ep]))[:, 0]

    def _chunks(self) -> tuple[list[Any], list[_Place]]:
        """Their sizes and edges. Only the end chunks may be empty."""
        model, sizes, layers = self.model, self.cutting.start.stage_layers, len(self._blocks)
        edges = [_Place(edge, edge, edge) for edge in accumulate(sizes, initial=0)]
        if self.cutting.space.pins.stage_layers or len(sizes) == 1:
            return list(sizes), edges
        by_time, mean, chunks = self._edges_of_equal_time(), ceil_div(layers, len(sizes)), len(sizes)
        reach, largest = max(LEAST_REACH, mean), max(mean, *(end - begin for begin, end in pairwise(by_time)))
        reach, largest = (layers, layers) if self._every_split else (reach, largest + ceil_div(largest, 2))
        allowed = self.cutting.grid.freedom.edges
        for number, edge in enumerate(edges[1:-1], start=1):
            low, high = sorted((edge.least, by_time[number]))
            least, most = max(low - reach, number - 1), min(high + reach, layers - (chunks - 1 - number))
            values = allowed[bisect_left(allowed, least) : bisect_left(allowed, most + 1)]
            if not values:
                model.add(False)
            variable = model.new_int_var_from_domain(cp_model.Domain.from_values(values or [least]), "")
            edges[number] = _Place(variable, least, most)
        variables = []
        for chunk, (begin, end) in enumerate(pairwise(edges)):
            variables.append(model.new_int_var(int(0 < chunk < chunks - 1), largest, ""))
            model.add(begin.layers_before + variables[-1] == end.layers_before)
        return variables, edges

    def _edges_of_equal_time(self) -> list[int]:
        sizes, probe = self.cutting.start.stage_layers, self.cutting.probe
        if len(self._kinds) == 1:
            return list(accumulate(sizes, initial=0))
        kind_s = dict(zip(probe.kinds, self.cutting.piece_s[probe.rows_of(probe.kinds)].tolist(), strict=True))
        elapsed = list(accumulate(map(kind_s.__getitem__, self._blocks), initial=0.0))
        inner = (bisect_left(elapsed, elapsed[-1] * chunk / len(sizes)) for chunk in range(1, len(sizes)))
        return [0, *inner, len(self._blocks)]

    def _recomputed_layers(self) -> list[Any]:
        """By slot. A stage deals its count to its chunks in turn, as `Pipeline.contents` does."""
        start, model, recomputing = self.cutting.start, self.model, self.cutting.recipe.recomputing
        if recomputing is Recomputing.NONE:
            return [0] * len(start.chunk_of_slot)
        recomputed, shared = [self.new_count() for _ in start.chunk_of_slot], self.new_count()
        model.add_max_equality(shared, recomputed)
        for stage in range(start.pp):
            slots = sorted(start.slots_of(stage), key=start.chunk_of_slot.__getitem__)
            depths = [shared] * len(slots)
            if recomputing is Recomputing.FREE:
                depths = [self.new_count() for _ in slots]
                for earlier, later in pairwise(depths):
                    model.add(earlier >= later)
                model.add(depths[0] <= depths[-1] + 1)
                model.add_max_equality(depths[0], [recomputed[slot] for slot in slots])
            for slot, depth in zip(slots, depths, strict=True):
                model.add_min_equality(recomputed[slot], [depth, self.sizes[start.chunk_of_slot[slot]]])
        model.add(shared >= 1)
        for stage, count in enumerate(self.cutting.space.pins.recompute_layers or ()):
            model.add(sum(recomputed[slot] for slot in start.slots_of(stage)) == count)
        return recomputed

    def _pieces(
        self, begin: dict[Block, Any], end: dict[Block, Any], layers: Any, recomputed: bool
    ) -> dict[Piece, Any]:
        """Of the `layers` between two places."""
        rare = {Piece(kind, recomputed): end[kind] - begin[kind] for kind in begin}
        counts = rare | {Piece(self._kinds[0], recomputed): layers - sum(rare.values())}
        if all(isinstance(count, int) for count in rare.values()):
            return counts
        return {piece: self.new_count(count) for piece, count in counts.items()}

    def _rare_layers_before(self, place: _Place) -> dict[Block, Any]:
        """Of each kind but the commonest, such as the dense layers of a MoE model."""
        counts: dict[Block, Any] = {}
        for kind in self._kinds[1:]:
            running = self.cutting.probe.running[kind][place.least : place.most + 1]
            counts[kind] = running[0]
            if running[-1] > running[0]:
                counts[kind] = self.model.new_int_var(running[0], running[-1], "")
                self.model.add_element(self.new_count(place.layers_before - place.least), running, counts[kind])
        return counts


def split_solver(work_limit: float) -> cp_model.CpSolver:
    """The limit is in CP-SAT's deterministic seconds, so that a busy machine gives the same plan."""
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    parameters.num_workers, parameters.catch_sigint_signal = 1, False
    parameters.max_deterministic_time = work_limit
    parameters.symmetry_level, parameters.cp_model_probing_level, parameters.max_presolve_iterations = 0, 0, 1
    return solver
