"""The service's worker processes, behind a bounded queue."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from ...models.base.errors import MeshplanError
from ..processes import Call, Pool, report_progress

NICENESS = 3  # requests come first when cores are few, but other programs cannot starve a search

_log = logging.getLogger(__name__)


class QueueFullError(MeshplanError):
    """Too many searches are waiting."""


class CallCancelledError(MeshplanError):
    """A client cancelled the call."""


class CallInterruptedError(MeshplanError):
    """The server stopped before the call ended."""


def search_call(function: Callable[..., Any], *args: Any) -> Call:
    """`function(*args, progress=...)`, to be run in a worker."""
    return Call(_run_search, function, *args)


class WorkerPool:
    def __init__(self, workers: int, queue_size: int, warm_up: Callable[[], None]):
        self.workers = workers
        self._capacity = workers + queue_size
        self._warm_up = warm_up
        self._admitting = threading.RLock()
        self._requests: list[Sequence[Call]] = []
        self._closed = False

    def start(self) -> None:
        self._pool = Pool(self.workers, partial(_prepare, self._warm_up))

    def wait_until_warm(self) -> None:
        """A worker that is warming up holds on to its one call."""
        wait([self._pool.submit(Call(os.getpid)) for _ in range(self.workers)])

    def check_room(self) -> None:
        with self._admitting:
            self._requests = [calls for calls in self._requests if not all(call.future.done() for call in calls)]
            if self._closed or len(self._requests) >= self._capacity:
                raise QueueFullError(f"the queue is full: {len(self._requests)} searches are running or waiting")

    def submit(self, calls: Sequence[Call]) -> None:
        """The calls of one request take one place in the queue."""
        with self._admitting:
            self.check_room()
            self._requests.append(calls)
            for call in calls:
                self._pool.submit(call)

    def stop(self, call: Call, reason: MeshplanError) -> None:
        self._pool.stop(call, reason)

    def close(self) -> None:
        with self._admitting:
            self._closed = True
        self._pool.close(CallInterruptedError("the server stopped"))


def _prepare(warm_up: Callable[[], None]) -> None:
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    warm_up()


def _run_search(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args, progress=report_progress)
    except MeshplanError:
        raise
    except Exception:
        _log.exception("a search failed")
        raise MeshplanError("the search failed on a bug in meshplan; the server's log has it") from None
