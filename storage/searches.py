"""Searches, with everything that it takes to repeat them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, func, insert, select

from .. import __version__
from ..models.inputs.jobs import job_to_dict, load_job
from ..models.jobs.job import Job
from ..models.jobs.results import SearchResult, Trial
from .plans import insert_plans, plans_of_search
from .rows import batches, find_row
from .schema import active_cost_tables, search_cost_tables, search_records, search_trials
from .store import Store
from .tasks import TaskOutcome, end_task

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
    task_id: int | None = None,
) -> SearchResult:
    """Stores it in one transaction, with the end of the service's task if it has one, and returns it with its ids.

    A search that replaces another is not stored if another process has stored the same meanwhile: that is returned.
    """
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
        if replaces_search_id:
            (twin_id,) = find_searches(store, [(job, table_ids)])
            if twin_id and twin_id != replaces_search_id:
                return load_search(store, twin_id).result
        search_id = connection.execute(insert(search_records).returning(search_records.c.search_id), row).scalar_one()
        for table, rows in ((search_cost_tables, tables), (search_trials, trials)):
            if rows:
                connection.execute(insert(table), [row | {"search_id": search_id} for row in rows])
        plans = insert_plans(store, search_id, created_at, job, result)
        if task_id:
            end_task(store, task_id, TaskOutcome("done", search_id))
    return result.model_copy(update={"search_id": search_id, "plans": plans})


def find_searches(store: Store, wanted: Sequence[tuple[Job, Mapping[str, int | None]]]) -> list[int | None]:
    """For each job and its cost tables by GPU, the newest search of just that by this version of meshplan."""
    searches, used = search_records.c, search_cost_tables.c
    query = select(searches.job_key, used.search_id, used.gpu, used.cost_table_id).join_from(
        search_records, search_cost_tables
    )
    keys = [job_key(job) for job, _ in wanted]
    tables_of: dict[str, dict[int, dict[str, int | None]]] = defaultdict(lambda: defaultdict(dict))
    with store.reading() as connection:
        for batch in batches(keys):
            found = query.where(searches.job_key.in_(batch), searches.meshplan_version == __version__)
            for key, search_id, gpu, table_id in connection.execute(found):
                tables_of[key][search_id][gpu] = table_id

    def newest(key: str, table_ids: Mapping[str, int | None]) -> int | None:
        stored = tables_of[key].items()
        return max((n for n, ids in stored if all(table_ids.get(gpu) == ids[gpu] for gpu in ids)), default=None)

    return [newest(key, table_ids) for key, (_, table_ids) in zip(keys, wanted, strict=True)]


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
    """Stale searches that no replan has replaced, and whose job has no fresh search, as after a sweep or a rollback."""
    searches, successor, twin = search_records.c, search_records.alias().c, search_records.alias().c
    query = (
        select(searches.search_id)
        .where(_is_stale(searches.search_id), ~exists().where(successor.replaces_search_id == searches.search_id))
        .where(~exists().where(twin.job_key == searches.job_key, ~_is_stale(twin.search_id)))
        .order_by(searches.search_id)
    )
    with store.reading() as connection:
        return list(connection.scalars(query))


def _is_stale(search_id: ColumnElement[int]) -> ColumnElement[bool]:
    """It priced a GPU with another table than the active one."""
    used, active = search_cost_tables.alias(), active_cost_tables.alias()
    return (
        select(used.c.gpu)
        .outerjoin(active, active.c.gpu == used.c.gpu)
        .where(used.c.search_id == search_id)
        .where(func.coalesce(used.c.cost_table_id, 0) != func.coalesce(active.c.cost_table_id, 0))
        .exists()
    )
