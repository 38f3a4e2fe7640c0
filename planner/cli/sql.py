"""`meshplan sql`."""

import json
import math
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

import typer

from .common import (
    CsvOption,
    DbOption,
    JsonOption,
    csv_text,
    note_missing_database,
    number,
    print_table,
    refuse_two_formats,
    write,
)

ROWS_A_WRITE = 10_000  # keeps memory flat, however many rows there are
Rows = list[list[Any]]


def command(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT.", show_default=False)],
    as_csv: CsvOption = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Run a read-only SQL query on the views, such as plans, searches, measurements and cost_tables.

    The table rounds to six digits; --csv and --json, a list of objects, do not.
    """
    from ...storage.queries import run_query
    from ...storage.store import open_store

    refuse_two_formats(as_csv, as_json)
    note_missing_database(db)
    printer = _print_json if as_json else _print_csv if as_csv else _print_tables
    with open_store(db, create=False) as store, run_query(store, query) as (columns, rows):
        printer(columns, iter(lambda: [[_plain(value) for value in row] for row in islice(rows, ROWS_A_WRITE)], []))


def _print_json(columns: Sequence[str], batches: Iterator[Rows]) -> None:
    keys: list[str] = []
    for name in columns:  # a join may name two columns alike, and an object would keep only one
        while name in keys:
            name += "_"
        keys.append(name)
    opening = "[\n"
    for rows in batches:
        write(opening + ",\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
        opening = ",\n"
    write("[]\n" if opening == "[\n" else "\n]\n")


def _print_csv(columns: Sequence[str], batches: Iterator[Rows]) -> None:
    write(csv_text([columns]))
    for rows in batches:
        write(csv_text(rows))


def _print_tables(columns: Sequence[str], batches: Iterator[Rows]) -> None:
    rows: Rows | None = next(batches, [])
    while rows is not None:
        text_columns = [index for index in range(len(columns)) if any(isinstance(row[index], str) for row in rows)]
        print_table(columns, ([_cell(value) for value in row] for row in rows), left=text_columns)
        rows = next(batches, None)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return number(value, 6) if 1e-6 < abs(value) < 1e15 else f"{value:g}"
    return "NULL" if value is None else str(value)


def _plain(value: Any) -> Any:
    """A value that JSON can hold."""
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == value.to_integral() else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.hex() if isinstance(value, bytes) else value.isoformat() if isinstance(value, date) else str(value)
