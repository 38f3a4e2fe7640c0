"""The split that a layout gets: CP-SAT's, under each stage's memory, unless the balanced one is as quick."""

from math import inf
from typing import Any, NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from ....models.pipeline.shape import Pipeline
from ....models.pipeline.timeline import micro_batches_by_slot
from .cutting import Cutting, is_same_split
from .split import SplitModel, split_solver

TIME_UNITS = 10**5  # in the step's bound
UNEVENNESS_COST = 100  # of a moved layer: chunks of unlike size wait for each other, also on stages of like work
RELATIVE_GAP = 0.002
WORK_LIMITS = (0.003, 0.05)  # the second if the first finds no split
MOST_TIGHTENINGS = 4


class Cut(NamedTuple):
    step_s: float  # infinite if no split was found to fit
    split: Pipeline
    peak_bytes: float
    roomy: bool  # more memory would not give it a quicker split


def cut(cutting: Cutting) -> Cut:
    start = cutting.start
    if cutting.footprint is None:
        return Cut(cutting.step_s(start), start, cutting.peak_bytes(start), True)
    best = _solved(cutting) or Cut(inf, start, inf, False)
    # The solver weighs work, and cannot see all waits. Of equals, the balanced split is the plainest.
    for step_s, split in sorted(cutting.plain, key=lambda pair: pair[0]):
        better = step_s < best.step_s < inf or (step_s <= best.step_s and split is start)
        if better and cutting.is_offered(split) and (peak_bytes := cutting.peak_bytes(split)) <= cutting.limit_bytes:
            best = Cut(step_s, split, peak_bytes, False)
    return best._replace(roomy=best.step_s <= cutting.plain_s)


def _solved(cutting: Cutting) -> Cut | None:
    """The footprint is one instant's. A stage that peaks at another one gives the solver a further constraint."""
    model, solver = SplitModel(cutting, every_split=False), split_solver(WORK_LIMITS[0])
    model.limit_memory()
    model.model.minimize(_step(model))
    parameters = solver.parameters
    parameters.relative_gap_limit, parameters.cut_level, parameters.add_lp_constraints_lazily = RELATIVE_GAP, 0, False
    for _ in range(MOST_TIGHTENINGS + 1):
        if (status := solver.solve(model.model)) == cp_model.UNKNOWN:
            parameters.max_deterministic_time = WORK_LIMITS[1]
            status = solver.solve(model.model)
        if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            break
        split = model.split_in(solver)
        step_s, split = next((each for each in cutting.plain if is_same_split(each[1], split)), (None, split))
        if (peak_bytes := cutting.peak_bytes(split)) <= cutting.limit_bytes:
            return Cut(step_s or cutting.step_s(split), split, peak_bytes, False) if cutting.is_offered(split) else None
        for stage, size in enumerate(cutting.stage_bytes(split)):
            if size > cutting.limit_bytes:
                model.tighten_memory(split, stage, size - cutting.limit_bytes)
    return None


def _step(split: SplitModel) -> Any:
    """The slowest stage's work, and a bubble of pp - 1 chunks that lie between the mean one and the slowest."""
    cutting, model = split.cutting, split.model
    start, probe, costs, scale = cutting.start, cutting.probe, cutting.costs, TIME_UNITS / cutting.least_s
    rows = [probe.pieces.index(piece) for piece in split.pieces]
    layer, ends = scale * cutting.piece_s[rows], scale * probe.piece_counts @ cutting.piece_s
    update = scale * costs.pieces.optimizer_s[rows, 0]
    runs = micro_batches_by_slot(start, int(costs.micro_batches[0]))
    slowest_stage, slowest_chunk = (model.new_int_var(0, 100 * TIME_UNITS, "") for _ in range(2))
    totals = []
    for stage in range(start.pp):
        slots = start.slots_of(stage)
        # With each stage's layers as variables, the solver sees at once that they must all go somewhere.
        counts = [split.new_count(sum(each)) for each in zip(*(split.counts[slot] for slot in slots), strict=True)]
        factors = np.rint(runs[slots].mean() * layer + update).astype(np.int64).tolist()
        model.add(cp_model.LinearExpr.weighted_sum(counts, factors) + round(runs[slots] @ ends[slots]) <= slowest_stage)
        totals += counts
    model.add(sum(totals) == len(start.blocks.layers) * start.schedule.copies)
    half_bubble, slots = (start.pp - 1) / 2, range(len(split.counts))
    for slot in slots:
        model.add(split.total(half_bubble * layer[None], [slot]) + round(half_bubble * ends[slot]) <= slowest_chunk)
    mean_chunk = split.total(np.tile(half_bubble / len(slots) * layer, (len(slots), 1)))
    excess = [split.new_count() for _ in split.sizes]
    assert cutting.levelled
    for over, size, balanced in zip(excess, split.sizes, cutting.levelled.sizes.tolist(), strict=True):
        model.add(over >= size - balanced)
        if not isinstance(size, int):
            model.add_hint(size, balanced)
    return slowest_stage + slowest_chunk + mean_chunk + UNEVENNESS_COST * sum(excess)
