"""The layouts most worth a short real run."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field, JsonValue

from ....models.base.messages import located
from ....models.base.values import Frozen
from ....models.inputs.jobs import load_job
from ....models.jobs.job import Job
from ...trials.results import Trials
from ...trials.run import MOST_CHOICES, trials
from ..context import ContextDep
from ..errors import documented
from ..workers import search_call

router = APIRouter(tags=["searches"], responses=documented(413, 429))


class Choice(Frozen):
    id: JsonValue
    job: dict[str, Any]


class TrialsRequest(Frozen):
    job: dict[str, Any] | None = None
    among: Annotated[tuple[Choice, ...], Field(max_length=MOST_CHOICES)] | None = None  # in the job's place
    count: int = 2


@router.post("/trials")
async def name_trials(body: TrialsRequest, context: ContextDep, client: Request) -> Trials:
    """What `meshplan trials --json` prints. It queues like a search; `/v1/launch-folder` gives a trial's files."""
    job, among = await context.compute(_read, body)
    call = search_call(partial(trials, count=body.count, among=among), job, context.store.location)
    result: Trials = (await context.in_workers([call], client))[0]
    return result


def _read(body: TrialsRequest) -> tuple[Job | None, list[tuple[Any, Job]] | None]:
    among = []
    for place, choice in enumerate(body.among or ()):
        with located(within=f"among.{place}.job"):
            among.append((choice.id, load_job(choice.job, allow_files=False)))
    return None if body.job is None else load_job(body.job, allow_files=False), None if body.among is None else among
