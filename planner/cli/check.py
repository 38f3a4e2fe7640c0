"""`meshplan check`."""

import typer

from .common import EXIT_NOTHING_FITS, DbOption, JsonOption, print_json, print_note
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS, JobArguments, takes_job

_SEARCH_FLAGS = tuple(flag for flag in SEARCH_FLAGS if flag.key in ("max_memory_fraction", "time_budget_s"))


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, _SEARCH_FLAGS)
def command(arguments: JobArguments, as_json: JsonOption = False, db: DbOption = None) -> None:
    """Whether a run launches and fits, whether its speed is normal, and what to change. Exits 3 when it will not run.

    Give the launch scripts, configs and logs of one run, or a job with its layout. Flags fill gaps and override.
    No file is ever executed.
    """
    from ..checking.run import check
    from .check_report import print_check

    result = check(arguments.paths or arguments.load(), db, overrides=arguments.overrides if arguments.path else None)
    for note in result.notes if arguments.path else ():
        print_note(note)
    if as_json:
        print_json(result)
    else:
        print_check(result)
    if not result.passes:
        raise typer.Exit(EXIT_NOTHING_FITS)
