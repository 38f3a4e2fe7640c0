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

from ...models.base.arithmetic import ARRAYS, SCALARS, Value
from ...models.base.errors import InputError
from ...models.base.values import GIB
from ...models.layout.axes import AXIS_NAMES, Axes, Mesh, MicroBatch, RecomputeMode, Sharding, named_axes
from ...models.layout.rule import Rule
from ...models.layout.savings import Offload
from ...models.memory.host import HOST_MEMORY_RULE, fullest_host_bytes
from ...models.memory.in_flight import heaviest_stages, stage_pieces
from ...models.memory.lasting import least_bytes_a_parameter
from ...models.memory.parameters import Kinds, model_parameters, piece_parameters
from ...models.memory.stages import MemoryTerms
from ...models.pipeline.shape import Piece, Pipeline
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
    rules = *space.rules(ARRAYS, pipeline, axes), *host_rules(space, pipeline, axes)
    fits = ARRAYS.all_of(peak_bytes <= space.memory_limit_bytes, *(rule.holds for rule in rules))
    return Feasible(pipeline, layouts_of(columns, fits), peak_bytes[fits])


def fewest_gpus(space: Space) -> int | None:
    """The least of the space's GPU counts at which some layout launches and fits."""
    setup, best = space.workload.setup, None
    each_bytes = least_bytes_a_parameter(setup, space.pins.zero or setup.framework.zero_stages)
    least = sum(each * model_parameters(setup, kinds) for kinds, each in each_bytes.items()) / space.memory_limit_bytes
    room_bytes = space.memory_limit_bytes - space.workload.constants.context_gib * GIB
    for pipeline in space.pipelines:
        counts = tuple(count for count in space.num_gpus if least <= count < (best or inf) and count % pipeline.pp == 0)
        if counts:
            state_bytes = _fullest_stage_bytes(space.workload, pipeline, each_bytes)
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


def _fullest_stage_bytes(workload: Workload, pipeline: Pipeline, each_bytes: dict[Kinds, float]) -> float:
    """Of the stages that have layers."""

    def size(piece: Piece, kinds: Kinds) -> int:
        return piece_parameters(SCALARS, workload.setup, piece, Mesh(), Sharding(), kinds).whole

    sizes = {piece: sum(each * size(piece, kinds) for kinds, each in each_bytes.items()) for piece in pipeline.pieces}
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


def host_rules(space: Space, pipeline: Pipeline, axes: Axes[np.ndarray]) -> Iterator[Rule[np.ndarray]]:
    """A host's memory is a limit once something is offloaded. Like the tried axes, it is checked after the solver."""
    workload, fraction = space.workload, space.settings.max_memory_fraction
    if workload.stack.offload == Offload() or workload.gpu.host_memory_gib is None:
        return
    terms, limit_gib = MemoryTerms(ARRAYS, workload, pipeline, axes), workload.gpu.host_memory_gib * fraction
    rank_bytes = [terms.on_host(stage_pieces(workload.setup, pipeline, stage)) for stage in range(pipeline.pp)]
    holds = fullest_host_bytes(ARRAYS, workload.gpu, axes.mesh, rank_bytes) <= limit_gib * GIB
    needs = (
        f"what is offloaded must fit in {limit_gib:,.1f} GiB, which is {100 * fraction:g}% of cluster.host_memory_gib"
    )
    yield Rule(HOST_MEMORY_RULE, holds, needs)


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
    # Nor need full recompute hold the least when the others' tensors are offloaded.
    leanest = full in domains["recompute"] and not workload.stack.offload.activations
    chosen["recompute"] = full if leanest else math.choice(domains["recompute"])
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
            math.require_at_most(terms.stage(held, with_cached=False).peak, space.memory_limit_bytes)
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
