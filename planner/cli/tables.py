from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from .common import DbOption, JsonOption, print_json, print_table, print_text
from .measuring import print_activation, print_changes

if TYPE_CHECKING:
    from ..calibration.update import TableUpdate

GpuOption = Annotated[str | None, typer.Option("--gpu", metavar="GPU", help="This GPU alone.", show_default=False)]

command = typer.Typer(help="List the cost tables that `calibrate` has stored; compare, activate and roll them back.")


@command.callback(invoke_without_command=True)
def list_(context: typer.Context, gpu: GpuOption = None, db: DbOption = None, as_json: JsonOption = False) -> None:
    from ...models.base.errors import InputError
    from ..api import opened
    from ..calibration.history import describe_tables

    if context.invoked_subcommand:
        if gpu or db or as_json:
            raise InputError(f"options go after `{context.invoked_subcommand}`", fix="Move them to the end.")
        return
    with opened(db) as store:
        tables = describe_tables(store, _name(gpu))
    if as_json:
        print_json(tables)
    elif not tables:
        print_text("No cost tables are stored, so plans use the built-in ones. `meshplan calibrate` makes one.")
    else:
        rows = [
            [
                str(table["cost_table_id"]),
                f"{table['created_at']:%Y-%m-%d %H:%M}",
                table["gpu"],
                "active" if table["active"] else "needs --accept" if table["needs_accept"] else "",
                f"{table['measurements']:,}",
                table["source"],
            ]
            for table in tables
        ]
        print_table(["id", "made (UTC)", "GPU", "", "entries", "from"], rows, left=(1, 2, 3, 5), wrap=5)


@command.command()
def compare(
    first: Annotated[int, typer.Argument(metavar="ID", help="Alone: this table against the one before it.")],
    second: Annotated[int | None, typer.Argument(metavar="[NEW_ID]", help="0 as ID is the built-in table.")] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """How kernel times and site factors differ between two tables."""
    from ...storage.cost_tables import load_table
    from ..api import opened
    from ..calibration.history import compare_tables

    with opened(db) as store:
        old, new = (load_table(store, first).parent_id, first) if second is None else (first or None, second)
        comparison = compare_tables(store, old, new)
    if as_json:
        print_json(comparison)
        return
    print_text(f"Table {new} against {f'table {old}' if old else 'the built-in table'}:")
    if comparison["changes"]:
        print_changes(comparison["changes"])
    if factors := comparison["site_factors"]:
        rows = [[f"{it['framework']} {it['name']}", f"{it['old']:.2f}", f"{it['new']:.2f}"] for it in factors]
        print_table(["site factor", "old", "new"], rows)
    if not (comparison["changes"] or factors):
        print_text("They have no kernel in common.")


@command.command()
def activate(
    cost_table_id: Annotated[int, typer.Argument(metavar="ID")], db: DbOption = None, as_json: JsonOption = False
) -> None:
    """Make any stored table the one that its GPU's plans use."""
    from ..api import opened
    from ..calibration.history import activate_table

    with opened(db) as store:
        _print(activate_table(store, cost_table_id), as_json)


@command.command()
def rollback(gpu: GpuOption = None, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Return to the table before the active one, and in the end to the built-in one."""
    from ..api import opened
    from ..calibration.history import roll_back

    with opened(db) as store:
        _print(roll_back(store, _name(gpu)), as_json)


def _name(gpu: str | None) -> str | None:
    """A custom GPU's name is in no catalogue, and is taken as it is."""
    from ...models.catalogue.gpus import known_gpu

    known = known_gpu(gpu) if gpu else None
    return known.name if known else gpu


def _print(update: "TableUpdate", as_json: bool) -> None:
    if as_json:
        print_json(
            {key: value for key, value in asdict(update).items() if key in ("gpu", "cost_table_id", "stale_plans")}
        )
    else:
        print_activation(update)
