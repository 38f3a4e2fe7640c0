"""What the routes of one server share."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request

from ...storage import engines
from ...storage.errors import LOCKED, StoreError
from ...storage.store import open_store
from ...storage.tasks import interrupt_tasks
from ..processes import Call
from .settings import Settings
from .tasks import Tasks
from .warm_up import warm_up
from .workers import CallCancelledError, WorkerPool

# The engine holds the GIL: more threads would add no speed, and starve the event loop. With two, one slow estimate
# does not hold up the rest.
ENGINE_THREADS = 2

T = TypeVar("T")


class Context:
    def __init__(self, settings: Settings):
        self.store = open_store(settings.db)
        self.pool = WorkerPool(settings.workers, settings.queue_size, warm_up)
        self.tasks = Tasks(self.store, self.pool)
        self._engine_threads = anyio.CapacityLimiter(ENGINE_THREADS)
        self._writer_thread = anyio.CapacityLimiter(1)

    def start(self) -> None:
        interrupt_tasks(self.store)
        self.pool.start()
        warm_up()
        self.pool.wait_until_warm()

    def stop(self) -> None:
        self.pool.close()
        self.store.close()

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """For work of milliseconds. Searches go to `pool`."""
        return await anyio.to_thread.run_sync(function, *args, limiter=self._engine_threads)

    async def in_workers(self, calls: Sequence[Call], client: Request) -> list[Any]:
        """Their results. They queue with the searches, and are stopped when one fails or the client hangs up."""

        def stop_all() -> None:
            for call in reversed(calls):  # or a freed worker would take up one that is about to be stopped
                self.pool.stop(call, CallCancelledError())

        async def stop_on_hang_up() -> None:
            while (await client.receive())["type"] != "http.disconnect":
                pass
            stop_all()

        self.pool.submit(calls)
        watching = asyncio.create_task(stop_on_hang_up())
        try:
            return [await asyncio.wrap_future(call.future) for call in calls]
        finally:
            watching.cancel()
            stop_all()

    async def write(self, function: Callable[..., T], *args: Any) -> T:
        """Requests wait for their turn without a thread, so a locked database leaves all threads to the readers."""
        with anyio.move_on_after(engines.LOCK_WAIT_S):  # this ends the wait for a turn, never a turn that has begun
            return await anyio.to_thread.run_sync(function, *args, limiter=self._writer_thread)
        raise StoreError(f"{self.store.label}: {LOCKED}")


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


ContextDep = Annotated[Context, Depends(_context)]
