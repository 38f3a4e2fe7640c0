"""Searches as background tasks: started, watched and cancelled."""

import threading
from concurrent.futures import wait
from typing import Literal

from ...models.base.values import Frozen
from ...models.jobs.job import Job
from ...models.jobs.results import SearchResult
from ...storage.errors import NotFoundError
from ...storage.location import Location
from ...storage.searches import load_search
from ...storage.store import Store
from ...storage.tasks import TaskOutcome, create_task, end_task, load_task
from .. import api
from ..processes import Call
from .workers import CallCancelledError, CallInterruptedError, QueueFullError, WorkerPool, search_call

TASK_PREFIX = "task-"
MAX_ID_DIGITS = 18


class Progress(Frozen):
    phase: str
    done: int
    total: int


class SearchWithoutResult(Frozen):
    id: str
    status: Literal["queued", "running", "cancelled", "interrupted", "failed"]
    progress: Progress | None = None
    error: str | None = None


class FinishedSearch(SearchResult):
    id: str


class Tasks:
    """A task's id is `task-N`. A bare number is a stored search's `search_id`, whoever ran it."""

    def __init__(self, store: Store, pool: WorkerPool):
        self._store, self._pool = store, pool
        self._unrecorded: dict[int, Call] = {}  # until the database has their outcome
        self._starting = threading.Lock()

    def start(self, job: Job) -> SearchWithoutResult:
        call = search_call(_search, job, self._store.location)
        with self._starting:
            self._pool.check_room()  # first, so that a refused request leaves no row
            task_id = create_task(self._store, job)
            self._unrecorded[task_id] = call
            call.future.add_done_callback(lambda _: self._record(task_id, call))
            try:
                self._pool.submit([call])
            except QueueFullError as error:
                call.future.set_exception(error)
                raise
        return SearchWithoutResult(id=f"{TASK_PREFIX}{task_id}", status="queued")

    def status(self, public_id: str) -> SearchWithoutResult | FinishedSearch:
        number = _number(public_id)
        call = self._call(public_id)
        if call and not call.future.done():
            if not call.progress:
                return SearchWithoutResult(id=public_id, status="queued")
            phase, done, total = call.progress
            progress = Progress(phase=phase, done=done, total=total)
            return SearchWithoutResult(id=public_id, status="running", progress=progress)
        if public_id.startswith(TASK_PREFIX):
            outcome = _outcome(call) if call else load_task(self._store, number)
            if outcome.state != "done":
                return SearchWithoutResult(id=public_id, status=outcome.state, error=outcome.error)
            assert outcome.search_id is not None
            number = outcome.search_id
        return FinishedSearch(id=public_id, **dict(load_search(self._store, number).result))

    def cancel(self, public_id: str) -> None:
        """Returns once the search has stopped. One that has ended stays as it is."""
        if call := self._call(public_id):
            self._pool.stop(call, CallCancelledError())
            wait([call.future])

    def _call(self, public_id: str) -> Call | None:
        return self._unrecorded.get(_number(public_id)) if public_id.startswith(TASK_PREFIX) else None

    def _record(self, task_id: int, call: Call) -> None:
        end_task(self._store, task_id, _outcome(call))
        del self._unrecorded[task_id]


def _number(public_id: str) -> int:
    digits = public_id.removeprefix(TASK_PREFIX)
    if not (digits.isascii() and digits.isdigit() and len(digits) <= MAX_ID_DIGITS):
        raise NotFoundError(f"there is no such search: an id is {TASK_PREFIX}N or a stored search_id", field="id")
    return int(digits)


def _outcome(call: Call) -> TaskOutcome:
    match call.future.exception():
        case None:
            return TaskOutcome("done", search_id=call.future.result())
        case CallCancelledError():
            return TaskOutcome("cancelled")
        case CallInterruptedError():
            return TaskOutcome("interrupted")
        case error:
            return TaskOutcome("failed", error=str(error))


def _search(job: Job, location: Location, progress: api.Progress) -> int | None:
    return api.search(job, location, progress=progress).search_id
