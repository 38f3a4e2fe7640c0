"""The cells of sweeps: each one search, or the reason that it failed."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Row, and_, delete, insert, or_, select

from ..models.inputs.jobs import job_to_dict
from ..models.jobs.job import Job
from ..models.jobs.results import Plan, SearchResult
from .rows import batches
from .schema import plan_details, plan_records, search_records, sweep_cells
from .searches import find_searches, save_search
from .store import Store


class StoredCell(NamedTuple):
    status: str  # its search's, or "failed"
    search_id: int | None
    reasons: list[str]  # why it failed, or why nothing fits
    best: Plan | None
    recommended: Plan | None  # the same, unless another is expected to do better at a real site
    recommended_because: str | None


def finished_keys(store: Store, keys: Sequence[str]) -> set[str]:
    """Those of `keys` that have a search. A failure is not final."""
    searched = select(sweep_cells.c.cell_key).where(sweep_cells.c.search_id.is_not(None))
    with store.reading() as connection:
        return {
            key
            for batch in batches(keys)
            for key in connection.scalars(searched.where(sweep_cells.c.cell_key.in_(batch)))
        }


def adopt_searches(store: Store, cells: Mapping[str, tuple[Job, int | None]]) -> set[str]:
    """Gives cells the searches that `replan` or `search` stored for their job and table. Returns those cells' keys."""
    wanted = [(job, {job.cluster.gpus[0].name: table_id}) for job, table_id in cells.values()]
    found = {key: search_id for key, search_id in zip(cells, find_searches(store, wanted), strict=True) if search_id}
    for batch in batches(list(found)):
        with store.writing() as connection:
            connection.execute(delete(sweep_cells).where(sweep_cells.c.cell_key.in_(batch)))
            connection.execute(insert(sweep_cells), [{"cell_key": key, "search_id": found[key]} for key in batch])
    return set(found)


def save_cell(
    store: Store, key: str, job: Job, outcome: SearchResult | str, cost_table_id: int | None, weights_id: int | None
) -> bool:
    """Stores a search, or why it failed, in one transaction. False, storing nothing, if the cell has a search."""
    gpu = job.cluster.gpus[0].name
    with store.writing() as connection:
        if finished_keys(store, [key]) or adopt_searches(store, {key: (job, cost_table_id)}):
            return False
        row: dict[str, object] = {"cell_key": key}
        if isinstance(outcome, str):
            row |= {"error": outcome, "model": job.model.name, "gpu": gpu, "num_gpus": job.cluster.num_gpus[0]}
            row["job_json"] = json.dumps(job_to_dict(job))
        else:
            saved = save_search(store, job, outcome, cost_table_ids={gpu: cost_table_id}, rank_weights_id=weights_id)
            row["search_id"] = saved.search_id
        connection.execute(delete(sweep_cells).where(sweep_cells.c.cell_key == key))
        connection.execute(insert(sweep_cells), row)
    return True


def load_cells(store: Store, keys: Sequence[str]) -> Iterator[tuple[str, StoredCell]]:
    """Those of `keys` that are stored, in that order, a few at a time."""
    cells, searches, plans = sweep_cells.c, search_records.c, plan_records.c
    query = (
        select(cells.cell_key, cells.search_id, cells.error, searches.status, searches.reasons_json)
        .add_columns(searches.recommended_because, plan_details.c.estimate_json)
        .select_from(sweep_cells)
        .outerjoin(search_records, searches.search_id == cells.search_id)
        .outerjoin(plan_records, and_(plans.search_id == cells.search_id, or_(plans.rank == 1, plans.recommended)))
        .outerjoin(plan_details, plan_details.c.plan_id == plans.plan_id)
        .order_by(plans.rank)
    )
    for batch in batches(keys):
        rows_of = defaultdict(list)
        with store.reading() as connection:
            for row in connection.execute(query.where(cells.cell_key.in_(batch))):
                rows_of[row.cell_key].append(row)
        yield from ((key, _cell(rows_of[key])) for key in batch if key in rows_of)


def _cell(rows: Sequence[Row[Any]]) -> StoredCell:
    """A row for the first plan, and another for the recommended one if that is not the first."""
    row = rows[0]
    reasons = [row.error] if row.search_id is None else json.loads(row.reasons_json)
    plans = [Plan.model_validate_json(each.estimate_json) if each.estimate_json else None for each in rows]
    return StoredCell(row.status or "failed", row.search_id, reasons, plans[0], plans[-1], row.recommended_because)
