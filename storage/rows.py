"""Looking rows up: by an id that a user typed, or by many keys."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import ColumnClause, Row, select

from .errors import NotFoundError
from .store import Store

LARGEST_ID = 2**31 - 1  # the drivers raise on an integer that overflows its column
KEYS_A_QUERY = 500

Key = TypeVar("Key", int, str)


def find_row(store: Store, id_column: ColumnClause[Any], row_id: int, noun: str, fix: str | None = None) -> Row[Any]:
    assert id_column.table is not None
    if 0 < row_id <= LARGEST_ID:
        with store.reading() as connection:
            if row := connection.execute(select(id_column.table).where(id_column == row_id)).first():
                return row
    raise NotFoundError(f"there is no {noun} {row_id} in the database", field=id_column.name, fix=fix)


def batches(keys: Sequence[Key]) -> Iterator[Sequence[Key]]:
    return (keys[first : first + KEYS_A_QUERY] for first in range(0, len(keys), KEYS_A_QUERY))
