"""What `sweep` and `allocate` share: running many searches with progress and Ctrl-C, and writing their reports."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...models.base.errors import InputError, MeshplanError
from .common import print_note, progress_bar

if TYPE_CHECKING:
    from ..sweeps.run import Sweep

EXIT_INTERRUPTED = 130
MOST_WORKERS = 4096
LOG_INTERVAL_S = 10
CTRL_C_GRACE_S = 3.0

WorkersOption = Annotated[
    int | None, typer.Option(min=1, max=MOST_WORKERS, metavar="N", help="Searches at once. Default: one for each core.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler, as in tcp://HOST:8786.")
]


def run_sweep(sweep: "Sweep", workers: int | None, scheduler: str | None) -> None:
    from ..sweeps.local import default_workers

    counts, waiting, stop = sweep.counts, len(sweep.waiting), threading.Event()
    if scheduler is None:
        workers = min(workers or default_workers(), waiting)
    finished = sweep.start(workers, scheduler, stop, print_note)
    where = "on Dask" if scheduler else f"{workers} at a time"
    print_note(f"{counts.done_before:,} of {counts.total:,} searches are stored; running {waiting:,}, {where}")
    with closing(finished), _ctrl_c_sets(stop), _progress(waiting) as progress:
        sweep.store(finished, progress)
    if stop.is_set():
        stored = counts.done_before + counts.done_now
        print_note(f"stopped with {stored:,} of {counts.total:,} searches stored; run it again to resume")
        raise typer.Exit(EXIT_INTERRUPTED)


@contextmanager
def _ctrl_c_sets(stop: threading.Event) -> Iterator[None]:
    """So that a finished search is not lost in the middle of its transaction. A locked database is not waited for."""
    impatient = threading.Timer(CTRL_C_GRACE_S, signal.raise_signal, [signal.SIGINT])

    def first_ctrl_c(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        impatient.start()

    handler = signal.signal(signal.SIGINT, first_ctrl_c)
    try:
        yield
    finally:
        impatient.cancel()
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; in a batch job's log, a line now and then."""
    started = logged = time.monotonic()

    def log(done: int) -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_INTERVAL_S and done < total:
            logged = time.monotonic()
            left = timedelta(seconds=round((logged - started) / done * (total - done)))
            print_note(f"{done:,} of {total:,} searches run; about {left} left")

    with progress_bar() as update:
        update("searches", 0, total)
        yield (lambda done: update("searches", done, total)) if sys.stderr.isatty() else log


def check_outputs(outputs: dict[str, Path | None], inputs: Sequence[Path | str | None]) -> None:
    """Before hours of work, not after."""
    taken = {os.path.realpath(path) for path in inputs if isinstance(path, Path)}
    for flag, path in outputs.items():
        if path is None:
            continue
        if os.path.realpath(path) in taken:
            raise InputError(f"{path} is the job, the database or the other output", field=flag, fix="Name another.")
        taken.add(os.path.realpath(path))
        if not _can_write(path):
            raise InputError(f"cannot write {path}", field=flag, fix="Name a file in a folder that you may write in.")


def _can_write(path: Path) -> bool:
    try:
        if path.exists():
            return not path.is_dir() and os.access(path, os.W_OK)
        return path.parent.is_dir() and os.access(path.parent, os.W_OK)
    except OSError:
        return False


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise MeshplanError(f"cannot write {path} ({error.strerror}). The searches are stored: run again.") from error
