"""A search, top to bottom: solve, bound, rerank, and simulate whatever the bound cannot rule out."""

import heapq
import time
from collections.abc import Callable, Mapping

import numpy as np

from ...models.costs.pieces import Pricer
from ...models.costs.step import LayoutPrices
from ...models.costs.table import CostTable
from ...models.estimate import estimate_layout
from ...models.inputs.limits import check_limit
from ...models.job import Job
from ...models.results import Plan, SearchResult
from ...models.workload import workload_of
from .candidates import Batch, Candidates, bounded, checked_price
from .explain import why_infeasible
from .rerank import DEFAULT_RANK_WEIGHTS, shortlist, tune_order
from .solve import feasible_layouts
from .space import Space, gpu_counts

MAX_FEASIBLE_LAYOUTS = 2_000_000

Progress = Callable[[str, int, int], None]  # phase, done, total; raising from it cancels the search


def run_search(
    job: Job,
    *,
    tables: Mapping[str, CostTable] | None = None,
    rank_weights: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> SearchResult:
    """The time budget limits simulation only: every GPU type and count is always solved and bounded."""
    settings, report = job.search, progress or (lambda phase, done, total: None)
    deadline = time.monotonic() + settings.time_budget_s

    def out_of_time() -> bool:
        return time.monotonic() > deadline

    spaces = spaces_of(job, tables)
    candidates = bounded_candidates(spaces, report)
    if candidates is None:
        reasons = tuple(reason for space in spaces for reason in why_infeasible(space))
        return SearchResult(
            status="infeasible", objective=settings.objective, gap=0, feasible_layouts=0, simulated=0, reasons=reasons
        )

    report("rerank", 0, 1)
    trials = tune_order(candidates, rank_weights or DEFAULT_RANK_WEIGHTS, settings.seed, out_of_time)
    for number in shortlist(candidates, min(trials, key=lambda trial: trial.value).weights, settings.top):
        candidates.value(number)
    gap = _prove(candidates, settings.top, out_of_time, report)

    best = candidates.ranked(candidates.simulated)[: settings.top]
    estimates = [estimate_layout(*candidates.layout(number)) for number in best]
    return SearchResult(
        status="proven" if gap is None else "budget",
        objective=settings.objective,
        gap=gap or 0.0,
        feasible_layouts=len(candidates.bounds),
        simulated=len(candidates.simulated),
        plans=tuple(Plan(**dict(estimate), rank=rank) for rank, estimate in enumerate(estimates, start=1)),
        trials=tuple(trials),
    )


def spaces_of(job: Job, tables: Mapping[str, CostTable] | None = None) -> list[Space]:
    """One for each GPU type."""
    workloads = [workload_of(job, index, (tables or {}).get(gpu.name)) for index, gpu in enumerate(job.cluster.gpus)]
    if job.search.objective == "cost":
        for workload in workloads:
            checked_price(workload)
    return [Space(workload, job.layout, job.search, gpu_counts(job)) for workload in workloads]


def bounded_candidates(spaces: list[Space], report: Progress) -> Candidates | None:
    batches: list[Batch] = []
    done, total, layouts = 0, sum(len(space.pipelines) for space in spaces), 0
    for space in spaces:
        prices = LayoutPrices(Pricer(space.workload))
        for feasible in feasible_layouts(space):
            layouts += len(feasible.layouts)
            check_limit(layouts, MAX_FEASIBLE_LAYOUTS, "feasible layouts", field="layout", fix="Pin an axis, or sweep.")
            if feasible.layouts:
                batches.append(bounded(prices, feasible, space.settings.objective))
            done += 1
            report("solve", done, total)
    return Candidates(batches, spaces[0].settings.objective) if batches else None


def _prove(candidates: Candidates, top: int, out_of_time: Callable[[], bool], report: Progress) -> float | None:
    """Simulate in order of bound, until no bound is below the last of the best `top`.

    Returns None then, or else the gap: by what fraction a layout not yet simulated could still beat that last one.
    """
    order = np.argsort(candidates.bounds, kind="stable")
    bounds = candidates.bounds[order]
    best = [-value for value in heapq.nsmallest(top, candidates.simulated.values())]
    heapq.heapify(best)
    for position, number in enumerate(order.tolist()):
        if number in candidates.simulated:
            continue
        cutoff = -best[0]
        if bounds[position] > cutoff:
            break
        if out_of_time():
            return float(1 - bounds[position] / cutoff)
        report("simulate", position, int(np.searchsorted(bounds, cutoff, side="right")))
        heapq.heappushpop(best, -candidates.value(number))
    return None
