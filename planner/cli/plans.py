"""`meshplan plans`."""

from enum import StrEnum
from itertools import groupby
from typing import Annotated, Any

import typer

from .common import (
    CsvOption,
    DbOption,
    JsonOption,
    csv_text,
    note_missing_database,
    print_heading,
    print_json,
    print_note,
    print_text,
    refuse_two_formats,
    write,
)
from .plan_table import print_plan_table, settings_text


class Order(StrEnum):
    newest = "newest"
    step_time_s = "step_time_s"
    train_days = "train_days"
    gpu_hours = "gpu_hours"
    cost = "cost"
    mfu = "mfu"


def command(
    search: Annotated[int | None, typer.Option(metavar="SEARCH_ID", help="Only this search's plans.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Only this GPU's; aliases work.")] = None,
    num_gpus: Annotated[int | None, typer.Option(metavar="N", help="Only those on this many GPUs.")] = None,
    framework: Annotated[str | None, typer.Option(metavar="NAME", help="Only this framework's.")] = None,
    stale: Annotated[
        bool | None, typer.Option("--stale/--fresh", help="Only those whose cost table is, or is not, out of date.")
    ] = None,
    recommended: Annotated[bool, typer.Option("--recommended", help="Only each search's recommended plan.")] = False,
    sort: Annotated[
        Order,
        typer.Option(metavar="ORDER", case_sensitive=False, help=f"Best first by: {', '.join(Order)}."),
    ] = Order.newest,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most this many.")] = 50,
    offset: Annotated[int, typer.Option(min=0, metavar="N", help="Skip this many first.")] = 0,
    as_csv: CsvOption = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """List stored plans, the newest search first. --json and --csv give the rows of the SQL view `plans`."""
    from ...storage.plans import PLAN_COLUMNS, PlanFilter, list_plans, with_stored_names
    from ...storage.store import open_store

    refuse_two_formats(as_csv, as_json)
    note_missing_database(db)
    where = PlanFilter(
        search, model, gpu, num_gpus, framework and framework.strip().lower(), stale, recommended or None
    )
    with open_store(db, create=False) as store:
        # One more than is shown tells whether there are more, without counting them all.
        rows = list_plans(store, with_stored_names(store, where), order=sort.value, limit=limit + 1, offset=offset)
    if as_json:
        print_json(rows[:limit])
    elif as_csv:
        write(csv_text([PLAN_COLUMNS, *([row[name] for name in PLAN_COLUMNS] for row in rows[:limit])]))
    elif not rows:
        print_text("No stored plan matches. `meshplan search` stores its plans here.")
    else:
        _print_by_search(rows[:limit])
    if len(rows) > limit:
        print_note(f"there are more than these {limit}: raise --limit, or add --offset {offset + limit}")


def _print_by_search(rows: list[dict[str, Any]]) -> None:
    for index, (_, group) in enumerate(groupby(rows, key=lambda row: row["search_id"])):
        plans = list(group)
        first = plans[0]
        if index:
            print_text()
        print_heading(f"Search {first['search_id']}, {first['created_at']:%Y-%m-%d %H:%M} UTC: {first['model']}")
        print_text(settings_text(first))
        print_plan_table(plans, first["global_batch_size"])
    if any(row["stale"] for row in rows):
        print_text("\n* stale: its GPU's cost table has changed. `meshplan replan` searches again.")
