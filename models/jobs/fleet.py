"""A fleet with the jobs that are to share it, and the allocation that answers it."""

from typing import Literal

from pydantic import Field

from ..base.values import Frozen
from ..hardware.gpu import Gpu
from .job import Cluster, Job

FleetObjective = Literal["makespan", "cost"]
AllocationStatus = Literal["proven", "budget", "infeasible", "unknown"]


class Pool(Frozen):
    """GPUs of one type on one network. A job runs within one pool."""

    name: str
    gpu: Gpu
    num_gpus: int
    price_per_gpu_hour: float | None

    def cluster(self, num_gpus: int) -> Cluster:
        return Cluster(gpus=(self.gpu,), num_gpus=(num_gpus,), prices_per_gpu_hour=(self.price_per_gpu_hour,))


class FleetJob(Frozen):
    name: str
    job: Job  # its cluster counts for nothing
    deadline_days: float | None
    after: tuple[str, ...]  # jobs that must have ended before it starts
    pools: tuple[str, ...]  # those that it may run in
    num_gpus: tuple[int, ...]  # the sizes that it may have; empty: any


class Fleet(Frozen):
    name: str
    pools: tuple[Pool, ...]
    jobs: tuple[FleetJob, ...]
    objective: FleetObjective
    max_cost: float | None
    time_budget_s: float
    notes: tuple[str, ...] = Field((), exclude=True)  # what loose or absent values were taken as


class Booking(Frozen):
    """Where and when one job runs, at its expected step time and with its failures."""

    name: str
    pool: str
    gpu: str
    num_gpus: int
    start_day: float
    end_day: float
    likely_days: tuple[float, float]  # its length, at both ends of its plan's likely range
    deadline_days: float | None
    after: tuple[str, ...]
    gpu_hours: float
    cost: float | None
    plan_id: int


class PoolUse(Frozen):
    pool: str
    gpu: str
    num_gpus: int
    busy_share: float | None  # of its GPU-days until the last job ends; None without a schedule
    datasheet_only: bool


class Clash(Frozen):
    """One of the demands that cannot all be met."""

    demand: Literal["fit", "deadline_days", "after", "max_cost"]
    job: str | None = None
    value: float | str | None = None  # the days, the earlier job or the cost


class Allocation(Frozen):
    allocation_id: int | None = None  # None until stored
    name: str
    status: AllocationStatus
    objective: FleetObjective
    gap: float | None = None  # how much better any schedule of the same plans could be, as a fraction
    makespan_days: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    jobs: tuple[Booking, ...] = ()
    fleet: tuple[PoolUse, ...] = ()
    reasons: tuple[str, ...] = ()
    clashes: tuple[Clash, ...] = ()
    # Any one of these would let every demand be met.
    more_gpus: dict[str, int] = Field(default_factory=dict)  # by pool
    more_days: dict[str, float] = Field(default_factory=dict)  # by job; these deadlines move together
    more_cost: float | None = None
    warnings: tuple[str, ...] = ()
