"""`meshplan allocate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...storage.location import locate
from .common import (
    EXIT_FAILED,
    EXIT_NOTHING_FITS,
    DbOption,
    JsonOption,
    print_heading,
    print_json,
    print_note,
    print_table,
    print_text,
    print_warning,
)
from .sweeping import SchedulerOption, WorkersOption, check_outputs, run_sweep, write_file

if TYPE_CHECKING:
    from ...models.jobs.fleet import Allocation


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The fleet and its jobs.", show_default=False)],
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML report with a Gantt chart.")
    ] = None,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Share a fleet among jobs: each one's GPU type, size and start day. Exits 3 when the demands cannot be met.

    It first searches each job at each size. Those searches are stored, so running it again resumes.
    """
    from ...models.inputs.fleets import load_fleet
    from ...storage.allocations import save_allocation
    from ...storage.store import open_store
    from ..allocation.run import solve_fleet
    from .sweep_output.gantt import report_html

    def announce(phase: str, done: int, total: int) -> None:
        note = f"scheduling, for {fleet.time_budget_s:g} s at most"
        print_note(note if phase == "scheduling" else "no schedule meets the demands; looking for what would do")

    check_outputs({"--report": report}, [file, locate(db)])
    fleet = load_fleet(file)
    for note in fleet.notes:
        print_note(note)
    with open_store(db) as store:
        searching = partial(run_sweep, workers=workers, scheduler=scheduler)
        allocation = save_allocation(store, fleet, *solve_fleet(fleet, store, searching, announce))
    if report:
        write_file(report, report_html(allocation))
    if as_json:
        print_json(allocation)
    else:
        print_allocation(allocation)
    for warning in allocation.warnings:
        print_warning(warning)
    if not allocation.jobs:
        raise typer.Exit(EXIT_NOTHING_FITS if allocation.status == "infeasible" else EXIT_FAILED)


def print_allocation(allocation: "Allocation") -> None:
    from .sweep_output import gantt

    print_heading(f"Allocation {allocation.allocation_id}, {allocation.name}: {gantt.headline(allocation)}")
    if not allocation.jobs:
        print_text("\n".join(f"- {reason}" for reason in allocation.reasons))
        return
    table = gantt.jobs_table(allocation)
    print_text(gantt.proof_text(allocation))
    print_table(table.headers, table.rows, left=table.left, wrap=0)
    print_text("\n".join(["", *map(gantt.use_text, allocation.fleet), *gantt.notes(allocation)]))


def print_replanned(report: dict[str, Any]) -> None:
    """For `replan`."""
    from .sweep_output.gantt import headline

    print_allocation(report["new"])
    print_text(f"It replaces allocation {report['allocation_id']}: {headline(report['old'])}.\n")
