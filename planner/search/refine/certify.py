"""CP-SAT over every split of one layout, with the timeline's skeleton as constraints: which could beat a given time?"""

from collections import defaultdict
from math import floor
from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from ....models.base.arithmetic import SCALARS
from ....models.pipeline.shape import UP, Pipeline
from .cutting import Cutting
from .paths import Pass, skeleton
from .split import SplitModel, split_solver

TIME_UNITS = 10**6  # in the time to beat
WORK_LIMIT = 0.1
MOST_FORBIDDEN = 3


def least_step_s(cutting: Cutting, enough_s: float, minds_memory: bool) -> float:
    """A lower bound on the step under any split, which need not rise past `enough_s`."""
    model, step = _quicker_than(cutting, enough_s, minds_memory, exact=False)
    model.model.minimize(step)
    solver, least_s = split_solver(WORK_LIMIT), cutting.least_s
    solver.parameters.relative_gap_limit = 0.001
    for _ in range(MOST_FORBIDDEN + 1):
        if (status := solver.solve(model.model)) == cp_model.INFEASIBLE:
            return enough_s
        least_s = max(least_s, min(solver.best_objective_bound / TIME_UNITS, 1) * enough_s)
        if status != cp_model.OPTIMAL or not minds_memory:
            break
        split = model.split_in(solver)
        over = [stage for stage, size in enumerate(cutting.stage_bytes(split)) if size > cutting.limit_bytes]
        if not over:
            break
        for stage in over:
            model.forbid(split, stage)
    return least_s


def contenders(cutting: Cutting, to_beat_s: float, minds_memory: bool, most: int) -> tuple[list[Pipeline], bool]:
    """Up to `most` of the splits that could beat the time, and whether there are no others."""
    model, _ = _quicker_than(cutting, to_beat_s, minds_memory, exact=True)
    collector, solver = _Collector(model, most), split_solver(WORK_LIMIT * 10)
    decisions = [count for count in (*model.sizes, *model.recomputed) if not isinstance(count, int)]
    model.model.add_decision_strategy(decisions, cp_model.CHOOSE_FIRST, cp_model.SELECT_MIN_VALUE)
    parameters = solver.parameters
    parameters.enumerate_all_solutions, parameters.search_branching = True, cp_model.FIXED_SEARCH
    parameters.cp_model_presolve, parameters.linearization_level = False, 0
    status = solver.solve(model.model, collector)
    return list(collector.splits.values()), status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self, model: SplitModel, most: int):
        super().__init__()
        self._model, self._most, self.splits = model, most, dict[object, Pipeline]()

    def on_solution_callback(self) -> None:
        split = self._model.split_in(self)
        self.splits[split.stage_layers, split.recompute_layers] = split
        if len(self.splits) >= self._most:
            self.stop_search()


def _quicker_than(cutting: Cutting, step_s: float, minds_memory: bool, exact: bool) -> tuple[SplitModel, Any]:
    """Also a variable for the longest path. With `exact` a split is one solution; without, the model is linear."""
    split, scale = SplitModel(cutting, every_split=True), TIME_UNITS / step_s
    if minds_memory:
        split.limit_memory()
    model, probe, costs, relaxation = split.model, cutting.probe, cutting.costs, cutting.relaxation
    rows, kinds = [probe.pieces.index(piece) for piece in split.pieces], list(probe.kinds)
    layer, ends = scale * costs.pieces.pass_s[:, rows, 0], scale * relaxation.slots.pass_s[:, 0]
    layer[UP] += scale * costs.pieces.weight_gradient_s[rows, 0]
    ends[UP] += scale * relaxation.slots.weight_gradient_s[0]
    contention = scale * relaxation.contention_s[[kinds.index(piece.block) for piece in split.pieces], 0]
    sends, update = scale * relaxation.slots.send_s[:, 0], int(scale * relaxation.update_s[0]) * (not costs.staggered)

    def work(passes: np.ndarray, sent: np.ndarray, syncing: np.ndarray) -> Any:
        each = passes.T @ layer + syncing[:, None] * contention
        slots = np.flatnonzero(each.any(axis=1)).tolist()
        return split.total(each[slots], slots) + floor((passes * ends + sent * sends).sum())

    def no_sooner(time: Any, times: list[Any]) -> Any:
        if exact:
            model.add_max_equality(time, times)
        for each in () if exact else times:
            model.add(time >= each)
        return time

    # More recompute leaves less to offload, so a bound for leaner recipes leaves the host's link out.
    offloads, copy = (
        minds_memory and cutting.workload.stack.offload.activations,
        scale * costs.pieces.offload_s[:, rows, 0],
    )
    runs, slots = costs.slot_runs(0), np.arange(len(split.counts))
    times = []
    for stage in range(probe.pp):
        own = np.tile(runs * (slots // probe.slots_per_stage == stage), (2, 1))
        times.append(work(own, own * probe.schedule.blocking_sends, own[UP] > 0) + update)
        if offloads:
            times.append(split.total(own[UP, :, None] * copy[UP]) + update)
    if not (probe.schedule.splits_backward or costs.flushes[0] > 1):
        count, ended = int(runs[0]), defaultdict[Pass, Any](lambda: model.new_int_var(0, TIME_UNITS, ""))
        ways_to = defaultdict[Pass, list[Any]](list)
        for path in skeleton(probe, count, cutting.workload.framework.round_size(SCALARS, count, probe.pp)):
            syncing = (slots == path.to.slot) * (path.to.way == UP and path.to.micro_batch == count - 1)
            start = ended[path.after] if path.after else 0
            if path.copies is None:
                ways_to[path.to].append(start + work(path.passes, path.sends, syncing))
            elif offloads:
                ways_to[path.to].append(
                    start + work(path.passes, path.sends, 0 * slots) + split.total(path.copies.T @ copy)
                )
        for mark, ways in ways_to.items():
            no_sooner(ended[mark], ways)
        times.append(ended[Pass(UP, 0, count - 1)] + int(scale * relaxation.tail_s[0]) + update)
    return split, no_sooner(model.new_int_var(0, TIME_UNITS, ""), times)
