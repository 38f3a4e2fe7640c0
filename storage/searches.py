"""Searches, with everything that it takes to repeat them."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import exists, func, insert, select

from .. import __version__
from ..models.inputs.jobs import job_to_dict, load_job
from ..models.jobs.job import Job
from ..models.jobs.results import SearchResult, Trial
from .plans import insert_plans, plans_of_search
from .rows import find_row
from .schema import active_cost_tables, search_cost_tables, search_records, search_trials
from .store import Store

_IN_COLUMNS = {"status", "objective", "gap", "feasible_layouts", "simulated"}
_IN_COLUMNS |= {"gap_any_split", "recommended_rank", "recommended_because"}
_STORED_APART = {"search_id", "reasons", "warnings", "plans", "trials"}


class StoredSearch(NamedTuple):
    job: Job
    result: SearchResult
    created_at: datetime
    cost_table_ids: dict[str, int | None]  # by GPU; None: the built-in table
    meshplan_version: str
    replaces_search_id: int | None


def job_key(job: Job) -> str:
    """Equal for jobs that differ only in their names."""
    return hashlib.sha256(json.dumps(job_to_dict(job) | {"name": None}, sort_keys=True).encode()).hexdigest()


def save_search(
    store: Store,
    job: Job,
    result: SearchResult,
    *,
    cost_table_ids: Mapping[str, int | None] | None = None,
    rank_weights_id: int | None = None,
    replaces_search_id: int | None = None,
) -> SearchResult:
    """Stores it in one transaction, and returns it with its ids."""
    table_ids = {gpu.name: (cost_table_ids or {}).get(gpu.name) for gpu in job.cluster.gpus}
    created_at = datetime.now(UTC)
    row = result.model_dump(include=_IN_COLUMNS) | {
        "created_at": created_at,
        "name": job.name,
        "seed": job.search.seed,
        "meshplan_version": __version__,
        "rank_weights_id": rank_weights_id,
        "replaces_search_id": replaces_search_id,
        "reasons_json": json.dumps(result.reasons),
        "warnings_json": json.dumps(result.warnings),
        "advice_json": result.model_dump_json(exclude=_IN_COLUMNS | _STORED_APART),
        "job_json": json.dumps(job_to_dict(job)),
        "job_key": job_key(job),
    }
    trials = [
        {"position": position, "number": trial.number, "value": trial.value, "weights_json": json.dumps(trial.weights)}
        for position, trial in enumerate(result.trials)
    ]
    tables = [{"gpu": gpu, "cost_table_id": table_id} for gpu, table_id in table_ids.items()]
    with store.writing() as connection:
        search_id = connection.execute(insert(search_records).returning(search_records.c.search_id), row).scalar_one()
        for table, rows in ((search_cost_tables, tables), (search_trials, trials)):
            if rows:
                connection.execute(insert(table), [row | {"search_id": search_id} for row in rows])
        plans = insert_plans(store, search_id, created_at, job, result)
    return result.model_copy(update={"search_id": search_id, "plans": plans})


def load_search(store: Store, search_id: int) -> StoredSearch:
    with store.reading() as connection:
        row = find_row(store, search_records.c.search_id, search_id, "search")
        trials = connection.execute(
            select(search_trials).where(search_trials.c.search_id == search_id).order_by(search_trials.c.position)
        ).all()
        tables = connection.execute(select(search_cost_tables).where(search_cost_tables.c.search_id == search_id)).all()
        plans = plans_of_search(store, search_id)
    result = SearchResult(
        search_id=search_id,
        **{name: getattr(row, name) for name in _IN_COLUMNS},
        reasons=json.loads(row.reasons_json),
        warnings=json.loads(row.warnings_json),
        plans=plans,
        **json.loads(row.advice_json or "{}"),
        trials=tuple(Trial(number=t.number, weights=json.loads(t.weights_json), value=t.value) for t in trials),
    )
    table_ids = {table.gpu: table.cost_table_id for table in tables}
    return StoredSearch(
        load_search_job(store, search_id),
        result,
        row.created_at,
        table_ids,
        row.meshplan_version,
        row.replaces_search_id,
    )


def load_search_job(store: Store, search_id: int) -> Job:
    row = find_row(store, search_records.c.search_id, search_id, "search")
    return load_job(json.loads(row.job_json), allow_files=False)


def stale_search_ids(store: Store) -> list[int]:
    """Searches that priced a GPU with another table than its active one, and that no replan has replaced."""
    used, active = search_cost_tables.c, active_cost_tables.c
    query = (
        select(used.search_id)
        .distinct()
        .outerjoin(active_cost_tables, active.gpu == used.gpu)
        .where(func.coalesce(used.cost_table_id, 0) != func.coalesce(active.cost_table_id, 0))
        .where(~exists().where(search_records.c.replaces_search_id == used.search_id))
        .order_by(used.search_id)
    )
    with store.reading() as connection:
        return list(connection.scalars(query))
