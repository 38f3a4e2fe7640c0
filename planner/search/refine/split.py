"""CP-SAT deals layers to chunks, and picks those to recompute, so that the step is shortest and every stage fits."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ortools.sat.python import cp_model

from ....models.architecture.blocks import Block
from ....models.base.arithmetic import ceil_div
from ....models.base.values import MIB
from ....models.jobs.job import LayoutPins
from ....models.pipeline.shape import Piece, Pipeline
from ....models.pipeline.timeline import micro_batches_by_slot
from .slopes import PieceSeconds

TIME_UNITS = 10**6  # in a mean stage's work
UNEVENNESS_COST = 2000  # of a moved layer: chunks of unlike size wait for each other, also on stages of like work
RELATIVE_GAP = 0.001
WORK_LIMIT = 0.03  # in CP-SAT's deterministic seconds, so that a busy machine gives the same plan
LEAST_REACH = 4  # layers that the edge of a chunk may move; more where chunks are larger


class Recomputing(Enum):
    """Which counts of recomputed layers may be chosen."""

    NONE = "none"
    ALIKE = "one count for every chunk"
    FREE = "one count for each stage"


class _Place(NamedTuple):
    """Between two of the model's layers."""

    layers_before: Any
    least: int
    most: int


class SplitModel:
    """A chunk is a range of the model's layers, and a slot recomputes the first few of its chunk's."""

    def __init__(
        self, start: Pipeline, pins: LayoutPins, recomputing: Recomputing, seconds: Mapping[Piece, PieceSeconds]
    ):
        self._seconds = seconds
        self._start, self._model, self._blocks = start, cp_model.CpModel(), start.blocks.layers
        self._kinds = [block for block, _ in Counter(self._blocks).most_common()]
        self._sizes, edges = self._chunks(movable=not pins.stage_layers and start.pp > 1)
        self._recomputed = self._recomputed_layers(recomputing)
        for stage, count in enumerate(pins.recompute_layers or ()):
            self._model.add(sum(self._recomputed[slot] for slot in start.slots_of(stage)) == count)

        before = list(map(self._rare_layers_before, edges))
        self._counts: list[dict[Piece, Any]] = []  # by slot
        for chunk, recomputed in zip(start.chunk_of_slot, self._recomputed, strict=True):
            edge, kept_from = edges[chunk], before[chunk]
            if recomputing is not Recomputing.NONE:
                place = _Place(edge.layers_before + recomputed, edge.least, edges[chunk + 1].most)
                kept_from = self._rare_layers_before(place)
            self._counts.append(
                self._pieces(before[chunk], kept_from, recomputed, True)
                | self._pieces(kept_from, before[chunk + 1], self._sizes[chunk] - recomputed, False)
            )

    def minimise_step(self, micro_batches: int) -> None:
        """The slowest stage's work, and a bubble of pp - 1 chunks that lie between the mean one and the slowest."""
        start, model, seconds = self._start, self._model, self._seconds
        batches, slots = micro_batches_by_slot(start, micro_batches).tolist(), range(len(self._counts))
        work_s = sum(
            count * seconds[piece].passes * batches[slot]
            for slot in slots
            for piece, count in start.contents[slot].items()
        )

        def time(counts: Mapping[Piece, Any], passes: float, updates: int = 0) -> Any:
            scale = TIME_UNITS * start.pp / work_s
            return sum(
                count * round(scale * (passes * seconds[piece].passes + updates * seconds[piece].update))
                for piece, count in counts.items()
            )

        ends = [{piece: n for piece, n in held.items() if piece.block.role != "layer"} for held in start.contents]
        slowest_stage, slowest_chunk = (model.new_int_var(0, 2**40, "") for _ in range(2))
        for stage, counts in enumerate(self._stage_counts()):
            own = start.slots_of(stage)
            mean_batches = sum(batches[slot] for slot in own) / len(own)
            ends_time = sum(time(ends[slot], batches[slot], 1) for slot in own)
            model.add(time(counts, mean_batches, 1) + ends_time <= slowest_stage)
        half_bubble = (start.pp - 1) / 2
        for slot in slots:
            model.add(time(self._counts[slot] | ends[slot], half_bubble) <= slowest_chunk)
        mean_chunk = sum(time(self._counts[slot] | ends[slot], half_bubble / len(slots)) for slot in slots)
        model.minimize(slowest_stage + slowest_chunk + mean_chunk + UNEVENNESS_COST * self._layers_over_balance())

    def limit_memory(self, near: Pipeline, slopes: Mapping[int, Mapping[Piece, int]], spare_bytes: int) -> None:
        """Of one stage, linear about the split `near`. `spare_bytes` are negative where that is over the limit."""
        growth = sum(
            round(slopes[slot][piece] / MIB) * (count - near.contents[slot][piece])
            for slot in slopes
            for piece, count in self._counts[slot].items()
        )
        self._model.add(growth <= spare_bytes // MIB)

    def solve(self) -> Pipeline | None:
        solver = cp_model.CpSolver()
        parameters = solver.parameters
        parameters.num_workers, parameters.catch_sigint_signal = 1, False
        parameters.max_deterministic_time, parameters.relative_gap_limit = WORK_LIMIT, RELATIVE_GAP
        parameters.symmetry_level, parameters.cp_model_probing_level, parameters.max_presolve_iterations = 0, 0, 1
        if solver.solve(self._model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return None
        stages = map(self._start.slots_of, range(self._start.pp))
        return replace(
            self._start,
            stage_layers=tuple(map(solver.value, self._sizes)),
            recompute_layers=tuple(sum(solver.value(self._recomputed[slot]) for slot in slots) for slots in stages),
        )

    def _chunks(self, movable: bool) -> tuple[list[Any], list[_Place]]:
        """Their sizes and edges. Only the end chunks may be empty.

        Each edge stays near where equal counts or equal times put it, and no chunk grows past 1.5 times their largest.
        """
        model, sizes = self._model, self._start.stage_layers
        edges = [_Place(edge, edge, edge) for edge in accumulate(sizes, initial=0)]
        if not movable:
            return list(sizes), edges
        layers, by_time = len(self._blocks), self._edges_of_equal_time()
        mean = ceil_div(layers, len(sizes))
        reach, largest = max(LEAST_REACH, mean), max(mean, *(end - begin for begin, end in pairwise(by_time)))
        for number, edge in enumerate(edges[1:-1], start=1):
            low, high = sorted((edge.least, by_time[number]))
            least, most = max(low - reach, 0), min(high + reach, layers)
            edges[number] = _Place(model.new_int_var(least, most, ""), least, most)
        variables = []
        for chunk, (begin, end) in enumerate(pairwise(edges)):
            variables.append(model.new_int_var(int(0 < chunk < len(sizes) - 1), largest + ceil_div(largest, 2), ""))
            model.add(begin.layers_before + variables[-1] == end.layers_before)
            model.add_hint(variables[-1], sizes[chunk])
        return variables, edges

    def _edges_of_equal_time(self) -> list[int]:
        sizes = self._start.stage_layers
        if len(self._kinds) == 1:
            return list(accumulate(sizes, initial=0))
        elapsed = list(accumulate((self._seconds[Piece(block)].passes for block in self._blocks), initial=0.0))
        inner = (bisect_left(elapsed, elapsed[-1] * chunk / len(sizes)) for chunk in range(1, len(sizes)))
        return [0, *inner, len(self._blocks)]

    def _recomputed_layers(self, recomputing: Recomputing) -> list[Any]:
        """By slot. A stage deals its count to its chunks in turn, as `Pipeline.contents` does."""
        start = self._start
        if recomputing is Recomputing.NONE:
            return [0] * len(start.chunk_of_slot)
        recomputed, shared = [self._new_count() for _ in start.chunk_of_slot], self._new_count()
        for stage in range(start.pp):
            slots = sorted(start.slots_of(stage), key=start.chunk_of_slot.__getitem__)
            depths = [shared] * len(slots)
            if recomputing is Recomputing.FREE:
                depths = [self._new_count() for _ in slots]
                for earlier, later in pairwise(depths):
                    self._model.add(earlier >= later)
                self._model.add(depths[0] <= depths[-1] + 1)
            for slot, depth in zip(slots, depths, strict=True):
                self._model.add_min_equality(recomputed[slot], [depth, self._sizes[start.chunk_of_slot[slot]]])
        return recomputed

    def _layers_over_balance(self) -> Any:
        excess = [self._new_count() for _ in self._sizes]
        for over, size, balanced in zip(excess, self._sizes, self._start.stage_layers, strict=True):
            self._model.add(over >= size - balanced)
        return sum(excess)

    def _stage_counts(self) -> list[dict[Piece, Any]]:
        """With each stage's layers as a variable, the solver sees at once that they must all go somewhere."""
        start, common, totals, stages = self._start, Piece(self._kinds[0]), [], []
        for stage in range(start.pp):
            slots = start.slots_of(stage)
            totals.append(self._new_count(sum(self._sizes[start.chunk_of_slot[slot]] for slot in slots)))
            counts = {
                piece: self._new_count(sum(self._counts[slot][piece] for slot in slots))
                for piece in self._counts[0]
                if piece != common
            }
            stages.append(counts | {common: totals[-1] - sum(counts.values())})
        self._model.add(sum(totals) == len(self._blocks) * start.schedule.copies)
        return stages

    def _pieces(
        self, begin: dict[Block, Any], end: dict[Block, Any], layers: Any, recomputed: bool
    ) -> dict[Piece, Any]:
        """Of the `layers` between two places."""
        rare = {Piece(kind, recomputed): end[kind] - begin[kind] for kind in begin}
        return rare | {Piece(self._kinds[0], recomputed): layers - sum(rare.values())}

    def _rare_layers_before(self, place: _Place) -> dict[Block, Any]:
        """Of each kind but the commonest, such as the dense layers of a MoE model."""
        counts: dict[Block, Any] = {}
        for kind in self._kinds[1:]:
            running = [0, *accumulate(int(block == kind) for block in self._blocks)][place.least : place.most + 1]
            counts[kind] = running[0]
            if running[-1] > running[0]:
                counts[kind] = self._model.new_int_var(running[0], running[-1], "")
                self._model.add_element(self._new_count(place.layers_before - place.least), running, counts[kind])
        return counts

    def _new_count(self, value: Any = None) -> Any:
        count = self._model.new_int_var(0, 2 * len(self._blocks), "")
        if value is not None:
            self._model.add(count == value)
        return count
