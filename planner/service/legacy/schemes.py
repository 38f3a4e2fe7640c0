"""Tab 1's best schemes for one GPU type. This runs in a worker.

A job's pins cannot describe that API's layouts, whose micro-batch follows from dp and whose recomputed layers follow
from pp. They are few, so they are listed here, and the engine's own rules, memory terms, bound and timeline judge them.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ....models.arithmetic import ARRAYS
from ....models.axes import Axes, axes_of
from ....models.costs.bound import lower_bound
from ....models.costs.pieces import Pricer
from ....models.costs.step import MAX_TIMELINE_PASSES, LayoutPrices, StepCosts
from ....models.estimate import estimate_layout
from ....models.job import Job
from ....models.layout import Layout
from ....models.memory.stages import MemoryTerms, heaviest_loads
from ....models.results import Estimate
from ....models.values import GIB
from ....models.workload import Workload
from ...api import Database, Progress, active_workload
from ...search.space import MAX_PP, MAX_TP
from .layouts import Parallel, layout_of, parallel_of
from .requests import SimTrain

SCHEMES_PER_GPU = 5
TIE_DIGITS = 9
# An objective is the step's time and the GPU count, each to a power.
OBJECTIVE_POWERS = {"time": (1, 0), "gpu_hours": (1, 1), "balanced": (2, 1)}


class BestSchemes(NamedTuple):
    estimates: list[Estimate]
    proven: bool


class _Candidate(NamedTuple):
    layout: Layout
    utilisation: float  # of memory, with the margin
    bound_s: float
    costs: StepCosts
    row: int  # in `costs`


def best_schemes(
    job: Job, db: Database, train: SimTrain, pod_sizes: list[int], margin: float, budget_s: float, progress: Progress
) -> BestSchemes:
    """Simulates layouts in the order of their lower bounds, until no other can be among the best."""
    deadline_s = time.monotonic() + budget_s
    workload, by_pp = active_workload(job, db), defaultdict(list)
    for pod_size, zero in product(pod_sizes, sorted({train.zero, 3} if train.use_zero else {0})):
        for parallel in _parallels(workload, train, pod_size):
            by_pp[parallel.pp].append(layout_of(workload, train, parallel, zero))
    prices = LayoutPrices(Pricer(workload))
    candidates = [each for layouts in by_pp.values() for each in _feasible(prices, train, layouts, margin)]
    candidates.sort(key=lambda each: _score(train, each.layout, each.bound_s))
    best: list[tuple[tuple[float, ...], Layout]] = []
    proven = True
    for done, (layout, utilisation, bound_s, costs, row) in enumerate(candidates):
        if len(best) == SCHEMES_PER_GPU:
            if _score(train, layout, bound_s) > best[-1][0][0]:
                break
            if time.monotonic() > deadline_s:
                proven = False
                break
        progress("simulate", done, len(candidates))
        step_time_s = costs.simulate(row)[0] if train.tab1_enable_timeline_rerank else bound_s
        best.append(((_score(train, layout, step_time_s), *_tie_breaks(train, layout, utilisation)), layout))
        best = sorted(best, key=lambda ranked: ranked[0])[:SCHEMES_PER_GPU]
    return BestSchemes([estimate_layout(workload, layout) for _, layout in best], proven)


def _feasible(prices: LayoutPrices, train: SimTrain, layouts: list[Layout], margin: float) -> list[_Candidate]:
    """Of layouts that share one pipeline."""
    workload = prices.pricer.workload
    pipeline, capacity = workload.pipeline_of(layouts[0]), workload.gpu.memory_gib * GIB
    axes = Axes(*np.array([axes_of(layout) for layout in layouts], dtype=float).T)
    terms = MemoryTerms(ARRAYS, workload, pipeline, axes)
    stages = [terms.stage(load) for load in heaviest_loads(workload, pipeline)]
    utilisations = ARRAYS.maximum(*(stage.allocated for stage in stages)) * (1 + margin) / capacity
    holds = ARRAYS.all_of(
        utilisations <= train.tab1_max_hbm_util,
        *(stage.peak <= capacity for stage in stages),  # a small margin may not cover the context and fragmentation
        *(rule.holds for rule in workload.rules(ARRAYS, pipeline, axes)),
        axes.micro_batches(train.global_batch_size) * pipeline.pp <= MAX_TIMELINE_PASSES,
    )
    if not (kept := np.flatnonzero(holds).tolist()):
        return []
    costs = StepCosts(prices, pipeline, [axes_of(layouts[index]) for index in kept])
    bounds_s = lower_bound(costs).step_s
    return [
        _Candidate(layouts[index], utilisations[index], bounds_s[row], costs, row) for row, index in enumerate(kept)
    ]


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


def _score(train: SimTrain, layout: Layout, step_time_s: float) -> float:
    time_power, gpus_power = OBJECTIVE_POWERS[train.tab1_optimize_objective]
    return float(f"{step_time_s**time_power * layout.num_gpus**gpus_power:.{TIE_DIGITS}e}")


def _tie_breaks(train: SimTrain, layout: Layout, utilisation: float) -> tuple[float, ...]:
    dp, _, pp, ep = parallel_of(layout)
    preference = {"dp": -dp, "pp_ep": -pp * ep, "balanced": max(dp / (pp * ep), pp * ep / dp)}
    return (
        utilisation < train.tab1_min_hbm_util,
        abs(utilisation - train.tab1_target_hbm_util),
        preference[train.tab1_same_cards_preference],
    )
