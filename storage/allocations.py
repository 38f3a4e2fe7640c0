"""Allocations, with everything that it takes to repeat them. Their plans are those of stored searches."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Boolean, column, exists, insert, select, table

from .. import __version__
from ..models.inputs.fleets import fleet_to_dict, load_fleet
from ..models.jobs.fleet import Allocation, Fleet
from .rows import LARGEST_ID, find_row
from .schema import allocation_cost_tables, allocation_job_records, allocation_records
from .store import Store

_view = table("allocations", *(column(each.name, each.type) for each in allocation_records.c), column("stale", Boolean))
_JOB_COLUMNS = set(allocation_job_records.c.keys())


class StoredAllocation(NamedTuple):
    allocation: Allocation
    created_at: datetime
    stale: bool


def save_allocation(
    store: Store,
    fleet: Fleet,
    allocation: Allocation,
    cost_table_ids: Mapping[str, int | None],
    replaces_allocation_id: int | None = None,
) -> Allocation:
    """Stores it in one transaction, and returns it with its id. Of two replans at once, both return the first's."""
    row = allocation.model_dump(include=set(allocation_records.c.keys()) - {"allocation_id"}) | {
        "max_cost": fleet.max_cost,
        "meshplan_version": __version__,
        "replaces_allocation_id": replaces_allocation_id,
        "request_json": json.dumps(fleet_to_dict(fleet)),
        "result_json": allocation.model_dump_json(exclude={"allocation_id"}),
    }
    tables = [{"gpu": gpu, "cost_table_id": table_id} for gpu, table_id in cost_table_ids.items()]
    jobs = [job.model_dump(include=_JOB_COLUMNS) for job in allocation.jobs]
    fresh_twin = select(_view.c.allocation_id).where(_view.c.request_json == row["request_json"], ~_view.c.stale)
    with store.writing() as connection:
        if replaces_allocation_id and (twin_id := connection.scalar(fresh_twin.limit(1))):
            return load_allocation(store, twin_id).allocation
        statement = insert(allocation_records).returning(allocation_records.c.allocation_id)
        ids = {"allocation_id": connection.execute(statement, row).scalar_one()}
        for records, rows in ((allocation_cost_tables, tables), (allocation_job_records, jobs)):
            if rows:
                connection.execute(insert(records), [row | ids for row in rows])
    return allocation.model_copy(update=ids)


def load_allocation(store: Store, allocation_id: int) -> StoredAllocation:
    row = find_row(store, _view.c.allocation_id, allocation_id, "allocation")
    allocation = Allocation.model_validate(json.loads(row.result_json) | {"allocation_id": allocation_id})
    return StoredAllocation(allocation, row.created_at, row.stale)


def load_allocation_fleet(store: Store, allocation_id: int) -> Fleet:
    row = find_row(store, allocation_records.c.allocation_id, allocation_id, "allocation")
    return load_fleet(json.loads(row.request_json), allow_files=False)


def list_allocations(store: Store, *, limit: int = 50, offset: int = 0) -> list[dict[str, Any]]:
    """Rows of the `allocations` view without their JSON, newest first."""
    query = select(*(each for each in _view.c if not each.name.endswith("_json")))
    query = query.order_by(_view.c.allocation_id.desc()).limit(min(limit, LARGEST_ID)).offset(min(offset, LARGEST_ID))
    with store.reading() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]


def stale_allocation_ids(store: Store) -> list[int]:
    """Those that no replan has replaced, and whose request has no fresh answer, as it has after a rollback."""
    successor, twin = allocation_records.alias(), _view.alias()
    query = (
        select(_view.c.allocation_id)
        .where(_view.c.stale, ~exists().where(successor.c.replaces_allocation_id == _view.c.allocation_id))
        .where(~exists().where(twin.c.request_json == _view.c.request_json, ~twin.c.stale))
        .order_by(_view.c.allocation_id)
    )
    with store.reading() as connection:
        return list(connection.scalars(query))
