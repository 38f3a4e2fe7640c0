"""What a worker is sent, and what it sends back. Workers never see the database."""

import pickle
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ... import __version__
from ...models.base.errors import InputError, MeshplanError
from ...models.inputs.jobs import load_job
from ...models.jobs.job import Job
from ...models.jobs.results import SearchResult

if TYPE_CHECKING:
    from ...models.hardware.table import CostTable

POLL_INTERVAL_S = 0.1  # how soon a waiting coordinator notices Ctrl-C


class Task(NamedTuple):
    key: str
    job: Job  # of one GPU type and count
    pickled_table: bytes | None  # None: the built-in table
    rank_weights: dict[str, float] | None
    version: str = __version__


class Failure(NamedTuple):
    reason: str
    bad_input: bool = False  # the cell itself is at fault, so another try would fail alike


Outcome = SearchResult | Failure
Finished = tuple[Task, Outcome]


def run_task(task: Task) -> Outcome:
    from ..search.run import run_search  # the coordinator needs no solver

    if task.version != __version__:
        return Failure(f"a worker runs meshplan {__version__}, not {task.version}: install the same on all of them")
    try:
        tables = {task.job.cluster.gpus[0].name: _table(task.pickled_table)} if task.pickled_table else None
        return run_search(load_job(task.job), tables=tables, rank_weights=task.rank_weights)
    except MeshplanError as error:
        return Failure(str(error), isinstance(error, InputError))
    except Exception as error:  # a bug of ours must not cost the other cells their answers
        return Failure(f"a fault in meshplan, {type(error).__name__}: {error}")


@lru_cache(maxsize=16)
def _table(pickled: bytes) -> "CostTable":
    """Cells that share a table then share what it has looked up."""
    return pickle.loads(pickled)
