"""A pasted run, or a job with its layout, to what `meshplan check` says of it."""

from fastapi import APIRouter, Request

from ....models.inputs.jobs import load_job
from ....models.jobs.job import Job
from ...checking.results import Check
from ...checking.run import check_job
from ...importing.imported import ImportedRun
from ...importing.run import import_texts
from ..context import ContextDep
from ..errors import documented
from ..workers import search_call
from .imports import PastedFile, PastedRun

router = APIRouter(tags=["importing"], responses=documented(413, 429))


class CheckedRun(PastedRun):
    files: tuple[PastedFile, ...] = ()  # none: `job` is a whole job


@router.post("/check")
async def check(body: CheckedRun, context: ContextDep, client: Request) -> Check:
    """Whether it launches and fits, whether its speed is normal, and what to change. It queues like a search."""
    job, imported = await context.compute(_read, body)
    call = search_call(check_job, job, context.store.location, imported)
    result: Check = (await context.in_workers([call], client))[0]
    return result


def _read(body: CheckedRun) -> tuple[Job, ImportedRun | None]:
    if not body.files:
        return load_job(body.job, allow_files=False), None
    imported = import_texts([(file.name, file.text) for file in body.files], body.job)
    return imported.load(), imported
