"""The ways to seat a job's ranks that a search tries: whole racks or a part of each, and either rank order."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ...models.layout.seating import REPLICAS_OUTERMOST, idle_gpus_of, tiling_part
from .space import Space


def seatings(space: Space) -> list[Space]:
    """Unless the job says which: every GPU at work, and of whole racks also the part that powers of two tile."""
    gpu, pins = space.workload.gpu, space.pins
    if pins.gpus_per_rack or pins.idle_gpus is not None:
        return _leaving_idle(space, pins.gpus_per_rack if gpu.has_racks else None, space.num_gpus)
    whole = tuple(count for count in space.num_gpus if gpu.has_racks and count % gpu.gpus_per_node == 0)
    if not space.settings.use_all_gpus:  # what it leaves is not paid for, but it has no further rack to spread over
        largest = max(space.num_gpus)
        return [_arranged(space, most_racks=largest // gpu.gpus_per_node) if largest in whole else space]
    part = tiling_part(gpu)
    if part == gpu.gpus_per_node or part % gpu.host_gpus:
        return [space]
    return [space, *(other for other in _leaving_idle(space, part, whole) if other.has_pipelines)]


def with_rank_orders(space: Space) -> list[Space]:
    """Also with the replicas outermost, where that changes which axis crosses oversubscribed pods."""
    workload, seating = space.workload, space.workload.seating
    if space.pins.rank_order or workload.framework.reorders_ranks == "never" or not seating.has_narrow_uplinks:
        return [space]
    counts = tuple(count for count in space.num_gpus if count + seating.arrangement.idle_gpus > (seating.pod_gpus or 0))
    other = replace(_arranged(space, rank_order=REPLICAS_OUTERMOST), num_gpus=counts)
    if not (counts and other.has_pipelines):
        return [space]
    # With one stage, or one replica, the two orders are the same.
    pp = sorted({pipeline.pp for pipeline in other.pipelines} - {1})
    dp = sorted({size for stages in pp for size in other.domains(stages)["dp"]} - {1})
    pins = space.pins.model_copy(update={"pp": tuple(pp), "dp": tuple(dp)})
    return [space, replace(other, pins=pins)] if dp else [space]


def _leaving_idle(space: Space, gpus_per_rack: int | None, counts: tuple[int, ...]) -> list[Space]:
    """A space's `num_gpus` are its ranks, so there is one for each number of idle GPUs."""
    ranks_by_idle: dict[int, list[int]] = defaultdict(list)
    for count in counts:
        idle = idle_gpus_of(space.workload.gpu, count, gpus_per_rack, space.pins.idle_gpus)
        ranks_by_idle[idle].append(count - idle)
    return [
        replace(_arranged(space, gpus_per_rack=gpus_per_rack, idle_gpus=idle), num_gpus=tuple(ranks))
        for idle, ranks in ranks_by_idle.items()
    ]


def _arranged(space: Space, **changes: Any) -> Space:
    workload = space.workload
    return replace(space, workload=replace(workload, arrangement=workload.arrangement._replace(**changes)))
