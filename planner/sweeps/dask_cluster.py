"""Workers behind a Dask scheduler, which itself runs a dead worker's cell again."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from ...models.base.errors import InputError, MeshplanError
from .tasks import POLL_INTERVAL_S, Failure, Finished, Outcome, Task, run_task

CONNECT_WAIT_S = 10
CELLS_A_THREAD = 2  # one running and one ready; the rest stay here, so memory does not grow with the sweep
FEWEST_IN_FLIGHT = 64  # so that a cluster that scales by its queue sees one


def connect(address: str) -> Any:
    """A `distributed.Client`."""
    try:
        from distributed import Client
    except ImportError:
        raise MeshplanError("--scheduler needs Dask. Install it with: pip install 'meshplan[dask]'") from None
    for logger in ("distributed", "distributed.client"):  # their faults reach us as errors, without the tracebacks
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    fix = "Write the address that `dask scheduler` prints, as tcp://HOST:8786."
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError("the address is empty", field="--scheduler", fix=fix)
    try:
        return Client(address, timeout=CONNECT_WAIT_S, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot use the address ({error})", field="--scheduler", fix=fix) from error
    except OSError as error:
        raise MeshplanError(f"no Dask scheduler answers at {address}. {fix}") from error


def run_on_dask(
    tasks: Iterable[Task], client: Any, most_at_once: int | None, stop: threading.Event, note: Callable[[str], None]
) -> Generator[Finished, None, None]:
    """As `run_locally`."""
    waiting, ended = iter(tasks), SimpleQueue[Any]()
    running: dict[Any, Task] = {}
    try:
        if not _threads(client):
            note("the scheduler has no workers yet; waiting for them")
        room = most_at_once or FEWEST_IN_FLIGHT
        while not (stop.is_set() and ended.empty()):
            if not most_at_once and len(running) < room:
                room = max(CELLS_A_THREAD * _threads(client), FEWEST_IN_FLIGHT)
            for task in islice(waiting, 0 if stop.is_set() else max(room - len(running), 0)):
                future = client.submit(run_task, task, pure=False)
                running[future] = task
                future.add_done_callback(ended.put)
            if not running:
                return
            try:
                future = ended.get(timeout=POLL_INTERVAL_S)
            except Empty:
                _check_connected(client)
                continue
            yield running.pop(future), _outcome(client, future)
            future.release()
    except OSError as error:
        raise _lost() from error
    finally:
        with suppress(OSError):
            client.close(timeout=CONNECT_WAIT_S)  # which cancels what still runs


def _outcome(client: Any, future: Any) -> Outcome:
    from distributed import KilledWorker

    try:
        return future.result()
    except KilledWorker:
        return Failure("its worker died each time that Dask ran it; perhaps it ran out of memory")
    except Exception as error:
        if future.cancelled():
            raise _lost() from error
        _check_connected(client)
        return Failure(f"Dask could not run it ({type(error).__name__}: {error}). Is meshplan installed there?")


def _threads(client: Any) -> int:
    _check_connected(client)
    return sum(client.nthreads().values())


def _check_connected(client: Any) -> None:
    if client.status != "running":
        raise _lost()


def _lost() -> MeshplanError:
    return MeshplanError("lost the Dask scheduler. What had finished is stored: run it again to resume.")
