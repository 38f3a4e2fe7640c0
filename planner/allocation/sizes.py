"""The sizes at which each job is searched, and the options that their stored searches give."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...models.base.values import SECONDS_PER_DAY, SECONDS_PER_HOUR
from ...models.jobs.fleet import Fleet, FleetJob, Pool
from ...models.jobs.job import Job
from ...models.jobs.outlook import expected_outlook
from ...models.jobs.results import Plan
from .problem import Option

SERVER_GPUS = 8


class Cell(NamedTuple):
    """One search: a job on some GPUs of a pool."""

    job: int
    pool: int
    num_gpus: int


def sizes_in(pool: Pool, most: int) -> list[int]:
    """Those that leave no scale-up domain in pieces that others cannot use: shares of one, and doublings of one."""
    domain = pool.gpu.gpus_per_node
    shares = (n for n in range(1, min(domain, most + 1)) if domain % n == 0)
    doublings = (domain << shift for shift in range((most // domain).bit_length()))
    return [*(n for n in shares if n.bit_count() == 1 or n % SERVER_GPUS == 0), *doublings]


def cells_of(fleet: Fleet) -> Iterator[Cell]:
    for job, pool in _pairs(fleet):
        entry, whole = fleet.jobs[job], fleet.pools[pool].num_gpus
        yield from (Cell(job, pool, count) for count in _sizes(entry, fleet.pools[pool], whole, also=[whole]))


def cells_if_grown(fleet: Fleet, pool: int, num_gpus: int) -> Iterator[Cell]:
    """Those that every pool of at least their size would have, up to `num_gpus`."""
    for job in (job for job, other in _pairs(fleet) if other == pool):
        yield from (Cell(job, pool, count) for count in _sizes(fleet.jobs[job], fleet.pools[pool], num_gpus))


def job_of(fleet: Fleet, cell: Cell) -> Job:
    return fleet.jobs[cell.job].job.model_copy(update={"cluster": fleet.pools[cell.pool].cluster(cell.num_gpus)})


def option_of(fleet: Fleet, cell: Cell, plan: Plan) -> Option:
    days = expected_outlook(plan).days
    assert days
    all_priced = all(pool.price_per_gpu_hour for pool in fleet.pools)
    price = all_priced and fleet.pools[cell.pool].price_per_gpu_hour
    return Option(cell.pool, cell.num_gpus, days, gpu_hours(cell.num_gpus, days) * (price or 1))


def gpu_hours(num_gpus: int, days: float) -> float:
    return num_gpus * days * SECONDS_PER_DAY / SECONDS_PER_HOUR


def _pairs(fleet: Fleet) -> Iterator[tuple[int, int]]:
    """Each job with each pool that it may run in, and that has its precision."""
    for job, entry in enumerate(fleet.jobs):
        for index, pool in enumerate(fleet.pools):
            if pool.name in entry.pools and pool.gpu.peak_tflops(entry.job.train.precision):
                yield job, index


def _sizes(entry: FleetJob, pool: Pool, most: int, also: Iterable[int] = ()) -> list[int]:
    if entry.num_gpus:
        return sorted(count for count in entry.num_gpus if count <= most)
    return sorted({*sizes_in(pool, most), *also})
