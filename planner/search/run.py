"""A search, top to bottom: solve, bound, rerank, simulate whatever the bound cannot rule out, and refine."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile, zip_longest

import numpy as np

from ...models.base.limits import check_limit
from ...models.costs.step import LayoutPrices
from ...models.estimates.estimate import estimate_layout
from ...models.hardware.table import CostTable
from ...models.inputs.jobs import gpu_counts
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate, Origin, Plan, SearchResult
from .best_first import ALWAYS_FILLED, Progress
from .candidates import Batch, Candidates, bounded, checked_price, objective_value, peak_step_s
from .explain import why_infeasible
from .hints import Hinter
from .leeway import with_leeway
from .listing import best_of_each_gpu, prove
from .refine.finalists import Entry, refine_finalists
from .rerank import default_rank_weights, shortlist, tune_order
from .solve import Feasible, feasible_for
from .space import Space

MAX_FEASIBLE_LAYOUTS = 2_000_000
PRICED_AT_ONCE = 200_000  # layouts
NEAR_TIE = 0.01
REAL_HEADROOM = 0.1  # of the GPU's memory, beyond what the first plan has to spare


def run_search(
    job: Job,
    *,
    tables: Mapping[str, CostTable] | None = None,
    rank_weights: Mapping[str, float] | None = None,
    progress: Progress | None = None,
    hints: bool = False,
) -> SearchResult:
    settings, report = job.search, progress or _silent
    out_of_time = timer(settings.time_budget_s)
    by_gpu = [with_leeway(space) for space in spaces_of(job, tables)]
    spaces = [space for each in by_gpu for space in each]
    candidates, unsolved = bounded_candidates(spaces, report, out_of_time)

    finalists: list[int] = []
    trials, gap, warnings = [], None, []
    if candidates:
        report("rerank", 0, 1)
        trials = tune_order(candidates, rank_weights or default_rank_weights(), settings.seed, out_of_time)
        tuned = min(trials, key=lambda trial: trial.value).weights
        for number in shortlist(candidates, tuned, min(settings.top, ALWAYS_FILLED)):
            candidates.value(number)
        finalists, gap = prove(candidates, settings.top, settings.distinct, out_of_time, report)
        if unsolved:
            gap = max(gap or 0.0, 1 - min(map(_least_value, set(unsolved))) / candidates.value(finalists[-1]))
            warnings.append(f"the time budget ran out with {len(unsolved):,} pipelines (pp, vpp, schedule) unsolved")

    entries = [_entry(candidates, number) for number in finalists if candidates]
    rescued = 0
    if settings.refine:
        entries, rescued, cut_short = refine_finalists(spaces, candidates, finalists, out_of_time, report)
        if cut_short:
            warnings.append("the time budget ran out before every layout was refined; raise search.time_budget_s")
    hinter = Hinter(job, lambda changed: _best_entry(changed, tables, out_of_time), lambda: not hints or out_of_time())
    if not entries:
        return SearchResult(
            status="infeasible",
            objective=settings.objective,
            gap=0,
            feasible_layouts=0,
            simulated=0,
            reasons=tuple(reason for own, *_ in by_gpu for reason in why_infeasible(own)),
            hints=tuple(hinter.fitting()),
        )
    if not candidates:
        warnings.append("no balanced layout fits; these plans fit by their own layers or recompute on each stage")
    in_time = takewhile(lambda pair: pair[0] <= ALWAYS_FILLED or not out_of_time(), enumerate(entries, start=1))
    plans = tuple(_plan(entry, rank) for rank, entry in in_time)
    if len(plans) < len(entries):
        gap = gap or 0.0
    if gap is not None and ALWAYS_FILLED <= len(plans) < settings.top:
        warnings.append(f"the time budget ran out with {len(plans):,} of the {settings.top:,} places filled")
    others = _unlisted_gpus(candidates, plans, out_of_time) if candidates and len(by_gpu) > 1 else ()
    return SearchResult(
        status="proven" if gap is None else "budget",
        objective=settings.objective,
        gap=gap or 0.0,
        feasible_layouts=rescued + (len(candidates.bounds) if candidates else 0),
        simulated=rescued + (len(candidates.simulated) if candidates else 0),
        warnings=tuple(warnings),
        plans=plans,
        trials=tuple(trials),
        hints=tuple(hinter.quicker(entries[0])),
        roomy_rank=_roomy_rank(entries, plans),
        best_by_gpu=others,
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
    waiting: list[tuple[Space, Feasible]] = []
    batches: list[Batch] = []
    total, layouts, gpu_types = len(turns), 0, len({space.workload.gpu.name for space in spaces})

    def may_stop(done: int, found: int) -> bool:
        return found >= min(settings.top, ALWAYS_FILLED) and done >= gpu_types and out_of_time()

    while turns and not may_stop(total - len(turns), layouts):
        space, pipeline = turns.popleft()
        feasible = feasible_for(space, pipeline)
        layouts += len(feasible.layouts)
        check_limit(layouts, MAX_FEASIBLE_LAYOUTS, "feasible layouts", field="layout", fix="Pin an axis, or sweep.")
        # Prices take most of a search's memory, so a large one allocates them once it is known to be within limits.
        if feasible.layouts and layouts > PRICED_AT_ONCE:
            waiting.append((space, feasible))
        elif feasible.layouts:
            batches.append(bounded(prices[space], feasible, settings.objective))
        report("solve", total - len(turns), total)
    for space, feasible in waiting:
        if batches and out_of_time():
            turns.append((space, feasible.pipeline))
        else:
            batches.append(bounded(prices[space], feasible, settings.objective))
    return Candidates(batches, settings.objective) if batches else None, [space for space, _ in turns]


def _silent(phase: str, done: int, total: int) -> None:
    pass


def _entry(candidates: Candidates, number: int) -> Entry:
    return Entry(candidates.value(number), *candidates.layout(number))


def _best_entry(job: Job, tables: Mapping[str, CostTable] | None, out_of_time: Callable[[], bool]) -> Entry | None:
    """Of the balanced layouts."""
    spaces = [wider for space in spaces_of(job, tables) for wider in with_leeway(space)]
    candidates, _ = bounded_candidates(spaces, _silent, out_of_time)
    return _entry(candidates, *prove(candidates, 1, False, out_of_time, _silent).numbers) if candidates else None


def _unlisted_gpus(
    candidates: Candidates, plans: Sequence[Plan], out_of_time: Callable[[], bool]
) -> tuple[Estimate, ...]:
    bests = map(candidates.layout, best_of_each_gpu(candidates, out_of_time))
    listed = {plan.gpu for plan in plans}
    return tuple(estimate_layout(workload, layout) for workload, layout in bests if workload.gpu.name not in listed)


def _roomy_rank(entries: Sequence[Entry], plans: Sequence[Plan]) -> int | None:
    def spare(plan: Plan) -> float:
        return 1 - plan.peak_memory_gib / plan.capacity_gib

    tied = [
        plan for plan, entry in zip(plans, entries, strict=False) if entry.value <= entries[0].value * (1 + NEAR_TIE)
    ]
    roomiest = max(tied, key=spare)
    return roomiest.rank if spare(roomiest) >= spare(plans[0]) + REAL_HEADROOM else None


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
