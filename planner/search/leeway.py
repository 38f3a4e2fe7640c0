"""The GPU counts and global batches that `use_all_gpus: false` and `batch_tolerance` add to a search."""

from collections import defaultdict
from dataclasses import replace

from .seats import seatings, with_rank_orders
from .space import SERVER_GPUS, Space, divisors


def with_leeway(space: Space) -> list[Space]:
    """Each way to seat the ranks, at each batch. The job's own comes first."""
    return [ordered for seated in seatings(space) for wider in _by_batch(seated) for ordered in with_rank_orders(wider)]


def _by_batch(space: Space) -> list[Space]:
    """One space for each global batch, the job's own first. Counts that the pins suit in no way are left out."""
    settings, train = space.settings, space.workload.train
    if settings.use_all_gpus and not settings.batch_tolerance:
        return [space]
    counts_by_batch: dict[int, list[int]] = defaultdict(list, {train.global_batch_size: []})
    for count in space.num_gpus if settings.use_all_gpus else _counts_up_to(space):
        for batch in _nearby_batches(count, train.global_batch_size, settings.batch_tolerance):
            counts_by_batch[batch].append(count)
    spaces = []
    for batch, counts in counts_by_batch.items():
        moved = train.model_copy(update={"global_batch_size": batch})
        workload = replace(space.workload, train=moved, batch_scale=batch / train.global_batch_size)
        can_use = replace(space, workload=workload).can_use
        kept = tuple(count for count in counts if count in space.num_gpus or can_use(count))
        spaces.append(replace(space, workload=workload, num_gpus=kept))
    return [spaces[0], *(other for other in spaces[1:] if other.has_pipelines)]


def _counts_up_to(space: Space) -> list[int]:
    """Whole servers down to half of each ceiling, and powers of two below that."""
    server, counts = min(space.workload.gpu.gpus_per_node, SERVER_GPUS), set(space.num_gpus)
    for ceiling in space.num_gpus:
        step = server if ceiling > server else 1
        counts.update(range((ceiling // 2 // step + 1) * step, ceiling, step))
        counts.update(2**power for power in range(ceiling.bit_length()))
    return sorted(counts)


def _nearby_batches(count: int, batch: int, tolerance: float) -> set[int]:
    """The batch itself, and for each dp that the count allows, the multiple of it that is nearest."""
    nearest = {dp * round(batch / dp) for dp in divisors(count) if batch % dp}
    return {batch, *(other for other in nearest if abs(other - batch) <= tolerance * batch)}
