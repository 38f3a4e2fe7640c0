"""`meshplan trials`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...models.base.errors import InputError
from .common import (
    EXIT_NOTHING_FITS,
    MISSING,
    DbOption,
    JsonOption,
    counted,
    number,
    percent,
    print_heading,
    print_json,
    print_note,
    print_table,
    print_text,
    print_warning,
    progress_bar,
    write,
)
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS, JobArguments, takes_job
from .plan_table import cluster_text, layout_text, plan_row

if TYPE_CHECKING:
    from ...models.jobs.job import Job
    from ..trials.results import Trials


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS)
def command(
    arguments: JobArguments,
    count: Annotated[int, typer.Option("--count", metavar="N", min=1, help="How many to name at most.")] = 2,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Write a launch folder for each under this one.", show_default=False),
    ] = None,
    among: Annotated[
        Path | None,
        typer.Option("--among", metavar="FILE", help='Choose among {"id", "job"} lines instead.', show_default=False),
    ] = None,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Name the layouts most worth a short run on the real cluster. Exits 3 when nothing fits.

    Run them, give their logs to `meshplan calibrate --runs`, and ask again: it names the next, or says that no more
    are needed.
    """
    from ..trials.run import trials

    if among and (arguments.path or arguments.overrides):
        raise InputError("each of its lines is a whole job", field="--among", fix="Leave out JOB and the job's flags.")
    job, choices = (None, _read_choices(among)) if among else (arguments.load(), None)
    with progress_bar() as update:
        result = trials(job, db, count=count, folder=folder, among=choices, progress=update)
    if as_json:
        print_json(result)
    elif result.status == "infeasible":
        print_heading("Nothing fits.")
        for reason in result.reasons:
            print_text(f"- {reason}")
    else:
        _print_trials(result, folder, has_ids=bool(among))
    for note in result.notes:
        print_note(note)
    for warning in result.warnings:
        print_warning(warning)
    if result.status == "infeasible":
        raise typer.Exit(EXIT_NOTHING_FITS)


def _read_choices(path: Path) -> "list[tuple[Any, Job]]":
    """A line without an id goes by its number."""
    from ...models.base.limits import check_limit
    from ...models.base.messages import located
    from ...models.base.scalars import with_key_names
    from ...models.files.documents import json_lines, parse_json
    from ...models.files.text import read_text
    from ...models.inputs.jobs import load_job
    from ..trials.run import MOST_CHOICES

    lines, choices = list(json_lines(read_text(path))), []
    with located(file=str(path)):
        check_limit(len(lines), MOST_CHOICES, "lines")
        if not lines:
            raise InputError("there are no jobs in this file")
    for line_number, text in lines:
        with located(file=f"{path}, line {line_number}"):
            line = with_key_names(parse_json(text))
            if not isinstance(line.get("job"), dict):
                raise InputError("expected the job itself", field="job", fix='Write {"id": 1, "job": {"model": ...}}.')
            choices.append((line.get("id", line_number), load_job(line["job"], folder=path.parent)))
    return choices


def _print_trials(result: "Trials", folder: Path | None, has_ids: bool) -> None:
    if best := result.best:
        row = plan_row(best)
        print_text(
            f"The best of {counted(result.tried, 'reported run')} took {number(best.measured_step_time_s, 4)} s a "
            f"step: {layout_text(row)} on {cluster_text(row)}."
        )
    if result.status == "done":
        print_text(f"No more trials are needed: another is expected to gain {percent(result.expected_gain)}.")
    if not result.trials:
        return
    plans = [plan_row(trial) for trial in result.trials]
    one_cluster = len(set(map(cluster_text, plans))) == 1
    print_heading(f"To try{f' on {cluster_text(plans[0])}' * one_cluster}, in this order")
    rows = [
        [
            str(trial.id if has_ids else Path(trial.folder).name if trial.folder else place),
            f"{cluster_text(plan)}: " * (not one_cluster) + layout_text(plan),
            " to ".join(map(number, trial.step_time_interval_s)),
            f"{trial.chance_best:.0%}",
            MISSING if trial.expected_gain is None else percent(trial.expected_gain),
        ]
        for place, (trial, plan) in enumerate(zip(result.trials, plans, strict=True), start=1)
    ]
    print_table(["", "layout", "likely step s", "is best", "gain"], rows, left=(0, 1), below=1)
    print_text()
    if folder is None:
        print_text(
            "--dir DIR writes their launch folders. Report runs with `meshplan calibrate --runs`, and ask again."
        )
    else:
        print_text("Submit launch.sbatch in each folder. Report the logs, also if memory ran out, and ask again:")
        write(f"  meshplan calibrate --runs {shlex.quote(str(folder))}/trial-*/slurm-*.out\n")
