"""The fewest GPUs that fit a job or finish it by a deadline, and the soonest for a cost, all by balanced layouts.

Neither is monotone in the count: 96 GPUs may have no layout where 64 and 128 do. So every count below the answer is
ruled out, by the solver, by the bound or by the timeline.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.values import SECONDS_PER_DAY, SECONDS_PER_HOUR, Objective
from ...models.costs.step import LayoutPrices
from ...models.jobs.job import Cluster, Job, SearchSettings
from .best_first import best_first
from .candidates import Candidates, bounded, checked_price, peak_step_s
from .solve import Feasible, feasible_for, fewest_gpus
from .space import SERVER_GPUS, Space, is_power_of_two, odd_factor


class Size(NamedTuple):
    num_gpus: int | None  # None: no count will do
    proven: bool  # else the time budget ran out, and another count might do better


def counts_to_try(job: Job, space: Space) -> tuple[int, ...]:
    """The job's own list; else part of one server, or whole servers, up to `max_gpus`."""
    if job.search.batch_tolerance:
        fix = "Leave it out, or give `search` the count that this finds."
        raise InputError("sizing keeps the global batch", field="search.batch_tolerance", fix=fix)
    if len(job.cluster.num_gpus) > 1:
        return tuple(sorted(job.cluster.num_gpus))
    most, server = job.search.max_gpus, min(space.workload.gpu.gpus_per_node, SERVER_GPUS)
    counts = {*range(1, min(server, most + 1)), *range(server, most + 1, server)}
    return tuple(filter(space.can_use, sorted(counts)))


def fewest_that_fit(space: Space) -> Size:
    return Size(_doublings_first(space, space.num_gpus, fewest_gpus), proven=True)


def fewest_in_time(space: Space, days: float, out_of_time: Callable[[], bool]) -> Size:
    """With `reliability`, the days count failures. The time budget never cuts the powers of two short."""
    workload, train = space.workload, space.workload.train
    assert train.total_steps
    step_limit_s = days * SECONDS_PER_DAY / train.total_steps
    counts = np.array(space.num_gpus)
    counts = counts[peak_step_s(workload, counts) <= step_limit_s]
    prices, proven = LayoutPrices(workload), True

    def fewest(part: Space) -> int | None:
        nonlocal proven
        best = inf
        for pipeline in part.pipelines:
            left = tuple(count for count in part.num_gpus if count < best and count % pipeline.pp == 0)
            if left and out_of_time() and not all(map(is_power_of_two, part.num_gpus)):
                proven = False
                break
            if left and (feasible := feasible_for(replace(part, num_gpus=left), pipeline)).layouts:
                best = min(best, _fewest_within(*_priced(prices, feasible), step_limit_s))
        return None if best == inf else int(best)

    num_gpus = _doublings_first(space, counts.tolist(), fewest)
    return Size(num_gpus, proven)


def _fewest_within(candidates: Candidates, sizes: np.ndarray, step_limit_s: float) -> float:
    """A layout's value is its GPU count, or infinite if it is too slow. Of one count, the quickest bound goes first."""
    hopeful = [n for n in np.argsort(candidates.bounds, kind="stable").tolist() if candidates.bounds[n] <= step_limit_s]

    def size(place: int) -> tuple[float]:
        return (sizes[hopeful[place]] if candidates.value(hopeful[place]) <= step_limit_s else inf,)

    return min(
        (size(place)[0] for place in best_first(sizes[hopeful], size, 1, settle_ties=False).numbers), default=inf
    )


def soonest_for(space: Space, max_cost: float, out_of_time: Callable[[], bool]) -> Size:
    """With `reliability`, the cost counts failures. The time budget never cuts the powers of two short."""
    workload, steps = space.workload, space.workload.train.total_steps
    assert steps
    most_gpu_s = max_cost / checked_price(workload) * SECONDS_PER_HOUR / steps  # in one step
    prices, best_s, best = LayoutPrices(workload), inf, None
    space.pipelines  # noqa: B018 - raises if the pins suit no count
    for doublings in (True, False):
        part = replace(space, num_gpus=tuple(n for n in space.num_gpus if is_power_of_two(n) == doublings))
        for pipeline in part.pipelines if part.num_gpus and part.has_pipelines else ():
            counts = np.array([count for count in part.num_gpus if count % pipeline.pp == 0])
            peak_s = peak_step_s(workload, counts)
            left = tuple(counts[(peak_s < best_s) & (peak_s * counts <= most_gpu_s)].tolist())
            if left and out_of_time() and not doublings:
                return Size(best, proven=False)
            if left and (feasible := feasible_for(replace(part, num_gpus=left), pipeline)).layouts:
                candidates, sizes = _priced(prices, feasible)
                affordable = np.flatnonzero(candidates.bounds * sizes <= most_gpu_s)
                for number in affordable[np.argsort(candidates.bounds[affordable], kind="stable")].tolist():
                    if candidates.bounds[number] >= best_s:
                        break
                    if (step_s := candidates.value(number)) < best_s and step_s * sizes[number] <= most_gpu_s:
                        best_s, best = step_s, int(sizes[number])
    return Size(best, proven=True)


def _priced(prices: LayoutPrices, feasible: Feasible) -> tuple[Candidates, np.ndarray]:
    """Also the GPU count of each."""
    sizes = np.array([axes.mesh.stage_gpus * feasible.pipeline.pp for axes in feasible.layouts])
    return Candidates([bounded(prices, feasible, "time")], "time"), sizes


def plain_counts(job: Job, space: Space) -> tuple[int, ...]:
    """Those listed; or else those whose odd factor is 3, or divides the batch or a rack."""
    if len(job.cluster.num_gpus) > 1:
        return space.num_gpus
    wholes = (3, job.train.global_batch_size, space.workload.gpu.gpus_per_node)
    return tuple(n for n in space.num_gpus if any(whole % odd_factor(n) == 0 for whole in wholes))


def rounder_counts(job: Job, space: Space, fewest: int) -> tuple[int, ...]:
    """Larger counts that may need fewer GPU-hours: those listed, or the plain ones up to twice as many."""
    most = inf if len(job.cluster.num_gpus) > 1 else 2 * fewest
    return tuple(count for count in plain_counts(job, space) if fewest < count <= most)


def job_on(job: Job, space: Space, counts: tuple[int, ...], objective: Objective, top: int) -> Job:
    """The search on the space's GPU. A small time budget could leave it a late plan."""
    workload = space.workload
    cluster = Cluster(gpus=(workload.gpu,), num_gpus=counts, prices_per_gpu_hour=(workload.price_per_gpu_hour,))
    budget_s = max(job.search.time_budget_s, SearchSettings().time_budget_s)
    search = job.search.model_copy(
        update={"objective": objective, "top": top, "time_budget_s": budget_s, "use_all_gpus": True}
    )
    return job.model_copy(update={"cluster": cluster, "search": search})


def _doublings_first(space: Space, allowed: Sequence[int], fewest: Callable[[Space], int | None]) -> int | None:
    """Powers of two have few pipelines, and their answer leaves few other counts to rule out."""
    best = None
    space.pipelines  # noqa: B018 - raises if the pins suit no count
    for doublings in (True, False):
        counts = tuple(n for n in allowed if is_power_of_two(n) == doublings and n < (best or inf))
        if counts and (part := replace(space, num_gpus=counts)).has_pipelines:
            best = fewest(part) or best
    return best
