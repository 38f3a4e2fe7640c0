"""The coordinator: it finds the cells that are not stored yet, hands them out, and is the only writer."""

import hashlib
import json
import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ... import __version__
from ...models.inputs.jobs import job_to_dict
from ...models.jobs.job import Job
from ...storage.cells import adopt_searches, finished_keys, save_cell
from ...storage.settings import active_cost_table_ids, latest_rank_weights
from ...storage.store import Store
from ..api import active_tables
from .tasks import Failure, Finished, Task, run_task

if TYPE_CHECKING:
    from ...models.hardware.table import CostTable


@dataclass
class Counts:
    """Of searches. When a sweep has run to its end, the last three add up to the first."""

    total: int
    done_before: int = 0
    done_now: int = 0
    failed: int = 0


def cell_key(job: Job, cost_table_id: int | None) -> str:
    """All that decides a cell's result. The version stands for the built-in tables and the cost model."""
    content = [job_to_dict(job) | {"name": None}, cost_table_id, __version__]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Sweep:
    """Cost tables and rank weights are read once: a calibration meanwhile applies to the next run."""

    def __init__(self, jobs: Sequence[Job], store: Store, tables: "Mapping[str, CostTable] | None" = None):
        self._store, self._tuned = store, latest_rank_weights(store)
        gpus = {job.cluster.gpus[0].name for job in jobs}
        tables = active_tables(store, gpus) if tables is None else tables
        self.table_ids = {gpu: tables[gpu].cost_table_id if gpu in tables else None for gpu in gpus}
        self._pickled_tables = {gpu: pickle.dumps(table) for gpu, table in tables.items()}
        self.keys = [cell_key(job, self._table_id(job)) for job in jobs]
        self.jobs = dict(zip(self.keys, jobs, strict=True))
        unfinished = self.jobs.keys() - finished_keys(store, list(self.jobs))
        adopted = adopt_searches(store, {key: (self.jobs[key], self._table_id(self.jobs[key])) for key in unfinished})
        # In the order of their hashes: a shuffle, so that the cells done so far predict the time of the rest.
        self.waiting = sorted(unfinished - adopted)
        self.counts = Counts(len(self.jobs), done_before=len(self.jobs) - len(self.waiting))
        self.faults = 0  # failures that the cell's own settings do not explain

    def tasks(self) -> Iterator[Task]:
        for key in self.waiting:
            job, weights = self.jobs[key], self._tuned and self._tuned.weights
            yield Task(key, job, self._pickled_tables.get(job.cluster.gpus[0].name), weights)

    def start(
        self, workers: int | None, scheduler: str | None, stop: threading.Event, note: Callable[[str], None]
    ) -> Generator[Finished, None, None]:
        """On Dask, else in `workers` processes, else in this one."""
        from . import dask_cluster, local

        if scheduler is not None:
            return dask_cluster.run_on_dask(self.tasks(), dask_cluster.connect(scheduler), workers, stop, note)
        if workers:
            return local.run_locally(self.tasks(), min(workers, len(self.waiting)), stop)
        return ((task, run_task(task)) for task in self.tasks() if not stop.is_set())

    def store(self, finished: Iterable[Finished], progress: Callable[[int], None]) -> None:
        weights_id = self._tuned.rank_weights_id if self._tuned else None
        for done, (task, outcome) in enumerate(finished, start=1):
            result = _storable(outcome.reason) if isinstance(outcome, Failure) else outcome
            if not save_cell(self._store, task.key, task.job, result, self._table_id(task.job), weights_id):
                self.counts.done_before += 1  # another coordinator was first
            elif isinstance(outcome, Failure):
                self.counts.failed += 1
                self.faults += not outcome.bad_input
            else:
                self.counts.done_now += 1
            progress(done)

    def _table_id(self, job: Job) -> int | None:
        return self.table_ids[job.cluster.gpus[0].name]


def stale_warning(store: Store, table_ids: Mapping[str, int | None]) -> Iterator[str]:
    """Of a run that began with these tables, if a calibration or a rollback came before its end."""
    active = active_cost_table_ids(store)
    if changed := sorted(gpu for gpu, table_id in table_ids.items() if active.get(gpu) != table_id):
        yield f"the cost table of {' and '.join(changed)} changed meanwhile, so those plans are stale: run it again"


def _storable(text: str) -> str:
    return text.replace("\0", "").encode(errors="backslashreplace").decode()
