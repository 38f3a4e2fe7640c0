"""What the commands that measure share."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .common import counted, print_note, print_table, print_text, progress_bar

if TYPE_CHECKING:
    from ..calibration.update import TableUpdate

DeviceOption = Annotated[str, typer.Option("--device", metavar="NAME", help="auto, cuda, cuda:1, mps or cpu.")]
JobOption = Annotated[
    Path | None, typer.Option("--job", metavar="JOB", help="Time this job's exact shapes too.", show_default=False)
]
FailIfWaitingOption = Annotated[
    bool, typer.Option("--fail-if-waiting", help="Exit with code 4 while a cost table waits for --accept.")
]
EXIT_WAITING = 4
LOG_EVERY_S = 15
LISTED = 10


@contextmanager
def slow_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal. Elsewhere a line now and then, as minutes of silence in a log look like a hang."""
    if sys.stderr.isatty():
        with progress_bar() as update:
            yield update
        return
    last_phase, last_s = "", monotonic()

    def log(phase: str, done: int, total: int) -> None:
        nonlocal last_phase, last_s
        if phase != last_phase or monotonic() > last_s + LOG_EVERY_S:
            last_phase, last_s = phase, monotonic()
            print_note(f"{done}/{total} {phase}")

    yield log


def print_some(lines: Sequence[str], show: Callable[[str], None]) -> None:
    for line in lines[:LISTED]:
        show(line)
    if len(lines) > LISTED:
        show(f"and {len(lines) - LISTED} more; --json lists them all")


def signed(fraction: float) -> str:
    return f"{fraction:+.1%}"


def print_changes(changes: Sequence[Mapping[str, Any]]) -> None:
    ratios = "time_ratio", "least_ratio", "most_ratio"
    rows = [[it["kind"], str(it["count"]), *(signed(it[key] - 1) for key in ratios)] for it in changes]
    print_table(["change in time", "shapes", "overall", "least", "most"], rows)


def print_activation(update: "TableUpdate") -> None:
    table = "The built-in table" if update.cost_table_id is None else f"Cost table {update.cost_table_id}"
    print_text(f"{table} is now active for {update.gpu}.")
    if update.stale_plans:
        print_text(f"That leaves {counted(update.stale_plans, 'stored plan')} stale: `meshplan replan` searches again.")
