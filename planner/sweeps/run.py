"""The coordinator: it finds the cells that are not stored yet, hands them out, and is the only writer."""

import hashlib
import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ... import __version__
from ...models.inputs.jobs import job_to_dict
from ...models.jobs.job import Job
from ...storage.cells import finished_keys, save_cell
from ...storage.settings import latest_rank_weights
from ...storage.store import Store
from ..api import active_tables
from .tasks import Failure, Finished, Task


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

    def __init__(self, jobs: Sequence[Job], store: Store):
        self._store, self._tuned = store, latest_rank_weights(store)
        tables = active_tables(store, {job.cluster.gpus[0].name for job in jobs})
        self._table_ids = {gpu: table.cost_table_id for gpu, table in tables.items()}
        self._pickled_tables = {gpu: pickle.dumps(table) for gpu, table in tables.items()}
        self.jobs = {cell_key(job, self._table_id(job)): job for job in jobs}
        # In the order of their hashes: a shuffle, so that the cells done so far predict the time of the rest.
        self.waiting = sorted(self.jobs.keys() - finished_keys(store, list(self.jobs)))
        self.counts = Counts(len(self.jobs), done_before=len(self.jobs) - len(self.waiting))
        self.faults = 0  # failures that the cell's own settings do not explain

    def tasks(self) -> Iterator[Task]:
        for key in self.waiting:
            job, weights = self.jobs[key], self._tuned and self._tuned.weights
            yield Task(key, job, self._pickled_tables.get(job.cluster.gpus[0].name), weights)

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
        return self._table_ids.get(job.cluster.gpus[0].name)


def _storable(text: str) -> str:
    return text.replace("\0", "").encode(errors="backslashreplace").decode()
