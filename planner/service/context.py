"""What the routes of one server share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request

from ...models.estimate import estimate_job
from ...models.job import Job
from ...models.workload import Workload, workload_of
from ...storage.store import open_store
from ...storage.tasks import interrupt_tasks
from .. import api
from .settings import Settings
from .tasks import Tasks
from .workers import WorkerPool

# The engine holds the GIL: more threads would add no speed, and starve the event loop. With two, one slow estimate
# does not hold up the rest.
ENGINE_THREADS = 2
_WARM_UP_JOB = {
    "model": {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "vocab_size": 1024},
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 2},
    "train": {"seq_len": 512, "global_batch_size": 4},
    "layout": {"pp": 2},
}

T = TypeVar("T")


class Context:
    def __init__(self, settings: Settings):
        self.store = open_store(settings.db)
        self.pool = WorkerPool(settings.workers, settings.queue_size, _warm_up_worker)
        self.tasks = Tasks(self.store, self.pool)
        self._engine_threads = anyio.CapacityLimiter(ENGINE_THREADS)

    def start(self) -> None:
        interrupt_tasks(self.store)
        self.pool.start()
        _warm_up()

    def stop(self) -> None:
        self.pool.close()
        self.store.close()

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """For work of milliseconds. Searches go to `pool`."""
        return await anyio.to_thread.run_sync(function, *args, limiter=self._engine_threads)


def active_workload(job: Job, db: api.Database) -> Workload:
    """With the database's active cost table."""
    name = job.cluster.gpus[0].name
    return workload_of(job, table=api.active_tables(db, [name]).get(name))


def _warm_up() -> None:
    """Loads the engine and its compiled timeline, so that the first request does not wait for them."""
    estimate_job(api.load_job(_WARM_UP_JOB, allow_files=False))


def _warm_up_worker() -> None:
    from ..search import run  # noqa: F401 - the solver's import takes a second

    _warm_up()


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


ContextDep = Annotated[Context, Depends(_context)]
