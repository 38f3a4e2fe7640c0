"""A search, top to bottom: rank the refined layouts or the balanced ones, and report on the best."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

from ...models.costs.step import LayoutPrices
from ...models.estimates.estimate import estimate_layout
from ...models.hardware.table import CostTable
from ...models.inputs.jobs import gpu_counts
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Origin, Plan, SearchResult
from .best_first import ALWAYS_FILLED, Progress
from .candidates import Batch, Candidates, bounded, checked_price, least_value, mesh_of
from .explain import diagnose
from .hints import Hinter
from .leeway import with_leeway
from .listing import best_of_each_gpu, prove
from .recommend import recommend
from .refine.finalists import Entry, Ranking, Refiner
from .rerank import best_weights, default_rank_weights, shortlist, tune_order
from .solve import Feasible, check_layout_count, feasible_for
from .space import Space

PRICED_AT_ONCE = 200_000  # layouts
NEAR_TIE = 0.01
REAL_HEADROOM = 0.1  # of the GPU's memory, beyond what the first plan has to spare


class _Effort(NamedTuple):
    weights: Mapping[str, float]  # of the order of the work
    seed: int | None  # None: they are not tuned further
    out_of_time: Callable[[], bool]
    report: Progress


def run_search(
    job: Job,
    *,
    tables: Mapping[str, CostTable] | None = None,
    rank_weights: Mapping[str, float] | None = None,
    progress: Progress | None = None,
    hints: bool = False,
    certified: bool = True,
) -> SearchResult:
    """Without `certified`, the finalists are not polished and there is no `gap_any_split`."""
    settings, out_of_time = job.search, timer(job.search.time_budget_s)
    by_gpu = [with_leeway(space) for space in spaces_of(job, tables)]
    spaces = [space for each in by_gpu for space in each]
    effort = _Effort(rank_weights or default_rank_weights(), settings.seed, out_of_time, progress or _silent)
    ranking = _refined(job, spaces, effort, certified) if settings.refine else _balanced(spaces, effort)
    entries, gap, warnings = ranking.entries, ranking.gap, list(ranking.warnings)
    hinter = Hinter(job, lambda changed: best_entry(changed, tables, out_of_time), lambda: not hints or out_of_time())
    if not entries:
        diagnoses = [diagnose(job, own, out_of_time) for own, *_ in by_gpu]
        return SearchResult(
            status="infeasible",
            objective=settings.objective,
            gap=0,
            feasible_layouts=0,
            simulated=0,
            reasons=tuple(reason for each in diagnoses for reason in each.reasons),
            hints=tuple(hinter.fitting(change for each in diagnoses for change in each.changes)),
        )
    in_time = takewhile(lambda pair: pair[0] <= ALWAYS_FILLED or not out_of_time(), enumerate(entries, start=1))
    plans = tuple(_plan(entry, rank) for rank, entry in in_time)
    if len(plans) < len(entries):
        gap = gap or 0.0
    if gap is not None and ALWAYS_FILLED <= len(plans) < settings.top:
        warnings.append(f"the time budget ran out with {len(plans):,} of the {settings.top:,} places filled")
    listed, entries = {plan.gpu for plan in plans}, entries[: len(plans)]
    unlisted = (entry for entry in ranking.best_by_gpu if entry.workload.gpu.name not in listed)
    recommended = recommend(plans, [entry.value for entry in entries], [entry.workload for entry in entries])
    return SearchResult(
        status="proven" if gap is None else "budget",
        objective=settings.objective,
        gap=gap or 0.0,
        gap_any_split=None if ranking.least is None else max(1 - ranking.least / entries[0].value, 0.0),
        feasible_layouts=ranking.feasible,
        simulated=ranking.simulated,
        warnings=tuple(warnings),
        plans=plans,
        trials=tuple(ranking.trials),
        hints=tuple(hinter.quicker(entries[0])),
        roomy_rank=_roomy_rank(entries, plans),
        best_by_gpu=tuple(estimate_layout(entry.workload, entry.layout) for entry in unlisted),
        recommended_rank=recommended.rank,
        recommended_because=recommended.because,
    )


def _balanced(spaces: list[Space], effort: _Effort) -> Ranking:
    """Layers split evenly, under the job's own software settings."""
    settings, (weights, seed, out_of_time, report) = spaces[0].settings, effort
    candidates, unsolved = bounded_candidates(spaces, report, out_of_time)
    if not candidates:
        return Ranking([])
    trials, warnings = [], []
    if seed is not None:
        report("rerank", 0, 1)
        trials = tune_order(candidates, weights, seed, out_of_time)
        weights = best_weights(trials)
    for number in shortlist(candidates, weights, min(settings.top, ALWAYS_FILLED)):
        candidates.value(number)
    finalists, gap = prove(candidates, settings.top, settings.distinct, out_of_time, report)
    if unsolved:
        gap = max(gap or 0.0, 1 - min(map(least_value, set(unsolved))) / candidates.value(finalists[-1]))
        warnings.append(f"the time budget ran out with {len(unsolved):,} pipelines (pp, vpp, schedule) unsolved")
    others = best_of_each_gpu(candidates, out_of_time) if len({space.workload.gpu.name for space in spaces}) > 1 else []
    entries, by_gpu = (
        [Entry(candidates.value(n), *candidates.layout(n)) for n in each] for each in (finalists, others)
    )
    return Ranking(entries, gap, len(candidates.bounds), len(candidates.simulated), trials, by_gpu, None, warnings)


def _refined(job: Job, spaces: list[Space], effort: _Effort, certified: bool) -> Ranking:
    """If time runs out with places empty, balanced layouts fill them. Only a finished search says that nothing fits."""
    ranking, places = Refiner(job, spaces, *effort).ranking(certified), min(job.search.top, ALWAYS_FILLED)
    if ranking.gap is None or len(ranking.entries) >= places:
        return ranking
    plain = _balanced(spaces, effort._replace(seed=None if ranking.trials else effort.seed))
    if not (ranking.entries or plain.entries):
        first = job.model_copy(update={"search": job.search.model_copy(update={"top": 1})})
        found = Refiner(first, spaces, *effort._replace(out_of_time=lambda: False)).ranking()
        return found._replace(gap=None if job.search.top == 1 or not found.entries else 1.0)
    taken = {mesh_of(entry.workload, entry.layout.pp, entry.layout) for entry in ranking.entries}
    spare = [entry for entry in plain.entries if entry.layout not in [own.layout for own in ranking.entries]]
    spare.sort(key=lambda entry: mesh_of(entry.workload, entry.layout.pp, entry.layout) in taken)
    entries = sorted([*ranking.entries, *spare][:places], key=lambda entry: entry.value)
    least = min(map(least_value, spaces)) if ranking.least is None else ranking.least
    warning = "the time budget ran out early, so some plans have balanced splits and the job's own software settings"
    return Ranking(
        entries,
        1 - least / entries[-1].value,
        max(ranking.feasible, plain.feasible),
        ranking.simulated + plain.simulated,
        ranking.trials or plain.trials,
        plain.best_by_gpu,
        least,
        [warning],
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
        check_layout_count(layouts)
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


def best_entry(job: Job, tables: Mapping[str, CostTable] | None, out_of_time: Callable[[], bool]) -> Entry | None:
    job = job.model_copy(update={"search": job.search.model_copy(update={"top": 1})})
    spaces = [wider for space in spaces_of(job, tables) for wider in with_leeway(space)]
    effort = _Effort(default_rank_weights(), None, out_of_time, _silent)
    ranking = Refiner(job, spaces, *effort).ranking(certified=False) if job.search.refine else _balanced(spaces, effort)
    return next(iter(ranking.entries), None)


def _roomy_rank(entries: Sequence[Entry], plans: Sequence[Plan]) -> int | None:
    def spare(plan: Plan) -> float:
        return 1 - plan.peak_memory_gib / plan.capacity_gib

    tied = [
        plan for plan, entry in zip(plans, entries, strict=False) if entry.value <= entries[0].value * (1 + NEAR_TIE)
    ]
    roomiest = max(tied, key=spare)
    return roomiest.rank if spare(roomiest) >= spare(plans[0]) + REAL_HEADROOM else None


def _plan(entry: Entry, rank: int) -> Plan:
    plan = Plan(**dict(estimate_layout(entry.workload, entry.layout)), rank=rank)
    if entry.origin is None:
        return plan
    before = estimate_layout(entry.workload, entry.origin)
    origin = Origin(layout=entry.origin, step_time_s=before.step_time_s, peak_memory_gib=before.peak_memory_gib)
    return plan.model_copy(update={"refined_from": origin})
