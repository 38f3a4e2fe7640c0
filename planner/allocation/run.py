"""An allocation, top to bottom: search each job at each size, schedule, explain if that fails, and store."""

import threading
from contextlib import closing
from typing import Any

from ...models.base.errors import InputError
from ...models.catalogue.evidence import datasheet_only
from ...models.inputs.fleets import FleetSource, load_fleet
from ...models.jobs.fleet import Allocation, Booking, Fleet, PoolUse
from ...models.jobs.outlook import likely_days
from ...storage.allocations import load_allocation, load_allocation_fleet, save_allocation, stale_allocation_ids
from ...storage.store import Store
from ...storage.tasks import TaskOutcome, end_task
from .. import api
from ..sweeps.run import Sweep
from .explain import explain_infeasible
from .menu import Menu, RunSweep
from .problem import Schedule, makespan_days
from .sizes import Cell, cells_of, gpu_hours
from .solver import best_schedule

OUT_OF_TIME = "The time budget ran out before a schedule was found or ruled out. Raise time_budget_s."


def allocate(
    fleet: FleetSource,
    db: api.Database = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: api.Progress | None = None,
) -> Allocation:
    """Each job's GPU type, size and start day; stored with its plans. When there is none, `reasons` says why.

    Searches run in this process, or in `workers` others, or on a Dask `scheduler`. Each is stored as it ends.
    """
    fleet, report = load_fleet(fleet), progress or _silent
    with api.opened(db, create=True) as store:
        allocation, table_ids = solve_fleet(fleet, store, _quietly(workers, scheduler, report), report)
        return save_allocation(store, fleet, allocation, table_ids)


def allocate_for_task(task_id: int, fleet: Fleet, db: api.Database, *, progress: api.Progress) -> None:
    """The service's task ends in the transaction that stores its allocation."""
    with api.opened(db) as store:
        allocation, table_ids = solve_fleet(fleet, store, _quietly(None, None, progress), progress)
        with store.writing():
            stored = save_allocation(store, fleet, allocation, table_ids)
            end_task(store, task_id, TaskOutcome("done", allocation_id=stored.allocation_id))


def replan_allocations(db: api.Database, progress: api.Progress) -> list[dict[str, Any]]:
    """One report for each stale allocation. Searches that are stored under today's cost tables are not repeated."""
    reports: list[dict[str, Any]] = []
    with api.opened(db) as store:
        for old_id in stale_allocation_ids(store):
            try:
                fleet = load_allocation_fleet(store, old_id)
                allocation, table_ids = solve_fleet(fleet, store, _quietly(None, None, progress), progress)
            except InputError as error:
                reports.append({"allocation_id": old_id, "error": str(error)})
                continue
            new = save_allocation(store, fleet, allocation, table_ids, replaces_allocation_id=old_id)
            reports.append({"allocation_id": old_id, "old": load_allocation(store, old_id).allocation, "new": new})
    return reports


def _quietly(workers: int | None, scheduler: str | None, progress: api.Progress) -> RunSweep:
    def run(sweep: Sweep) -> None:
        progress("searches", 0, len(sweep.waiting))
        with closing(sweep.start(workers, scheduler, threading.Event(), lambda note: None)) as finished:
            sweep.store(finished, lambda done: progress("searches", done, len(sweep.waiting)))

    return run


def solve_fleet(
    fleet: Fleet, store: Store, run_sweep: RunSweep, progress: api.Progress
) -> tuple[Allocation, dict[str, int | None]]:
    """Not yet stored. Also the cost table of each GPU."""
    menu, cells = Menu(fleet, store, run_sweep), list(cells_of(fleet))
    menu.search(cells)
    problem = menu.problem(cells)
    progress("scheduling", 0, 1)
    outcome = best_schedule(problem, fleet.objective, fleet.time_budget_s) if all(problem.options) else None
    schedule = outcome and outcome.schedule
    allocation = Allocation(
        name=fleet.name,
        status=outcome.status if outcome else "infeasible",
        objective=fleet.objective,
        fleet=_pool_uses(menu, schedule),
    )
    answer: dict[str, Any]
    if outcome and schedule:
        jobs = tuple(_bookings(menu, schedule))
        costs = [job.cost for job in jobs if job.cost is not None]
        answer = {"gap": outcome.gap, "makespan_days": makespan_days(schedule), "jobs": jobs}
        answer |= {
            "gpu_hours": sum(job.gpu_hours for job in jobs),
            "cost": sum(costs) if len(costs) == len(jobs) else None,
        }
    elif allocation.status == "unknown":
        answer = {"reasons": (OUT_OF_TIME,)}
    else:
        progress("explaining", 0, 1)
        answer = explain_infeasible(menu, cells, problem)
    return allocation.model_copy(update=answer | {"warnings": tuple(menu.warnings())}), menu.table_ids


def _bookings(menu: Menu, schedule: Schedule) -> list[Booking]:
    bookings = []
    for job, (entry, slot) in enumerate(zip(menu.fleet.jobs, schedule, strict=True)):
        option, pool = slot.option, menu.fleet.pools[slot.option.pool]
        plan = menu.plan(Cell(job, option.pool, option.num_gpus))
        hours, likely = gpu_hours(option.num_gpus, option.days), likely_days(plan)
        assert likely and plan.plan_id
        bookings.append(
            Booking(
                name=entry.name,
                pool=pool.name,
                gpu=pool.gpu.name,
                num_gpus=option.num_gpus,
                start_day=slot.start_day,
                end_day=slot.end_day,
                likely_days=likely,
                deadline_days=entry.deadline_days,
                after=entry.after,
                gpu_hours=hours,
                cost=pool.price_per_gpu_hour and pool.price_per_gpu_hour * hours,
                plan_id=plan.plan_id,
            )
        )
    return bookings


def _pool_uses(menu: Menu, schedule: Schedule | None) -> tuple[PoolUse, ...]:
    def gpu_days(pool: int) -> float:
        return sum(option.num_gpus * option.days for option, _ in schedule or () if option.pool == pool)

    return tuple(
        PoolUse(
            pool=pool.name,
            gpu=pool.gpu.name,
            num_gpus=pool.num_gpus,
            busy_share=gpu_days(index) / pool.num_gpus / makespan_days(schedule) if schedule else None,
            datasheet_only=datasheet_only(pool.gpu, menu.table_ids[pool.gpu.name]),
        )
        for index, pool in enumerate(menu.fleet.pools)
    )


def _silent(phase: str, done: int, total: int) -> None:
    pass
