"""A search, top to bottom: solve, bound, rerank, simulate whatever the bound cannot rule out, and refine."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from itertools import zip_longest

import numpy as np

from ...models.base.limits import check_limit
from ...models.costs.step import LayoutPrices
from ...models.estimates.estimate import estimate_layout
from ...models.hardware.table import CostTable
from ...models.inputs.jobs import gpu_counts
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Origin, Plan, SearchResult
from .best_first import Best, Progress, best_first
from .candidates import Batch, Candidates, bounded, checked_price, objective_value, peak_step_s
from .explain import why_infeasible
from .refine.finalists import Entry, refine_finalists
from .rerank import default_rank_weights, shortlist, tune_order
from .solve import feasible_for
from .space import Space

MAX_FEASIBLE_LAYOUTS = 2_000_000
LEAST_SOLVING_S = 10  # however small the time budget


def run_search(
    job: Job,
    *,
    tables: Mapping[str, CostTable] | None = None,
    rank_weights: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> SearchResult:
    settings, report = job.search, progress or (lambda phase, done, total: None)
    out_of_time = timer(settings.time_budget_s)
    spaces = spaces_of(job, tables)
    candidates, unsolved = bounded_candidates(spaces, report, timer(max(settings.time_budget_s, LEAST_SOLVING_S)))

    finalists: list[int] = []
    trials, gap, warnings = [], None, []
    if candidates:
        report("rerank", 0, 1)
        trials = tune_order(candidates, rank_weights or default_rank_weights(), settings.seed, out_of_time)
        for number in shortlist(candidates, min(trials, key=lambda trial: trial.value).weights, settings.top):
            candidates.value(number)
        finalists, gap = prove(candidates, settings.top, out_of_time, report)
        if unsolved:
            gap = max(gap or 0.0, 1 - min(map(_least_value, set(unsolved))) / candidates.value(finalists[-1]))
            warnings.append(f"the time budget ran out with {len(unsolved):,} pipelines (pp, vpp, schedule) unsolved")

    entries = [Entry(candidates.value(number), *candidates.layout(number)) for number in finalists if candidates]
    rescued = 0
    if settings.refine:
        entries, rescued, cut_short = refine_finalists(spaces, candidates, finalists, out_of_time, report)
        if cut_short:
            warnings.append("the time budget ran out before every layout was refined; raise search.time_budget_s")
    if not entries:
        reasons = tuple(reason for space in spaces for reason in why_infeasible(space))
        return SearchResult(
            status="infeasible", objective=settings.objective, gap=0, feasible_layouts=0, simulated=0, reasons=reasons
        )
    if not candidates:
        warnings.append("no balanced layout fits; these plans fit by their own layers or recompute on each stage")
    return SearchResult(
        status="proven" if gap is None else "budget",
        objective=settings.objective,
        gap=gap or 0.0,
        feasible_layouts=rescued + (len(candidates.bounds) if candidates else 0),
        simulated=rescued + (len(candidates.simulated) if candidates else 0),
        warnings=tuple(warnings),
        plans=tuple(_plan(entry, rank) for rank, entry in enumerate(entries, start=1)),
        trials=tuple(trials),
    )


def timer(seconds: float) -> Callable[[], bool]:
    """Tells whether that long has passed."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def spaces_of(job: Job, tables: Mapping[str, CostTable] | None = None) -> list[Space]:
    """One for each GPU type."""
    workloads = [workload_of(job, index, (tables or {}).get(gpu.name)) for index, gpu in enumerate(job.cluster.gpus)]
    if job.search.objective == "cost":
        for workload in workloads:
            checked_price(workload)
    counts = gpu_counts(job.cluster, job.search.max_gpus)
    return [Space(workload, job.layout, job.search, counts) for workload in workloads]


def bounded_candidates(
    spaces: list[Space], report: Progress, out_of_time: Callable[[], bool]
) -> tuple[Candidates | None, list[Space]]:
    """Also the space of each pipeline that was left unsolved. Time can stop it only once the ranking can be filled.

    GPU types take turns, and one pipeline covers every GPU count, so a search that is cut short drops no cluster.
    """
    settings, prices = spaces[0].settings, {space: LayoutPrices(space.workload) for space in spaces}
    rounds = zip_longest(*([(space, pipeline) for pipeline in space.pipelines] for space in spaces))
    turns = deque(turn for turns in rounds for turn in turns if turn)
    batches: list[Batch] = []
    total, layouts = len(turns), 0
    while turns and not (layouts >= settings.top and total - len(turns) >= len(spaces) and out_of_time()):
        space, pipeline = turns.popleft()
        feasible = feasible_for(space, pipeline)
        layouts += len(feasible.layouts)
        check_limit(layouts, MAX_FEASIBLE_LAYOUTS, "feasible layouts", field="layout", fix="Pin an axis, or sweep.")
        if feasible.layouts:
            batches.append(bounded(prices[space], feasible, settings.objective))
        report("solve", total - len(turns), total)
    return Candidates(batches, settings.objective) if batches else None, [space for space, _ in turns]


def prove(candidates: Candidates, top: int, out_of_time: Callable[[], bool], report: Progress) -> Best:
    return best_first(
        candidates.bounds, candidates.rank, top, simulated=candidates.simulated, out_of_time=out_of_time, report=report
    )


def _least_value(space: Space) -> float:
    """A bound on the objective that needs no layout."""
    counts = np.array(space.num_gpus)
    return float(
        objective_value(space.settings.objective, space.workload, peak_step_s(space.workload, counts), counts).min()
    )


def _plan(entry: Entry, rank: int) -> Plan:
    plan = Plan(**dict(estimate_layout(entry.workload, entry.layout)), rank=rank)
    if entry.origin is None:
        return plan
    before = estimate_layout(entry.workload, entry.origin)
    origin = Origin(layout=entry.origin, step_time_s=before.step_time_s, peak_memory_gib=before.peak_memory_gib)
    return plan.model_copy(update={"refined_from": origin})
