"""The functions behind `import meshplan`, the commands and the service.

The solver, the engine and SQLAlchemy take seconds to import, so each function imports what it needs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from ..models.inputs.jobs import JobSource, load_job
from ..models.jobs.job import Cluster, Job, LayoutPins
from ..models.jobs.results import Estimate, SearchResult
from ..storage.errors import StoreError
from ..storage.location import is_absent, locate

if TYPE_CHECKING:
    from ..models.hardware.table import CostTable
    from ..models.workload.workload import Workload
    from ..storage.plans import StoredPlan
    from ..storage.store import Store

Database: TypeAlias = "Store | str | os.PathLike[str] | None"
Progress: TypeAlias = Callable[[str, int, int], None]  # phase, done, total


class UnstoredSearchError(StoreError):
    """The search finished but could not be stored. `result` holds it."""

    def __init__(self, message: str, result: SearchResult | None = None):
        super().__init__(message)
        self.result = result


def estimate(job: JobSource, db: Database = None) -> Estimate:
    """Memory, time and cost of the job's one layout, by the database's active cost table. Stores nothing."""
    from ..models.inputs.workloads import estimate_job

    job = load_job(job)
    tables, caveats = _tables_for(job, db)
    result = estimate_job(job, tables.get(job.cluster.gpus[0].name))
    return result.model_copy(update={"warnings": (*result.warnings, *caveats)})


def search(
    job: JobSource, db: Database = None, *, store: bool = True, progress: Progress | None = None
) -> SearchResult:
    """The best layouts, stored unless `store` is false. When nothing fits, `status` and `reasons` say so.

    `progress(phase, done, total)` is called as the search goes; an exception from it cancels the search.
    """
    job = load_job(job)
    with opened(db, create=store) as database:
        return _search(job, database, progress, save=store)


def search_again(search_id: int, db: Database = None, *, progress: Progress | None = None) -> SearchResult:
    """Repeats a stored search with today's cost tables, and stores it as that search's successor."""
    from ..storage.searches import load_search_job

    with opened(db) as database:
        return _search(load_search_job(database, search_id), database, progress, replaces_search_id=search_id)


def search_for_task(task_id: int, job: Job, db: Database, *, progress: Progress) -> None:
    """The service's task ends in the transaction that stores its search, so no crash can part the two."""
    with opened(db) as database:
        _search(job, database, progress, task_id=task_id)


def load_plan(plan_id: int, db: Database = None) -> tuple[Job, StoredPlan]:
    """A stored plan, and the job whose estimate it is."""
    from ..storage import plans, searches

    with opened(db) as database:
        stored = plans.load_plan(database, plan_id)
        return job_of_plan(searches.load_search_job(database, stored.search_id), stored.plan), stored


def job_of_plan(job: Job, plan: Estimate) -> Job:
    """The searched job, narrowed to one plan's GPU, GPU count, batch and layout."""
    index = [gpu.name for gpu in job.cluster.gpus].index(plan.gpu)
    cluster = Cluster(
        gpus=(job.cluster.gpus[index],),
        num_gpus=(plan.num_gpus,),
        prices_per_gpu_hour=(job.cluster.prices_per_gpu_hour[index],),
    )
    train = job.train.model_copy(update={"global_batch_size": plan.global_batch_size})
    pins = LayoutPins.model_validate(dict(plan.layout))
    return job.model_copy(update={"cluster": cluster, "train": train, "layout": pins})


def active_tables(db: Database, gpus: Collection[str] | None = None) -> dict[str, CostTable]:
    """The database's active cost tables by GPU name, for `gpus` or for all. A GPU without one is left out."""
    if _is_address(db) and is_absent(locate(db)):
        return {}
    from ..storage.settings import active_cost_table_ids

    with opened(db) as database:
        ids = {
            gpu: table_id for gpu, table_id in active_cost_table_ids(database).items() if gpus is None or gpu in gpus
        }
        if not ids:
            return {}
        from .calibration.tables import load_cost_table

        return {gpu: load_cost_table(database, table_id) for gpu, table_id in ids.items()}


def active_workload(job: Job, db: Database) -> Workload:
    """The job on its first GPU, priced by the database's active cost table."""
    from ..models.inputs.workloads import workload_of

    name = job.cluster.gpus[0].name
    return workload_of(job, table=active_tables(db, [name]).get(name))


@contextmanager
def opened(db: Database, *, create: bool = False) -> Iterator[Store]:
    """An open store as it is; a path or URL opened for the block. Without `create`, a missing file reads as empty."""
    from ..storage.store import Store, open_store

    if isinstance(db, Store):
        yield db
    else:
        with open_store(db, create=create) as database:
            yield database


def _is_address(db: Database) -> TypeGuard[str | os.PathLike[str] | None]:
    return db is None or isinstance(db, str | os.PathLike)


def _tables_for(job: Job, db: Database) -> tuple[dict[str, CostTable], tuple[str, ...]]:
    """The active tables of the job's GPUs and of their bases, and what to know about how they apply."""
    tables = active_tables(db, {name for gpu in job.cluster.gpus for name in (gpu.name, gpu.base) if name})
    if not tables:
        return {}, ()
    from .calibration.caveats import table_caveats

    return tables, tuple(table_caveats(job.cluster.gpus, tables, job.software.framework))


def _search(
    job: Job,
    database: Store,
    progress: Progress | None,
    *,
    save: bool = True,
    replaces_search_id: int | None = None,
    task_id: int | None = None,
) -> SearchResult:
    from ..models.inputs.workloads import workload_of
    from ..storage.searches import save_search
    from ..storage.settings import latest_rank_weights
    from .exports.run import why_unbuildable
    from .search.run import run_search

    tables, caveats = _tables_for(job, database)
    tuned = latest_rank_weights(database)
    result = run_search(
        job, tables=tables, rank_weights=tuned.weights if tuned else None, progress=progress, hints=True
    )
    if result.plans:
        best = result.plans[0]
        workload = workload_of(job_of_plan(job, best), table=tables.get(best.gpu))
        caveats += tuple(why_unbuildable(workload, best.layout))
    result = result.model_copy(update={"warnings": (*result.warnings, *caveats)})
    if not save:
        return result
    try:
        return save_search(
            database,
            job,
            result,
            cost_table_ids={gpu: table.cost_table_id for gpu, table in tables.items()},
            rank_weights_id=tuned.rank_weights_id if tuned else None,
            replaces_search_id=replaces_search_id,
            task_id=task_id,
        )
    except StoreError as error:
        raise UnstoredSearchError(f"the search was not stored: {error}", result) from error
