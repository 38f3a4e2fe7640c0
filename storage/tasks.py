"""The service's background searches and allocations, so that their ids still answer after a restart."""

import json
from typing import Literal, NamedTuple

from sqlalchemy import insert, update

from ..models.inputs.fleets import fleet_to_dict
from ..models.inputs.jobs import job_to_dict, load_job
from ..models.jobs.fleet import Fleet
from ..models.jobs.job import Job
from .errors import NotFoundError
from .rows import find_row
from .schema import search_tasks
from .store import Store

TaskKind = Literal["search", "allocation"]
TaskState = Literal["queued", "done", "failed", "cancelled", "interrupted"]


class TaskOutcome(NamedTuple):
    state: TaskState
    search_id: int | None = None
    error: str | None = None
    allocation_id: int | None = None


def create_task(store: Store, request: Job | Fleet) -> int:
    kind, content = (
        ("search", job_to_dict(request)) if isinstance(request, Job) else ("allocation", fleet_to_dict(request))
    )
    row = {"state": "queued", "kind": kind, "job_json": json.dumps(content)}
    with store.writing() as connection:
        return connection.execute(insert(search_tasks).returning(search_tasks.c.task_id), row).scalar_one()


def end_task(store: Store, task_id: int, outcome: TaskOutcome) -> None:
    """One whose result is stored stays done, whatever then befell its worker."""
    undone = update(search_tasks).where(search_tasks.c.task_id == task_id, search_tasks.c.state != "done")
    with store.writing() as connection:
        connection.execute(undone, outcome._asdict())


def load_task(store: Store, task_id: int, kind: TaskKind = "search") -> TaskOutcome:
    row = find_row(store, search_tasks.c.task_id, task_id, "task")
    if row.kind != kind:
        raise NotFoundError(f"task {task_id} is no {kind}", field="id")
    return TaskOutcome(row.state, row.search_id, row.error, row.allocation_id)


def load_task_job(store: Store, task_id: int) -> Job:
    """Of a search, whether or not it has ended."""
    return load_job(json.loads(find_row(store, search_tasks.c.task_id, task_id, "task").job_json), allow_files=False)


def interrupt_tasks(store: Store) -> None:
    """Marks every task that has not ended. One that another server still runs is put right when it ends."""
    with store.writing() as connection:
        connection.execute(update(search_tasks).where(search_tasks.c.state == "queued"), {"state": "interrupted"})
