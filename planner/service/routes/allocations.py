"""Allocations of a fleet, in the background."""

import json
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Query, Response
from fastapi.concurrency import run_in_threadpool

from ....models.base.values import Frozen
from ....models.files.documents import parse_document
from ....models.inputs.fleets import load_fleet
from ....models.jobs.fleet import AllocationStatus, Fleet, FleetObjective
from ....storage.allocations import list_allocations
from ..context import ContextDep
from ..errors import documented
from ..tasks import FinishedAllocation, SearchWithoutResult
from .jobs import MAX_NOTES, NOTES_HEADER

router = APIRouter(prefix="/allocations", tags=["allocations"])

_JOB = {"model": "llama-3.2-1b", "train": {"seq_len": 2048, "global_batch_size": 64, "total_tokens": "100B"}}
_EXAMPLE = {
    "fleet": [{"gpu": "h100", "num_gpus": 16, "price_per_gpu_hour": 2.5}],
    "jobs": [{"name": "base", "job": _JOB, "deadline_days": 30}, {"name": "anneal", "job": _JOB, "after": ["base"]}],
    "objective": "makespan",
}
FleetBody = Annotated[
    dict[str, Any],
    Body(examples=[_EXAMPLE], description="As `allocate` reads it, with jobs inline; or that file's `text` alone."),
]
AllocationId = Annotated[str, Path(description="What starting it returned, or a stored `allocation_id`.")]


class AllocationRow(Frozen):
    allocation_id: int
    created_at: datetime
    name: str
    status: AllocationStatus
    objective: FleetObjective
    gap: float | None
    makespan_days: float | None
    gpu_hours: float | None
    cost: float | None
    max_cost: float | None
    meshplan_version: str
    replaces_allocation_id: int | None
    stale: bool


@router.post("", status_code=202, responses=documented(413, 429), response_model_exclude_none=True)
async def start_allocation(body: FleetBody, context: ContextDep, response: Response) -> SearchWithoutResult:
    """Queues an allocation. Its searches are stored one by one, so posting it again resumes."""
    fleet = await context.compute(_fleet_of, body)
    started = await context.write(context.tasks.start, fleet)
    response.headers["Location"] = f"/v1/allocations/{started.id}"
    if fleet.notes:
        response.headers[NOTES_HEADER] = json.dumps(fleet.notes[:MAX_NOTES])
    return started


def _fleet_of(body: dict[str, Any]) -> Fleet:
    is_pasted = body.keys() == {"text"} and isinstance(body["text"], str)
    return load_fleet(parse_document(body["text"]) if is_pasted else body, allow_files=False)


@router.get("")
def get_allocations(
    context: ContextDep, limit: Annotated[int, Query(ge=1, le=1000)] = 50, offset: Annotated[int, Query(ge=0)] = 0
) -> list[AllocationRow]:
    """The stored ones, newest first."""
    return [AllocationRow(**row) for row in list_allocations(context.store, limit=limit, offset=offset)]


@router.get("/{id}", responses=documented(404))
def get_allocation(id: AllocationId, context: ContextDep) -> FinishedAllocation | SearchWithoutResult:
    """Its progress while `status` is `queued` or `running`, then what `meshplan allocate --json` prints."""
    return context.tasks.allocation_status(id)


@router.delete("/{id}", responses=documented(404))
async def cancel_allocation(id: AllocationId, context: ContextDep) -> FinishedAllocation | SearchWithoutResult:
    """Stops one that is queued or running. One that has ended stays as it is; nothing is deleted."""
    await context.write(context.tasks.cancel, id, "allocation")
    return await run_in_threadpool(context.tasks.allocation_status, id)
