"""Many estimates from JSON lines. Every line gets an answer, whatever is wrong with it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..models.costs.table import CostTable
from ..models.errors import InputError, MeshplanError
from ..models.estimate import estimate_job
from ..models.inputs.documents import parse_json
from ..models.inputs.jobs import load_job
from ..models.inputs.scalars import with_key_names


def answer_line(number: int, line: str, tables: Mapping[str, CostTable], folder: Path | None) -> dict[str, Any]:
    """An estimate with the line's `id`, or {"id", "error"}. A model's path is relative to `folder`."""
    request = None
    try:
        request = with_key_names(parse_json(line))
        if not isinstance(request.get("job"), dict):
            raise InputError("expected the job itself", field="job", fix='Write {"id": 1, "job": {"model": ...}}.')
        job = load_job(request["job"], folder=folder)
        estimate = estimate_job(job, tables.get(job.cluster.gpus[0].name))
        answer = estimate.model_dump(mode="json") | {"warnings": [*estimate.warnings, *job.notes]}
    except MeshplanError as error:
        answer = {"error": f"line {number}: {error}"}
    except Exception as error:  # a bug of ours must not cost the other lines their answers
        answer = {"error": f"line {number}: a fault in meshplan, {type(error).__name__}: {error}"}
    return {"id": _id_of(request, line), **answer}


def _id_of(request: dict[str, Any] | None, line: str) -> Any:
    """None where it cannot be read, or written back as JSON."""
    with suppress(ValueError, RecursionError, AttributeError):
        line_id = (json.loads(line) if request is None else request).get("id")  # json takes a repeated key
        json.dumps(line_id, allow_nan=False)
        return line_id
    return None
