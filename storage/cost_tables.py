"""Numbered cost tables, and which one is active for each GPU. A table never changes once it is stored."""

import json
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import delete, insert, select

from .rows import find_row
from .schema import active_cost_tables, cost_table_records, site_factors
from .settings import active_cost_table_ids
from .store import Store


class TableRecord(NamedTuple):
    cost_table_id: int
    created_at: datetime
    gpu: str
    parent_id: int | None  # the table that was active when this one was made; None: the built-in one
    source: str
    active: bool
    content: dict[str, Any]
    factors: dict[str, dict[str, float]]  # by framework


def save_table(
    store: Store, gpu: str, source: str, content: Mapping[str, Any], factors: Mapping[str, Mapping[str, float]]
) -> int:
    """Stores it without making it active."""
    with store.writing() as connection:
        parent_id = active_cost_table_ids(store).get(gpu)
        row = {"gpu": gpu, "parent_id": parent_id, "source": source, "content_json": json.dumps(content)}
        statement = insert(cost_table_records).returning(cost_table_records.c.cost_table_id)
        table_id: int = connection.execute(statement, row).scalar_one()
        for framework, values in factors.items():
            for name, value in values.items():
                factor = {"cost_table_id": table_id, "framework": framework, "name": name, "value": value}
                connection.execute(insert(site_factors), factor)
    return table_id


def load_table(store: Store, table_id: int) -> TableRecord:
    with store.reading() as connection:
        row = find_row(
            store, cost_table_records.c.cost_table_id, table_id, "cost table", "`meshplan tables` lists them."
        )
        factors: dict[str, dict[str, float]] = defaultdict(dict)
        for factor in connection.execute(select(site_factors).where(site_factors.c.cost_table_id == table_id)):
            factors[factor.framework][factor.name] = factor.value
        active = active_cost_table_ids(store).get(row.gpu) == table_id
    content = json.loads(row.content_json)
    return TableRecord(table_id, row.created_at, row.gpu, row.parent_id, row.source, active, content, dict(factors))


def list_tables(store: Store, gpu: str | None = None) -> list[TableRecord]:
    """Oldest first."""
    with store.reading() as connection:
        columns = cost_table_records.c
        rows = connection.execute(select(columns.cost_table_id, columns.gpu).order_by(columns.cost_table_id)).all()
        return [load_table(store, row.cost_table_id) for row in rows if gpu in (None, row.gpu)]


def set_active_table(store: Store, gpu: str, table_id: int | None) -> None:
    """None returns the GPU to its built-in table."""
    with store.writing() as connection:
        connection.execute(delete(active_cost_tables).where(active_cost_tables.c.gpu == gpu))
        if table_id is not None:
            connection.execute(insert(active_cost_tables), {"gpu": gpu, "cost_table_id": table_id})
