"""The service's background searches, so that their ids still answer after a restart."""

import json
from typing import Literal, NamedTuple

from sqlalchemy import insert, update

from ..models.inputs.jobs import job_to_dict
from ..models.jobs.job import Job
from .rows import find_row
from .schema import search_tasks
from .store import Store

TaskState = Literal["queued", "done", "failed", "cancelled", "interrupted"]


class TaskOutcome(NamedTuple):
    state: TaskState
    search_id: int | None = None
    error: str | None = None


def create_task(store: Store, job: Job) -> int:
    row = {"state": "queued", "kind": "search", "job_json": json.dumps(job_to_dict(job))}
    with store.writing() as connection:
        return connection.execute(insert(search_tasks).returning(search_tasks.c.task_id), row).scalar_one()


def end_task(store: Store, task_id: int, outcome: TaskOutcome) -> None:
    with store.writing() as connection:
        connection.execute(update(search_tasks).where(search_tasks.c.task_id == task_id), outcome._asdict())


def load_task(store: Store, task_id: int) -> TaskOutcome:
    row = find_row(store, search_tasks.c.task_id, task_id, "task")
    return TaskOutcome(row.state, row.search_id, row.error)


def interrupt_tasks(store: Store) -> None:
    """Marks every task that has not ended. One that another server still runs is put right when it ends."""
    with store.writing() as connection:
        connection.execute(update(search_tasks).where(search_tasks.c.state == "queued"), {"state": "interrupted"})
