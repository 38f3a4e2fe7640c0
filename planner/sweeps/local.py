"""Workers on this machine. Each holds one cell at a time, so the death of one is known to cost exactly that cell."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ...models.errors import MeshplanError
from ..processes import follow_parent
from .tasks import POLL_INTERVAL_S, Failure, Finished, Outcome, Task, run_task

MOST_TRIES = 3
BYTES_A_WORKER = 2**30  # twice what a large search takes
CGROUP = "/sys/fs/cgroup"
ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000  # at the usual 700, collecting takes a tenth of a search


def default_workers() -> int:
    """One for each core that this process may use, as far as memory goes."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // BYTES_A_WORKER)
    # A container sees all of its host's cores and memory. Its own limits read "max" where it has none.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path(CGROUP, "cpu.max").read_text().split())
        limits.append(-(-quota // period))
    with suppress(OSError, ValueError):
        limits.append(int(Path(CGROUP, "memory.max").read_text()) // BYTES_A_WORKER)
    return max(min(limits), 1)


def run_locally(tasks: Iterable[Task], workers: int, stop: threading.Event) -> Generator[Finished, None, None]:
    """Yields tasks as they finish. Once `stop` is set, it yields those that have finished and drops the rest."""
    waiting, tries = iter(tasks), Counter[str]()
    busy: dict[Any, _Worker] = {}  # by pipe

    def hand(task: Task | None, worker: _Worker | None = None) -> None:
        if task and not stop.is_set():
            worker = worker or _Worker()
            busy[worker.pipe] = worker
            worker.send(task)
        elif worker:
            worker.kill()

    try:
        for _ in range(workers):
            hand(next(waiting, None))
        while busy:
            stopping = stop.is_set()
            for pipe in wait(busy, 0 if stopping else POLL_INTERVAL_S):
                worker = busy.pop(pipe)
                task, outcome = worker.task, worker.receive()
                if outcome is not None:
                    hand(next(waiting, None), worker)  # first, so that it works while the coordinator writes
                    yield task, outcome
                    continue
                ending = worker.kill()
                tries[task.key] += 1
                if tries[task.key] < MOST_TRIES:
                    hand(task)
                else:
                    hand(next(waiting, None))
                    yield task, Failure(f"its worker died {MOST_TRIES} times, the last time {ending}")
            if stopping:
                return
    finally:
        for worker in busy.values():
            worker.kill()


class _Worker:
    task: Task

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy the database connection
        try:
            self.pipe, far_end = context.Pipe()
            self._process = context.Process(target=_work, args=(far_end,), daemon=True)
            with _deaf_to_ctrl_c():
                self._process.start()
        except OSError as error:
            raise MeshplanError(f"cannot start a worker ({error.strerror}). Lower --workers.") from error
        far_end.close()

    def send(self, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # it has died, as `receive` will find
            self.pipe.send(task)

    def receive(self) -> Outcome | None:
        """None if it has died."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return None

    def kill(self) -> str:
        """Returns how it ended."""
        self._process.kill()
        self._process.join()
        self.pipe.close()
        code = self._process.exitcode or 0
        return f"with exit code {code}" if code >= 0 else f"by signal {-code}; perhaps it ran out of memory"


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


def _work(pipe: Connection) -> None:
    follow_parent()
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")  # the other cores have workers of their own
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    with suppress(EOFError, OSError):
        while True:
            pipe.send(run_task(pipe.recv()))
