"""Searches in the background."""

from typing import Annotated

from fastapi import APIRouter, Path, Response
from fastapi.concurrency import run_in_threadpool

from ..context import ContextDep
from ..errors import documented
from ..tasks import FinishedSearch, SearchWithoutResult
from .jobs import JobBody, job_of

router = APIRouter(prefix="/searches", tags=["searches"])

SearchId = Annotated[str, Path(description="What starting the search returned, or a stored search's `search_id`.")]


@router.post("", status_code=202, responses=documented(413, 429), response_model_exclude_none=True)
async def start_search(body: JobBody, context: ContextDep, response: Response) -> SearchWithoutResult:
    """Queues a search. Its plans are stored when it ends."""
    started = await context.write(context.tasks.start, await context.compute(job_of, body, response))
    response.headers["Location"] = f"/v1/searches/{started.id}"
    return started


@router.get("/{id}", responses=documented(404))
def get_search(id: SearchId, context: ContextDep) -> FinishedSearch | SearchWithoutResult:
    """Its progress while `status` is `queued` or `running`, then what `meshplan search --json` prints."""
    return context.tasks.status(id)


@router.delete("/{id}", responses=documented(404))
async def cancel_search(id: SearchId, context: ContextDep) -> FinishedSearch | SearchWithoutResult:
    """Stops a search that is queued or running. One that has ended stays as it is; nothing is deleted."""
    await context.write(context.tasks.cancel, id)
    return await run_in_threadpool(context.tasks.status, id)
