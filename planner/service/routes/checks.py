"""A pasted run, or a job with its layout, to what `meshplan check` says of it."""

import asyncio

from fastapi import APIRouter

from ....models.inputs.jobs import load_job
from ....models.jobs.job import Job
from ...checking.results import Check
from ...checking.run import check_job
from ...importing.imported import ImportedRun
from ...importing.run import import_texts
from ..context import ContextDep
from ..errors import documented
from ..workers import CallCancelledError, search_call
from .imports import PastedFile, PastedRun

router = APIRouter(tags=["importing"], responses=documented(413, 429))


class CheckedRun(PastedRun):
    files: tuple[PastedFile, ...] = ()  # none: `job` is a whole job


@router.post("/check")
async def check(body: CheckedRun, context: ContextDep) -> Check:
    """Whether it launches and fits, whether its speed is normal, and what to change. It queues like a search."""
    job, imported = await context.compute(_read, body)
    call = search_call(check_job, job, context.store.location, imported)
    context.pool.submit([call])
    try:
        result: Check = await asyncio.wrap_future(call.future)
    finally:
        context.pool.stop(call, CallCancelledError())
    return result


def _read(body: CheckedRun) -> tuple[Job, ImportedRun | None]:
    if not body.files:
        return load_job(body.job, allow_files=False), None
    imported = import_texts([(file.name, file.text) for file in body.files], body.job)
    return imported.load(), imported
