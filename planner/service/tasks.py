"""Searches and allocations as background tasks: started, watched and cancelled."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Literal

from ...models.base.values import Frozen
from ...models.jobs.fleet import Allocation, Fleet
from ...models.jobs.job import Job
from ...models.jobs.results import SearchResult
from ...storage.allocations import load_allocation
from ...storage.errors import NotFoundError
from ...storage.searches import load_search
from ...storage.store import Store
from ...storage.tasks import TaskKind, TaskOutcome, create_task, end_task, load_task, load_task_job
from .. import api
from ..allocation.run import allocate_for_task
from ..processes import Call
from .workers import CallCancelledError, CallInterruptedError, QueueFullError, WorkerPool, search_call

TASK_PREFIX = "task-"
MAX_ID_DIGITS = 18
_RUN: dict[TaskKind, Callable[..., None]] = {"search": api.search_for_task, "allocation": allocate_for_task}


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


class FinishedAllocation(Allocation):
    id: str
    stale: bool


class Tasks:
    """A task's id is `task-N`. A bare number is the id of a stored search or allocation, whoever ran it."""

    def __init__(self, store: Store, pool: WorkerPool):
        self._store, self._pool = store, pool
        self._unrecorded: dict[tuple[TaskKind, int], Call] = {}  # until the database has their outcome
        self._starting = threading.Lock()

    def start(self, request: Job | Fleet) -> SearchWithoutResult:
        return SearchWithoutResult(id=self.start_all([request])[0], status="queued")

    def start_all(self, requests: Sequence[Job | Fleet]) -> list[str]:
        """Their ids. They take one place in the queue, so either all start or none."""
        with self._starting:
            self._pool.check_room()  # first, so that a refused request leaves no row
            with self._store.writing():
                task_ids = [create_task(self._store, request) for request in requests]
            calls = [self._new_call(*each) for each in zip(task_ids, requests, strict=True)]
            try:
                self._pool.submit(calls)
            except QueueFullError as error:
                for call in calls:
                    call.future.set_exception(error)
                raise
        return [f"{TASK_PREFIX}{task_id}" for task_id in task_ids]

    def job(self, public_id: str) -> Job:
        """Of a search that `find` has found no result for."""
        return load_task_job(self._store, _number("search", public_id))

    def status(self, public_id: str) -> SearchWithoutResult | FinishedSearch:
        found = self.find("search", public_id)
        if isinstance(found, int):
            return FinishedSearch(id=public_id, **dict(load_search(self._store, found).result))
        return found

    def allocation_status(self, public_id: str) -> SearchWithoutResult | FinishedAllocation:
        found = self.find("allocation", public_id)
        if isinstance(found, int):
            stored = load_allocation(self._store, found)
            return FinishedAllocation(id=public_id, stale=stored.stale, **dict(stored.allocation))
        return found

    def cancel(self, public_id: str, kind: TaskKind = "search") -> None:
        self.cancel_all([public_id], kind)

    def cancel_all(self, public_ids: Sequence[str], kind: TaskKind = "search") -> None:
        """Returns once the tasks have stopped. One that has ended stays as it is."""
        calls = [call for public_id in public_ids if (call := self._call(kind, public_id))]
        for call in reversed(calls):  # or a freed worker would take up one that is about to be stopped
            self._pool.stop(call, CallCancelledError())
        wait([call.future for call in calls])

    def find(self, kind: TaskKind, public_id: str) -> SearchWithoutResult | int:
        """The id of the stored result, or why there is none."""
        number, call = _number(kind, public_id), self._call(kind, public_id)
        if not public_id.startswith(TASK_PREFIX):
            return number
        if call and not call.future.done():
            if not call.progress:
                return SearchWithoutResult(id=public_id, status="queued")
            phase, done, total = call.progress
            progress = Progress(phase=phase, done=done, total=total)
            return SearchWithoutResult(id=public_id, status="running", progress=progress)
        outcome = load_task(self._store, number, kind)
        if outcome.state != "done" and call:
            outcome = _failure(call) or outcome
        if outcome.state != "done":
            return SearchWithoutResult(id=public_id, status=outcome.state, error=outcome.error)
        result_id = outcome.search_id or outcome.allocation_id
        assert result_id
        return result_id

    def _new_call(self, task_id: int, request: Job | Fleet) -> Call:
        kind: TaskKind = "search" if isinstance(request, Job) else "allocation"
        call = self._unrecorded[kind, task_id] = search_call(_RUN[kind], task_id, request, self._store.location)
        call.future.add_done_callback(lambda _: self._record(kind, task_id, call))
        return call

    def _call(self, kind: TaskKind, public_id: str) -> Call | None:
        return self._unrecorded.get((kind, _number(kind, public_id))) if public_id.startswith(TASK_PREFIX) else None

    def _record(self, kind: TaskKind, task_id: int, call: Call) -> None:
        """A worker that succeeds has ended its task itself."""
        if failure := _failure(call):
            end_task(self._store, task_id, failure)
        del self._unrecorded[kind, task_id]


def _number(kind: TaskKind, public_id: str) -> int:
    digits = public_id.removeprefix(TASK_PREFIX)
    if not (digits.isascii() and digits.isdigit() and len(digits) <= MAX_ID_DIGITS):
        raise NotFoundError(f"there is no such {kind}: an id is {TASK_PREFIX}N or a stored {kind}_id", field="id")
    return int(digits)


def _failure(call: Call) -> TaskOutcome | None:
    match call.future.exception():
        case None:
            return None
        case CallCancelledError():
            return TaskOutcome("cancelled")
        case CallInterruptedError():
            return TaskOutcome("interrupted")
        case error:
            return TaskOutcome("failed", error=str(error))
