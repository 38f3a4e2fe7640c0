"""A run's scripts, configs and logs, pasted as texts, to its job."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from ....models.base.values import Frozen
from ...importing.run import import_texts
from ..context import ContextDep
from ..errors import documented

router = APIRouter(tags=["importing"], responses=documented(413))


class PastedFile(Frozen):
    name: Annotated[str, Field(max_length=200, description="By which the other files name it.")] = "pasted text"
    text: str


class PastedRun(Frozen):
    files: tuple[PastedFile, ...]
    job: dict[str, Any] = Field(default_factory=dict, description="Job keys that fill gaps and override.")


@router.post("/import")
async def import_run(body: PastedRun, context: ContextDep) -> dict[str, Any]:
    """The job of one run, and what its logs measured. No file of the server's is read, and nothing is executed."""
    texts = [(file.name, file.text) for file in body.files]
    return await context.compute(lambda: import_texts(texts, body.job).to_json())
