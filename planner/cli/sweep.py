"""`meshplan sweep`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ...storage.location import locate
from .common import (
    EXIT_FAILED,
    DbOption,
    JsonOption,
    print_json,
    print_note,
    print_warning,
    refuse_two_formats,
    write,
)
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS, JobArguments, takes_job
from .sweeping import SchedulerOption, WorkersOption, check_outputs, run_sweep, write_file

STDOUT = Path("-")


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS)
def command(
    arguments: JobArguments,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report with the plots.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write each cell's best plan; - is stdout.")] = None,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Search every combination of models, GPUs, GPU counts and settings. Running it again resumes.

    In the job, model, cluster.gpu, cluster.num_gpus and each field of train and software may be a list. So may their
    flags be repeated.
    """
    from ...models.inputs.jobs import load_sweep
    from ...storage.store import open_store
    from ..sweeps.run import Sweep, stale_warning
    from ..sweeps.summary import scaling_rows, summarise
    from .sweep_output.terminal import cells_csv, print_summary, warn_of_failures

    refuse_two_formats(csv == STDOUT, as_json)
    check_outputs({"--report": report, "--csv": None if csv == STDOUT else csv}, [arguments.path, locate(db)])
    jobs = load_sweep(arguments.source(), overrides=arguments.job_overrides)
    for note in dict.fromkeys(note for job in jobs for note in job.notes):
        print_note(note)
    with open_store(db) as store:
        sweep = Sweep(jobs, store)
        if sweep.waiting:
            run_sweep(sweep, workers, scheduler)
        summary, warnings = summarise(sweep.jobs, store), list(stale_warning(store, sweep.table_ids))

    if report:
        from .sweep_output.report import report_html

        write_file(report, report_html(" / ".join(dict.fromkeys(job.name for job in jobs)), summary))
    if csv and csv != STDOUT:
        write_file(csv, cells_csv(summary))
    if as_json:
        print_json(
            asdict(sweep.counts) | {"cells": summary.rows, "scaling": scaling_rows(summary), "warnings": warnings}
        )
    elif csv == STDOUT:
        write(cells_csv(summary))
    else:
        print_summary(sweep.counts, summary)
    warn_of_failures(summary)
    for warning in warnings:
        print_warning(warning)
    if sweep.faults or sweep.counts.failed == sweep.counts.total:
        raise typer.Exit(EXIT_FAILED)
