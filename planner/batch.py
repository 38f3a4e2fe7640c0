"""Many estimates from JSON lines. Every line gets an answer, whatever is wrong with it."""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..models.base.errors import InputError, MeshplanError
from ..models.base.scalars import with_key_names
from ..models.files.documents import parse_json
from ..models.hardware.table import CostTable
from ..models.inputs.jobs import load_job
from ..models.inputs.workloads import estimate_job

LINES_A_WORKER = 100  # fewer do not repay a process
LINES_A_TASK = 20
MOST_WORKERS = 8

Line = tuple[int, str]  # its number in the file, and its text
Answer = dict[str, Any]  # an estimate with the line's `id`, or {"id", "error"}

_answer_in_worker: Callable[[Line], Answer]


@contextmanager
def answer_lines(
    lines: Sequence[Line], tables: Mapping[str, CostTable], folder: Path | None
) -> Iterator[Iterator[Answer]]:
    """The answers, in the order of the lines. A model's path is relative to `folder`."""
    answer = partial(_answer, tables, folder)
    # Only a forked worker starts with the engine imported, and only Linux forks safely.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    workers = min(cores, len(lines) // LINES_A_WORKER, MOST_WORKERS)
    if workers < 2:
        yield map(answer, lines)
        return
    from .processes import Call, Pool, WorkerDiedError  # Pebble is slow to import, and a short batch needs none

    def in_order(pool: Pool) -> Iterator[Answer]:
        """If a worker is killed, this process answers the lines that are left."""
        starts = range(0, len(lines), LINES_A_TASK)
        futures = deque(pool.submit(Call(_work, lines[start : start + LINES_A_TASK])) for start in starts)
        for start in starts:
            try:
                yield from futures.popleft().result()
            except WorkerDiedError:
                pool.close()
                yield from map(answer, lines[start:])
                return

    with closing(Pool(workers, partial(_start_worker, answer), "fork")) as pool:
        yield in_order(pool)


def _start_worker(answer: Callable[[Line], Answer]) -> None:
    """A fork inherits the cost tables, which would otherwise be pickled for every task."""
    global _answer_in_worker
    _answer_in_worker = answer


def _work(lines: Sequence[Line]) -> list[Answer]:
    return [_answer_in_worker(line) for line in lines]


def _answer(tables: Mapping[str, CostTable], folder: Path | None, line: Line) -> Answer:
    number, text = line
    request = None
    try:
        request = with_key_names(parse_json(text))
        if not isinstance(request.get("job"), dict):
            raise InputError("expected the job itself", field="job", fix='Write {"id": 1, "job": {"model": ...}}.')
        job = load_job(request["job"], folder=folder)
        estimate = estimate_job(job, tables.get(job.cluster.gpus[0].name))
        answer = estimate.model_dump(mode="json") | {"warnings": [*estimate.warnings, *job.notes]}
    except MeshplanError as error:
        answer = {"error": f"line {number}: {error}"}
    except Exception as error:  # a bug of ours must not cost the other lines their answers
        answer = {"error": f"line {number}: a fault in meshplan, {type(error).__name__}: {error}"}
    return {"id": _id_of(request, text), **answer}


def _id_of(request: dict[str, Any] | None, text: str) -> Any:
    """None where it cannot be read, or written back as JSON."""
    with suppress(ValueError, RecursionError, AttributeError):
        line_id = (json.loads(text) if request is None else request).get("id")  # json takes a repeated key
        json.dumps(line_id, allow_nan=False)
        return line_id
    return None
