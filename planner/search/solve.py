"""CP-SAT decides which layouts launch and fit. Its objects stay in this module and in `terms`.

There is one model for each pipeline (pp, vpp, schedule), since that fixes which layers each stage holds. The GPU
count, dp, tp, cp, ep, etp, ZeRO and its shard size are its variables. Memory only grows with the micro-batch and
is least under full recompute, so the solver works at the leanest of both, and NumPy tries the rest on the same terms.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, product
from math import gcd, inf
from typing import Any, NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from ...models.base.arithmetic import ARRAYS, SCALARS, Value
from ...models.base.errors import InputError
from ...models.base.limits import check_limit
from ...models.base.values import GIB
from ...models.frameworks.rules import common_rules
from ...models.layout.axes import AXIS_NAMES, Axes, Mesh, MicroBatch, RecomputeMode, Sharding, named_axes
from ...models.layout.rule import Rule
from ...models.layout.savings import Offload
from ...models.memory.host import HOST_MEMORY_RULE, fullest_host_bytes
from ...models.memory.in_flight import heaviest_stages, stage_pieces
from ...models.memory.lasting import least_bytes_a_parameter
from ...models.memory.parameters import Kinds, model_parameters, piece_parameters
from ...models.memory.pieces import PieceTerms
from ...models.memory.stages import MemoryTerms
from ...models.pipeline.shape import Piece, Pipeline
from ...models.workload.reported import memory_ceilings, reported_out_of_memory
from ...models.workload.workload import Workload
from .space import Domains, Space
from .terms import Solver, Term

MAX_FEASIBLE_LAYOUTS = 2_000_000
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


def check_layout_count(layouts: int) -> None:
    check_limit(layouts, MAX_FEASIBLE_LAYOUTS, "feasible layouts", field="layout", fix="Pin an axis, or sweep.")


def feasible_layouts(space: Space) -> Iterator[Feasible]:
    """One entry for each of the space's pipelines, perhaps with no layout."""
    return (feasible_for(space, pipeline) for pipeline in space.pipelines)


def feasible_for(space: Space, pipeline: Pipeline) -> Feasible:
    if not (solved := balanced_meshes(space, pipeline)):
        return Feasible(pipeline, [], np.empty(0))
    columns = expand(solved, space.domains(pipeline.pp))
    axes = named_axes(columns)
    peak_bytes = peak_memory_bytes(space, pipeline, axes)
    rules = *space.rules(ARRAYS, pipeline, axes), *host_rules(space, pipeline, axes)
    fits = ARRAYS.all_of(peak_bytes <= space.memory_limit_bytes, *(rule.holds for rule in rules))
    layouts, peak_bytes = layouts_of(columns, fits), peak_bytes[fits]
    if memory_ceilings(space.workload):
        pairs = zip(layouts, peak_bytes, strict=True)
        offered = [not reported_out_of_memory(space.workload, pipeline.pp, *pair) for pair in pairs]
        layouts, peak_bytes = list(compress(layouts, offered)), peak_bytes[np.array(offered, dtype=bool)]
    return Feasible(pipeline, layouts, peak_bytes)


def balanced_meshes(space: Space, pipeline: Pipeline) -> Columns | None:
    """The values of `SOLVED_AXES` that launch and fit at their leanest micro-batch and recompute."""
    return _enumerate(_build(space, pipeline))


def meshes_within_memory(space: Space, leanest: Workload, pp: int) -> Columns | None:
    """Likewise under any split: those whose stages together have room for the state of the leanest workload."""
    pipeline = leanest.setup.pipeline("1f1b", pp, 1, None, None)
    if not (problem := _variables(space, pp, [RecomputeMode.none.value])):
        return None
    math, axes = problem.solver, problem.axes
    rules = *space.ties(math, pipeline, axes), *common_rules(leanest.candidate(math, pipeline, axes))
    if not _require(math, (rule for rule in rules if rule.holds_at_smaller_micro_batches)):
        return None
    # The embedding is left out, as a head or a prediction module may borrow its matrix.
    counts = Counter(map(Piece, pipeline.blocks.layers))
    room_bytes = pp * (space.memory_limit_bytes - round(leanest.constants.context_gib * GIB))
    try:
        terms = PieceTerms(math, leanest, leanest.setup.pipeline("1f1b", min(pp, 2), 1, None, None), axes)
        state_bytes = sum(count * _state_bytes(terms, piece) for piece, count in counts.items())
        math.require_at_most(state_bytes, room_bytes)
    except (OverflowError, TypeError) as error:  # a coefficient beyond 64 bits
        raise _too_large() from error
    return _enumerate(problem)


def _state_bytes(terms: PieceTerms[Term], piece: Piece) -> Value[Term]:
    """What is all there at the last gradient. Weights that are gathered once for a pass are gone by then."""
    lasting = terms.of[piece].lasting
    weights = terms.by_state(lambda state: lasting.weight_shards if state.gathers_per_micro_batch else lasting.weights)
    return (
        weights + lasting.master + lasting.moments + terms.if_state(lambda state: not state.buckets, lasting.gradients)
    )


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


def layouts_of(columns: Columns, chosen: np.ndarray, recompute: int | None = None) -> list[Axes[int]]:
    """Equal parts are one object, which saves most of the memory."""
    values = {name: columns[name][chosen].astype(np.int64).tolist() for name in AXIS_NAMES}
    if recompute is not None:
        values["recompute"] = [recompute] * len(values["dp"])

    def parts(kind: Any) -> list[Any]:
        rows = list(zip(*(values[name] for name in kind._fields), strict=True))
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
    workload, full = space.workload, RecomputeMode.full.value
    # Selective recompute can hold more than none, or be refused, so without full recompute the solver tries each.
    # Nor need full recompute hold the least when the others' tensors are offloaded.
    modes = space.domains(pipeline.pp)["recompute"]
    leanest = full in modes and not workload.stack.offload.activations
    if not (problem := _variables(space, pipeline.pp, [full] if leanest else modes)):
        return None
    math, domains, _, axes = problem
    rules = *space.ties(math, pipeline, axes), *space.rules(math, pipeline, axes)
    if not _require(math, (rule for rule in rules if rule.holds_at_smaller_micro_batches)):
        return None
    always_accumulates = axes.mesh.dp * max(domains["micro_batch_size"]) <= workload.train.global_batch_size - 1
    try:
        terms = MemoryTerms(math, workload, pipeline, axes, accumulates=always_accumulates, round_size=pipeline.pp)
        for held in heaviest_stages(workload.setup, pipeline):
            math.require_at_most(terms.stage(held, with_cached=False).peak, space.memory_limit_bytes)
    except (OverflowError, TypeError) as error:  # a coefficient beyond 64 bits
        raise _too_large() from error
    return problem


def _variables(space: Space, pp: int, modes: Sequence[int]) -> _Problem | None:
    domains, math = space.domains(pp), Solver()
    if not (domains["num_gpus"] and any(space.workload.train.global_batch_size % dp == 0 for dp in domains["dp"])):
        return None
    chosen = {name: math.choice(values) for name, values in domains.items() if name not in ("shard_size", *TRIED_AXES)}
    degrees = product(domains["dp"], domains["tp"], domains["cp"])
    shard_sizes = domains["shard_size"] or {size for each in degrees for size in space.shard_sizes(SCALARS, *each)}
    hybrid = domains["shard_size"] or 3 in domains["zero"]
    chosen["shard_size"] = math.choice(shard_sizes) if hybrid else chosen["dp"] * chosen["cp"]
    chosen["micro_batch_size"], chosen["recompute"] = gcd(*domains["micro_batch_size"]), math.choice(modes)
    num_gpus, axes = chosen["num_gpus"], named_axes(chosen)
    product_rule = Rule("degrees_use_the_gpus", axes.mesh.stage_gpus * pp == num_gpus, "")
    return _Problem(math, domains, num_gpus, axes) if _require(math, [product_rule]) else None


def _require(math: Solver, rules: Iterable[Rule[Term]]) -> bool:
    """False when one fails whatever the variables are."""
    conditions = [rule.holds for rule in rules]
    if any(isinstance(condition, int) and not condition for condition in conditions):
        return False
    try:
        for condition in conditions:
            math.require(condition)
    except (OverflowError, TypeError) as error:
        raise _too_large() from error
    return True


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self, variables: list[Any]):
        super().__init__()
        self.variables, self.rows = variables, []  # type: ignore[var-annotated]

    def on_solution_callback(self) -> None:
        self.rows.append(tuple(map(self.value, self.variables)))


def _enumerate(problem: _Problem | None) -> Columns | None:
    if problem is None:
        return None
    collector = _Collector([problem.solver.variable(problem.axes.by_name()[name]) for name in SOLVED_AXES])
    _solve(problem, collector)
    rows = sorted(set(collector.rows))
    return dict(zip(SOLVED_AXES, np.array(rows).T, strict=True)) if rows else None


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
