"""Tab 1's best schemes for one GPU type. This runs in a worker.

A job's pins cannot describe the legacy API's layouts, whose micro-batch follows from dp and whose recomputed layers
follow from pp. They are few, so they are listed here, and the engine's rules, memory, bound and timeline judge them.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import ARRAYS
from ....models.base.values import GIB
from ....models.costs.step import MAX_TIMELINE_PASSES, LayoutPrices
from ....models.estimates.estimate import estimate_layout
from ....models.jobs.job import Job
from ....models.jobs.results import Estimate
from ....models.layout.axes import AXIS_NAMES, axes_of, named_axes
from ....models.layout.layout import Layout
from ....models.memory.in_flight import heaviest_stages
from ....models.memory.stages import MemoryTerms
from ....models.workload.workload import Workload, launch_rules
from ...api import Database, Progress, active_workload
from ...search.best_first import Rank, best_first
from ...search.candidates import Candidates, bounded
from ...search.run import timer
from ...search.solve import Feasible
from ...search.space import MAX_PP, MAX_TP
from .layouts import Parallel, layout_of, parallel_of
from .requests import SimTrain

SCHEMES_PER_GPU = 5
TIE_DIGITS = 9


class BestSchemes(NamedTuple):
    estimates: list[Estimate]
    proven: bool


class _Scheme(NamedTuple):
    layout: Layout
    utilisation: float  # of memory, with the margin


def best_schemes(
    job: Job, db: Database, train: SimTrain, pod_sizes: list[int], margin: float, budget_s: float, progress: Progress
) -> BestSchemes:
    out_of_time, objective = timer(budget_s), train.tab1_optimize_objective
    workload, by_pp = active_workload(job, db), defaultdict(list)
    for pod_size, zero in product(pod_sizes, sorted({train.zero, 3} if train.use_zero else {0})):
        for parallel in _parallels(workload, train, pod_size):
            by_pp[parallel.pp].append(layout_of(workload, train, parallel, zero))
    prices, schemes, batches = LayoutPrices(workload), [], []
    for layouts in by_pp.values():
        feasible, fitting = _feasible(workload, train, layouts, margin)
        if fitting:
            schemes += fitting
            batches.append(bounded(prices, feasible, objective))
    if not schemes:
        return BestSchemes([], proven=True)
    candidates = Candidates(batches, objective)

    def rank(number: int) -> Rank:
        value = candidates.value(number) if train.tab1_enable_timeline_rerank else candidates.bounds[number]
        return _rounded(value), *_tie_breaks(train, *schemes[number])

    bounds = np.array([_rounded(bound) for bound in candidates.bounds])
    numbers, gap = best_first(bounds, rank, SCHEMES_PER_GPU, out_of_time=out_of_time, report=progress)
    return BestSchemes([estimate_layout(workload, schemes[number].layout) for number in numbers], proven=gap is None)


def _feasible(
    workload: Workload, train: SimTrain, layouts: list[Layout], margin: float
) -> tuple[Feasible, list[_Scheme]]:
    """Of layouts that share one pipeline."""
    pipeline, capacity = workload.setup.pipeline_of(layouts[0]), workload.gpu.memory_gib * GIB
    rows = [axes_of(layout).by_name() for layout in layouts]
    axes = named_axes({name: np.array([row[name] for row in rows], dtype=float) for name in AXIS_NAMES})
    terms = MemoryTerms(ARRAYS, workload, pipeline, axes)
    stages = [terms.stage(held) for held in heaviest_stages(workload.setup, pipeline)]
    utilisations = ARRAYS.maximum(*(stage.allocated for stage in stages)) * (1 + margin) / capacity
    peak_bytes = ARRAYS.maximum(*(stage.peak for stage in stages))
    holds = ARRAYS.all_of(
        utilisations <= train.tab1_max_hbm_util,
        peak_bytes <= capacity,  # a small margin may not cover the context and fragmentation
        *(rule.holds for rule in launch_rules(ARRAYS, workload, pipeline, axes)),
        axes.micro_batches(train.global_batch_size) * pipeline.pp <= MAX_TIMELINE_PASSES,
    )
    kept = np.flatnonzero(holds).tolist()
    feasible = Feasible(pipeline, [axes_of(layouts[index]) for index in kept], peak_bytes[kept])
    return feasible, [_Scheme(layouts[index], utilisations[index]) for index in kept]


def _parallels(workload: Workload, train: SimTrain, pod_size: int) -> Iterator[Parallel]:
    """Powers of two; a pod's odd factor goes to dp or to pp."""
    model = workload.model
    powers = [1 << shift for shift in range((pod_size & -pod_size).bit_length())]
    odd_factor = pod_size // powers[-1]
    tps = [tp for tp in powers if tp <= min(workload.gpu.gpus_per_node, MAX_TP)]
    pps = sorted({power * odd for power in powers for odd in (1, odd_factor)})
    eps = [ep for ep in powers if (model.experts.count if model.experts else 1) % ep == 0]
    for tp, pp, ep in product(tps, [pp for pp in pps if pp <= min(MAX_PP, model.num_layers)], eps):
        dp, left_over = divmod(pod_size, tp * pp * ep)
        if not left_over and tp * ep <= train.tab1_max_tp_ep_product and train.global_batch_size % (dp * ep) == 0:
            yield Parallel(dp, tp, pp, ep)


def _rounded(value: float) -> float:
    """Values that differ only by floating-point error must tie, so that the request's preferences decide."""
    return float(f"{value:.{TIE_DIGITS}e}")


def _tie_breaks(train: SimTrain, layout: Layout, utilisation: float) -> tuple[float, ...]:
    dp, _, pp, ep = parallel_of(layout)
    preference = {"dp": -dp, "pp_ep": -pp * ep, "balanced": max(dp / (pp * ep), pp * ep / dp)}
    return (
        utilisation < train.tab1_min_hbm_util,
        abs(utilisation - train.tab1_target_hbm_util),
        preference[train.tab1_same_cards_preference],
    )
