"""CP-SAT decides which layouts launch and fit. Its objects stay in this module and in `terms`.

There is one model for each pipeline (pp, vpp, schedule), since that fixes which layers each stage holds. The GPU
count, dp, tp, cp, ep, etp, ZeRO and its shard size are its variables. Memory only grows with the micro-batch and
is least under full recompute, so the solver works at the leanest of both, and NumPy tries the rest on the same terms.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, inf
from typing import Any, NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from ...models.architecture.counts import parameter_counts
from ...models.base.arithmetic import ARRAYS, SCALARS, Value
from ...models.base.errors import InputError
from ...models.base.values import GIB
from ...models.layout.axes import AXIS_NAMES, Axes, Mesh, MicroBatch, RecomputeMode, Sharding, named_axes
from ...models.memory.in_flight import heaviest_stages
from ...models.memory.parameters import piece_parameters
from ...models.memory.stages import MemoryTerms
from ...models.pipeline.shape import Pipeline
from ...models.workload.workload import Workload
from .space import Domains, Space
from .terms import Solver, Term

TRIED_AXES = ("micro_batch_size", "recompute")
SOLVED_AXES = tuple(name for name in AXIS_NAMES if name not in TRIED_AXES)

Columns = dict[str, np.ndarray]  # many layouts, by axis


class Feasible(NamedTuple):
    pipeline: Pipeline
    layouts: list[Axes[int]]
    peak_bytes: np.ndarray


class _Problem(NamedTuple):
    solver: Solver
    domains: Domains
    num_gpus: Value[Term]
    axes: Axes[Term]


def feasible_layouts(space: Space) -> Iterator[Feasible]:
    """One entry for each of the space's pipelines, perhaps with no layout."""
    return (feasible_for(space, pipeline) for pipeline in space.pipelines)


def feasible_for(space: Space, pipeline: Pipeline) -> Feasible:
    problem = _build(space, pipeline)
    rows = sorted(set(_enumerate(problem))) if problem else []
    if not (problem and rows):
        return Feasible(pipeline, [], np.empty(0))
    columns = expand(dict(zip(SOLVED_AXES, np.array(rows).T, strict=True)), problem.domains)
    axes = named_axes(columns)
    peak_bytes = peak_memory_bytes(space, pipeline, axes)
    fits = ARRAYS.all_of(
        peak_bytes <= space.memory_limit_bytes, *(r.holds for r in space.rules(ARRAYS, pipeline, axes))
    )
    return Feasible(pipeline, layouts_of(columns, fits), peak_bytes[fits])


def fewest_gpus(space: Space) -> int | None:
    """The least of the space's GPU counts at which some layout launches and fits."""
    best, each_bytes = None, _least_bytes_a_parameter(space)
    least = each_bytes * parameter_counts(space.workload.model).total / space.memory_limit_bytes
    room_bytes = space.memory_limit_bytes - space.workload.constants.context_gib * GIB
    for pipeline in space.pipelines:
        counts = tuple(count for count in space.num_gpus if least <= count < (best or inf) and count % pipeline.pp == 0)
        if counts:
            state_bytes = each_bytes * _fullest_stage_parameters(space.workload, pipeline)
            counts = tuple(count for count in counts if state_bytes <= count // pipeline.pp * room_bytes)
        while counts and (problem := _build(replace(space, num_gpus=counts), pipeline)):
            problem.solver.model.minimize(problem.solver.expression(problem.num_gpus))
            solver = _solve(problem, None)
            if solver is None:
                break
            count = solver.value(problem.solver.expression(problem.num_gpus))
            if feasible_for(replace(space, num_gpus=(count,)), pipeline).layouts:
                best = count
                break
            counts = tuple(other for other in counts if other > count)
    return best


def _least_bytes_a_parameter(space: Space) -> int:
    """However they are spread, the GPUs together hold each parameter's gradient and optimizer state.

    They hold its weight at the same time, unless weights are gathered for a pass and gone by the last gradient.
    """
    workload = space.workload
    stages = space.pins.zero or workload.framework.zero_stages
    return min(
        sum((*state.gradients, *state.master, *state.moments))
        + sum(state.weights) * (state.gathers_per_micro_batch != 1)
        for state in (workload.setup.state(zero, pipelined) for zero in stages for pipelined in (False, True))
    )


def _fullest_stage_parameters(workload: Workload, pipeline: Pipeline) -> int:
    """Of the stages that have layers."""
    sizes = {
        piece: piece_parameters(SCALARS, workload.setup, piece, Mesh(), Sharding()).whole for piece in pipeline.pieces
    }
    return max(
        sum(
            count * sizes[piece]
            for slot in pipeline.slots_of(stage)
            for piece, count in pipeline.contents[slot].items()
        )
        for stage in range(pipeline.pp)
        if pipeline.layers_of(stage)
    )


def expand(solved: Columns, domains: Domains) -> Columns:
    """Each of the solved layouts with every value of the tried axes.

    The result holds floats: they are exact up to 2**53, and unlike 64-bit integers they cannot wrap round.
    """
    tried = np.array(list(product(*(domains[name] for name in TRIED_AXES))), dtype=float)
    columns = {name: np.repeat(values.astype(float), len(tried)) for name, values in solved.items()}
    return columns | dict(zip(TRIED_AXES, np.tile(tried.T, len(solved["dp"])), strict=True))


def layouts_of(columns: Columns, chosen: np.ndarray) -> list[Axes[int]]:
    """Equal parts are one object, which saves most of the memory."""

    def parts(kind: Any) -> list[Any]:
        rows = list(zip(*(columns[name][chosen].astype(np.int64).tolist() for name in kind._fields), strict=True))
        distinct = {row: kind._make(row) for row in set(rows)}
        return [distinct[row] for row in rows]

    return list(map(Axes, parts(Mesh), parts(Sharding), parts(MicroBatch)))


def peak_memory_bytes(space: Space, pipeline: Pipeline, axes: Axes[np.ndarray]) -> np.ndarray:
    terms = MemoryTerms(ARRAYS, space.workload, pipeline, axes)
    return ARRAYS.maximum(*(terms.stage(held).peak for held in heaviest_stages(space.workload.setup, pipeline)))


def _build(space: Space, pipeline: Pipeline) -> _Problem | None:
    """None when a rule fails whatever the variables are."""
    workload, domains, math = space.workload, space.domains(pipeline.pp), Solver()
    if not (domains["num_gpus"] and any(workload.train.global_batch_size % dp == 0 for dp in domains["dp"])):
        return None
    full, derived = RecomputeMode.full.value, ("shard_size", *TRIED_AXES)
    chosen = {name: math.choice(values) for name, values in domains.items() if name not in derived}
    degrees = product(domains["dp"], domains["tp"], domains["cp"])
    shard_sizes = domains["shard_size"] or {size for each in degrees for size in space.shard_sizes(SCALARS, *each)}
    hybrid = domains["shard_size"] or 3 in domains["zero"]
    chosen["shard_size"] = math.choice(shard_sizes) if hybrid else chosen["dp"] * chosen["cp"]
    chosen["micro_batch_size"] = gcd(*domains["micro_batch_size"])
    # Selective recompute can hold more than none, or be refused, so without full recompute the solver tries each.
    chosen["recompute"] = full if full in domains["recompute"] else math.choice(domains["recompute"])
    num_gpus, axes = chosen["num_gpus"], named_axes(chosen)

    conditions = [axes.mesh.stage_gpus * pipeline.pp == num_gpus]
    for rule in (*space.ties(math, pipeline, axes), *space.rules(math, pipeline, axes)):
        if rule.holds_at_smaller_micro_batches:
            conditions.append(rule.holds)
    if any(isinstance(condition, int) and not condition for condition in conditions):
        return None
    always_accumulates = axes.mesh.dp * max(domains["micro_batch_size"]) <= workload.train.global_batch_size - 1
    terms = MemoryTerms(math, workload, pipeline, axes, accumulates=always_accumulates, round_size=pipeline.pp)
    try:
        for condition in conditions:
            math.require(condition)
        for held in heaviest_stages(workload.setup, pipeline):
            math.require_at_most(terms.stage(held).peak, space.memory_limit_bytes)
    except (OverflowError, TypeError) as error:  # a coefficient beyond 64 bits
        raise _too_large() from error
    return _Problem(math, domains, num_gpus, axes)


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self, variables: list[Any]):
        super().__init__()
        self.variables, self.rows = variables, []  # type: ignore[var-annotated]

    def on_solution_callback(self) -> None:
        self.rows.append(tuple(map(self.value, self.variables)))


def _enumerate(problem: _Problem) -> list[tuple[int, ...]]:
    collector = _Collector([problem.solver.variable(problem.axes.by_name()[name]) for name in SOLVED_AXES])
    _solve(problem, collector)
    return collector.rows


def _solve(problem: _Problem, collector: _Collector | None) -> cp_model.CpSolver | None:
    """None when there is no solution."""
    decisions = [problem.solver.variable(value) for value in (problem.num_gpus, *problem.axes.by_name().values())]
    decisions = [variable for variable in decisions if not isinstance(variable, int)]
    problem.solver.model.add_decision_strategy(decisions, cp_model.CHOOSE_FIRST, cp_model.SELECT_MIN_VALUE)
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    # Once the axes are fixed, propagation gives every other value. Relaxations and presolve would only cost time.
    parameters.num_workers, parameters.linearization_level, parameters.symmetry_level = 1, 0, 0
    parameters.cp_model_presolve, parameters.cp_model_probing_level = False, 0
    parameters.search_branching = cp_model.FIXED_SEARCH
    parameters.enumerate_all_solutions = collector is not None
    parameters.catch_sigint_signal = False
    status = solver.solve(problem.solver.model, collector)
    if status == cp_model.MODEL_INVALID:
        raise _too_large()
    return None if status == cp_model.INFEASIBLE else solver


def _too_large() -> InputError:
    problem = "the job's memory terms are past the solver's limit of 2^63 bytes"
    return InputError(problem, field="model", fix="Check the model's sizes and train.seq_len.")
