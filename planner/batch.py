"""Many estimates from JSON lines. Every line gets an answer, whatever is wrong with it."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..models.costs.table import CostTable
from ..models.errors import InputError, MeshplanError
from ..models.estimate import estimate_job
from ..models.inputs.documents import parse_json
from ..models.inputs.jobs import load_job
from ..models.inputs.scalars import with_key_names
from .processes import follow_parent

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
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (answer,))
    answers: Iterator[Answer] = iter(())
    try:
        with suppress(BrokenProcessPool):
            answers = pool.map(_work, lines, chunksize=LINES_A_TASK)
        yield _finished_here(answers, answer, lines)
    finally:
        pool.shutdown(cancel_futures=True)


def _finished_here(
    answers: Iterator[Answer], answer: Callable[[Line], Answer], lines: Sequence[Line]
) -> Iterator[Answer]:
    """If a worker is killed, this process answers the lines that are left."""
    done = 0
    with suppress(BrokenProcessPool):
        for each in answers:
            done += 1
            yield each
    yield from map(answer, lines[done:])


def _start_worker(answer: Callable[[Line], Answer]) -> None:
    global _answer_in_worker
    _answer_in_worker = answer
    follow_parent()


def _work(line: Line) -> Answer:
    return _answer_in_worker(line)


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
