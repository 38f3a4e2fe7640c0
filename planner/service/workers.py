"""Worker processes behind a bounded queue.

`ProcessPoolExecutor` cannot stop one running call, and one dead worker breaks it for good. Here a thread minds each
process, so a cancelled or crashed call costs only its own process, which is replaced.
"""

import logging
import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ...models.errors import MeshplanError
from ..processes import follow_parent

POLL_INTERVAL_S = 0.05  # how soon a cancel takes effect, and how often progress is sent
NICENESS = 3  # requests come first when cores are few, but other programs cannot starve a search

_log = logging.getLogger(__name__)


class QueueFullError(MeshplanError):
    """Too many searches are waiting."""


class CallCancelledError(MeshplanError):
    """A client cancelled the call."""


class CallInterruptedError(MeshplanError):
    """The server stopped before the call ended."""


class Call:
    """`function(*args, progress=...)`, to be run in a worker. `future` gets its result or its error."""

    def __init__(self, function: Callable[..., Any], *args: Any):
        self.function, self.args = function, args
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()  # only the pool ends it, not a waiter that gives up
        self.progress: tuple[str, int, int] | None = None  # None while it waits
        self.stop_reason: MeshplanError | None = None


class WorkerPool:
    def __init__(self, workers: int, queue_size: int, warm_up: Callable[[], None]):
        self.workers = workers
        self._capacity = workers + queue_size
        self._warm_up = warm_up
        self._changed = threading.Condition()
        self._waiting: deque[Call] = deque()
        self._requests: list[Sequence[Call]] = []
        self._closed = False
        self._threads = [threading.Thread(target=self._mind_worker, daemon=True) for _ in range(workers)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wait_until_warm(self) -> None:
        calls = [Call(_nothing) for _ in self._threads]  # a worker that is warming up holds on to its one call
        self.submit(calls)
        wait([call.future for call in calls])

    def check_room(self) -> None:
        with self._changed:
            self._requests = [calls for calls in self._requests if not all(call.future.done() for call in calls)]
            if self._closed or len(self._requests) >= self._capacity:
                raise QueueFullError(f"the queue is full: {len(self._requests)} searches are running or waiting")

    def submit(self, calls: Sequence[Call]) -> None:
        """The calls of one request take one place in the queue."""
        with self._changed:
            self.check_room()
            self._requests.append(calls)
            self._waiting.extend(calls)
            self._changed.notify_all()

    def stop(self, call: Call, reason: MeshplanError) -> None:
        """Ends the call with `reason`, unless it has ended."""
        with self._changed:
            call.stop_reason = call.stop_reason or reason
            if call not in self._waiting:
                return
            self._waiting.remove(call)
        call.future.set_exception(reason)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            calls = [call for calls in self._requests for call in calls]
            self._changed.notify_all()
        for call in calls:
            self.stop(call, CallInterruptedError("the server stopped"))
        for thread in self._threads:
            thread.join()

    def _next_call(self) -> Call | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return None if self._closed else self._waiting.popleft()

    def _mind_worker(self) -> None:
        worker = _Worker(self._warm_up)
        while call := self._next_call():
            try:
                call.future.set_result(worker.run(call))
            except Exception as error:
                call.future.set_exception(error)
            if not self._closed:
                with suppress(OSError):  # the next call tries again, and reports it
                    worker.ensure_started()
        worker.kill()


class _Worker:
    def __init__(self, warm_up: Callable[[], None]):
        self._warm_up = warm_up
        self._start()

    def ensure_started(self) -> None:
        if not self._process.is_alive():
            self._pipe.close()
            self._start()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def run(self, call: Call) -> Any:
        self.ensure_started()
        call.progress = ("starting", 0, 0)
        try:
            self._pipe.send((call.function, call.args))
            while not call.stop_reason:
                if not self._pipe.poll(POLL_INTERVAL_S):
                    continue
                kind, value = self._pipe.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                call.progress = value
        except (EOFError, OSError):
            call.stop_reason = call.stop_reason or MeshplanError("the worker process died, perhaps out of memory")
        self.kill()
        raise call.stop_reason

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy the server's threads' locks
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(far_end, self._warm_up), daemon=True)
        self._process.start()
        far_end.close()


def _work(pipe: Connection, warm_up: Callable[[], None]) -> None:
    follow_parent()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    warm_up()
    last_sent_s = 0.0

    def progress(phase: str, done: int, total: int) -> None:
        nonlocal last_sent_s
        if time.monotonic() - last_sent_s >= POLL_INTERVAL_S:
            last_sent_s = time.monotonic()
            pipe.send(("progress", (phase, int(done), int(total))))

    with suppress(EOFError, OSError):
        while True:
            function, args = pipe.recv()
            try:
                reply = "result", function(*args, progress=progress)
            except MeshplanError as error:
                reply = "error", error
            except Exception:
                _log.exception("a search failed")
                reply = "error", MeshplanError("the search failed on a bug in meshplan; the server's log has it")
            pipe.send(reply)


def _nothing(progress: object) -> None:
    pass
