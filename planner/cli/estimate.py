"""`meshplan estimate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ...models.base.errors import InputError
from .common import DbOption, JsonOption, print_json, print_text, print_warning, progress_bar
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, JobArguments, takes_job


@takes_job(JOB_FLAGS, LAYOUT_FLAGS)
def command(
    arguments: JobArguments,
    batch: Annotated[
        str | None,
        typer.Option(metavar="FILE", help='Estimate each {"id", "job"} line of FILE, or of stdin for "-".'),
    ] = None,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Memory, time and cost of one layout, and where they go. Exits 0 also when it does not fit.

    Give a job file, flags, or both: flags override the file. --batch prints one JSON line for each line that it
    reads: an estimate with its `id`, or {"id", "error"}.
    """
    from .. import api
    from .explain import print_estimate

    if batch is not None:
        if arguments.path or arguments.overrides:
            raise InputError("takes no job file and no job flags", field="--batch", fix="Put each job in its line.")
        _estimate_batch(batch, db)
        return
    job = arguments.load()
    estimate = api.estimate(job, db)
    if as_json:
        print_json(estimate)
    else:
        print_estimate(estimate, job)
        if not (estimate.fits and estimate.launchable):
            print_text("\n`meshplan check` takes the same arguments, and says what to change.")
    for warning in estimate.warnings:
        print_warning(warning)


def _estimate_batch(file: str, db: str | None) -> None:
    from ...models.base.limits import MAX_DATA_BYTES, check_limit
    from ...models.files.documents import json_lines
    from ...models.files.text import decode_text, read_text

    if file == "-":
        data = sys.stdin.buffer.read(MAX_DATA_BYTES + 1)
        check_limit(len(data), MAX_DATA_BYTES, "bytes in a batch")
        lines, folder = list(json_lines(decode_text(data))), None
    else:
        lines, folder = list(json_lines(read_text(file))), Path(file).parent

    from ..api import active_tables
    from ..batch import answer_lines

    failed = 0
    with (
        answer_lines(lines, active_tables(db), folder) as answers,
        progress_bar(show=not sys.stdout.isatty()) as update,  # on one terminal, the lines would tear the bar
    ):
        for done, answer in enumerate(answers, start=1):
            failed += "error" in answer
            print_json(answer, one_line=True)
            update("estimating", done, len(lines))
    if failed:
        print_warning(f"{failed:,} of {len(lines):,} lines gave an error")
