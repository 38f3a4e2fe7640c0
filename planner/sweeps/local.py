"""Workers on this machine. Each holds one cell at a time, so the death of one is known to cost exactly that cell."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from pathlib import Path

from ..processes import Call, Pool, WorkerDiedError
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
    running: dict[Future[Outcome], Task] = {}

    def hand(task: Task | None) -> None:
        if task and not stop.is_set():
            running[pool.submit(Call(run_task, task))] = task

    with closing(Pool(workers, _prepare)) as pool:
        for _ in range(workers):
            hand(next(waiting, None))
        while running:
            stopping = stop.is_set()
            for future in wait(running, 0 if stopping else POLL_INTERVAL_S, FIRST_COMPLETED).done:
                task = running.pop(future)
                try:
                    outcome = future.result()
                except WorkerDiedError as death:
                    tries[task.key] += 1
                    if tries[task.key] < MOST_TRIES:
                        hand(task)
                        continue
                    outcome = Failure(f"its worker died {MOST_TRIES} times, the last time {_ending(death.exit_code)}")
                hand(next(waiting, None))  # first, so that the worker works while the coordinator writes
                yield task, outcome
            if stopping:
                return


def _ending(exit_code: int) -> str:
    return f"with exit code {exit_code}" if exit_code >= 0 else f"by signal {-exit_code}; perhaps it ran out of memory"


def _prepare() -> None:
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")  # the other cores have workers of their own
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
