"""`meshplan import`."""

from typing import TYPE_CHECKING

from .common import DbOption, JsonOption, print_json, print_note, write
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, JobArguments, takes_job

if TYPE_CHECKING:
    from ..importing.imported import ImportedRun


@takes_job(JOB_FLAGS, LAYOUT_FLAGS)
def command(arguments: JobArguments, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Print the job of a run, from its launch scripts, configs and logs. Nothing in them is executed.

    The flags fill gaps and override. --set env.NAME=VALUE gives a script's variable, and env.1 its first argument.
    Exit code 2 names the flags that are still missing.
    """
    from ..importing.imported import IncompleteError
    from ..importing.run import import_run

    try:
        run = import_run(arguments.paths, arguments.overrides)
    except IncompleteError as error:
        _print_notes(error.partial)
        if measured := _measured(error.partial):
            print_note(measured)
        raise
    if as_json:
        print_json(run.to_json())
        return
    write(run.to_yaml() + (f"# {measured}\n" if (measured := _measured(run)) else ""))
    _print_notes(run)


def _measured(run: "ImportedRun") -> str:
    figures = run.measured.model_dump(exclude_unset=True) if run.measured else {}
    return (
        "measured: " + ", ".join(f"{name} {str(value).lower()}" for name, value in figures.items()) if figures else ""
    )


def _print_notes(run: "ImportedRun") -> None:
    for note in run.notes:
        print_note(note)
