"""The pool of worker processes that runs the service's searches, a sweep's cells and a batch's lines.

Each worker is a Pebble pool of one process, minded by a thread. Workers of one Pebble pool share a pipe and its lock,
so the death of one can stall the others, and an idle one's death ends the pool. Here a death costs only its own call.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from copy import copy
from queue import SimpleQueue
from typing import Any

from pebble import ProcessExpired, ProcessPool

from ..models.base.errors import MeshplanError

POLL_INTERVAL_S = 0.05  # how soon a stop takes effect, and how often progress is read
FILES_A_WORKER = 8  # the ends of its pipes


class WorkerDiedError(MeshplanError):
    def __init__(self, exit_code: int):
        super().__init__("the worker process died, perhaps out of memory")
        self.exit_code = exit_code  # negative for a signal


class Call:
    """`function(*args)`, to be run in a worker. `future` gets its result or its error."""

    def __init__(self, function: Callable[..., Any], *args: Any):
        self.function, self.args = function, args
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()  # only the pool ends it, not a waiter that gives up
        self.progress: tuple[str, int, int] | None = None  # None while it waits
        self.stop_reason: MeshplanError | None = None


class Pool:
    """Each worker runs `prepare` first. Spawning is the default, as a fork copies locks and database connections."""

    def __init__(self, workers: int, prepare: Callable[[], None], start_method: str = "spawn"):
        self._queue: SimpleQueue[Call | None] = SimpleQueue()
        self._unfinished: set[Call] = set()
        self._taking = threading.Lock()  # a waiting call is either taken by a worker or stopped, never both
        self._threads: list[threading.Thread] = []
        self._closed = False
        _allow_open_files(workers * FILES_A_WORKER)
        try:
            for _ in range(workers):
                worker = _Worker(prepare, start_method)
                self._threads.append(threading.Thread(target=self._mind, args=(worker,), daemon=True))
                self._threads[-1].start()
        except MeshplanError:
            self.close()
            raise

    def submit(self, call: Call) -> Future[Any]:
        self._unfinished.add(call)
        call.future.add_done_callback(lambda _: self._unfinished.discard(call))
        self._queue.put(call)
        return call.future

    def stop(self, call: Call, reason: MeshplanError) -> None:
        """Ends the call with `reason`, unless it has ended. A call that runs ends once its process has."""
        with self._taking:
            waiting = not (call.progress or call.stop_reason or call.future.done())
            call.stop_reason = call.stop_reason or reason
        if waiting:
            call.future.set_exception(reason)

    def close(self, reason: MeshplanError | None = None) -> None:
        self._closed = True
        for call in self._unfinished.copy():
            self.stop(call, reason or MeshplanError("the pool was closed"))
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _mind(self, worker: "_Worker") -> None:
        while call := self._queue.get():
            with self._taking:
                if call.stop_reason:
                    continue
                call.progress = ("starting", 0, 0)
            try:
                call.future.set_result(worker.run(call))
            except Exception as error:
                call.future.set_exception(error)
            if not self._closed:
                with suppress(MeshplanError):  # the next call tries again, and reports it
                    worker.ensure_started()
        self._queue.put(None)  # for the next thread
        worker.kill()


class _Progress(ctypes.Structure):
    _fields_ = (("phase", ctypes.c_char * 64), ("done", ctypes.c_int64), ("total", ctypes.c_int64))


_progress = _Progress()  # in a worker, memory that the parent reads


def report_progress(phase: str, done: int, total: int) -> None:
    """Called in a worker, it sets the running call's `progress`."""
    _progress.phase, _progress.done, _progress.total = phase.encode(), int(done), int(total)


class _Worker:
    def __init__(self, prepare: Callable[[], None], start_method: str):
        self._prepare, self._context = prepare, multiprocessing.get_context(start_method)
        self._progress = self._context.RawValue(_Progress)
        self._start()

    def ensure_started(self) -> None:
        if not (self._pool.active and self._processes[0].is_alive()):
            self.kill()
            self._start()

    def kill(self) -> None:
        """Pebble alone would let the process run on for a moment, in which a cancelled search could store a result."""
        self._pool.stop()
        for process in self._processes:
            if process.pid:
                process.kill()
        self._pool.join()

    def run(self, call: Call) -> Any:
        self.ensure_started()
        self._progress.phase = b""
        running: Future[Any] = Future()
        with suppress(RuntimeError):  # the pool has just broken, as the loop will find
            running = self._pool.schedule(call.function, call.args)
        while not (wait([running], POLL_INTERVAL_S).done or call.stop_reason) and self._pool.active:
            if phase := self._progress.phase:
                call.progress = phase.decode(), self._progress.done, self._progress.total
        if running.done() and not isinstance(running.exception(), ProcessExpired | BrokenExecutor):
            return running.result()
        self.kill()
        raise call.stop_reason or WorkerDiedError(self._processes[0].exitcode)

    def _start(self) -> None:
        def new_process(**arguments: Any) -> Any:
            processes.append(self._context.Process(**arguments))  # type: ignore[attr-defined]
            return processes[-1]

        processes: list[Any] = []  # the worker, then any that Pebble starts in place of a dead one
        context: Any = copy(self._context)
        context.Process, self._processes = new_process, processes
        self._pool = ProcessPool(1, initializer=_begin, initargs=(self._prepare, self._progress), context=context)
        try:
            with _deaf_to_ctrl_c():
                self._pool.active  # noqa: B018 - starts the process
        except (OSError, BrokenExecutor) as error:
            self._pool.stop()
            raise MeshplanError(f"cannot start a worker ({error.__cause__ or error}). Lower --workers.") from error


def _allow_open_files(more: int) -> None:
    """The usual soft limit of 1,024 is too few for a worker on each core of a large machine."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * more:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + more, hard) if hard > 0 else soft + more, hard))


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """A new process inherits this, and so prints no traceback when Ctrl-C comes during its imports."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _begin(prepare: Callable[[], None], progress: _Progress) -> None:
    global _progress
    _progress = progress
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    prepare()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
