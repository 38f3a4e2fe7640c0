import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...models.base.errors import InputError
from .common import DbOption, JsonOption, counted, percent, print_json, print_note, print_text, print_warning
from .job_options import JobArguments
from .measuring import (
    EXIT_WAITING,
    DeviceOption,
    FailIfWaitingOption,
    print_activation,
    print_changes,
    print_some,
    signed,
    slow_progress,
)

if TYPE_CHECKING:
    from ...models.hardware.gpu import Gpu
    from ...models.jobs.job import Job
    from ..calibration.run import Calibration
    from ..calibration.update import TableUpdate


def _option(name: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **limits)


def command(
    more: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="More files of one source, as in --nccl *.log.", show_default=False),
    ] = None,
    profiles: Annotated[list[Path] | None, _option("--from", "FILE", "A profile. Each source may repeat.")] = None,
    nccl: Annotated[list[Path] | None, _option("--nccl", "LOG", "The output of nccl-tests.")] = None,
    runs: Annotated[
        list[Path] | None, _option("--runs", "FILE", "A training log, or a table of measured runs.")
    ] = None,
    gpu: Annotated[
        str | None, _option("--gpu", "GPU", "Whose table it is. Default: the device that was measured.")
    ] = None,
    job: Annotated[
        Path | None, _option("--job", "JOB", "Gives the GPU, the shapes to profile, and what a log lacks.")
    ] = None,
    collective: Annotated[list[str] | None, _option("--collective", "NAME", "For a log that does not name it.")] = None,
    ranks: Annotated[int | None, _option("--ranks", "N", "For a log without its devices.", min=1, max=2**20)] = None,
    nodes: Annotated[int | None, _option("--nodes", "N", "For a log without its devices.", min=1, max=2**20)] = None,
    age: Annotated[str | None, _option("--if-older-than", "AGE", "Such as 7d: skip if the table is newer.")] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Activate a table that is far from the last.")] = False,
    fail_if_waiting: FailIfWaitingOption = False,
    device: DeviceOption = "auto",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store measurements, and build a new cost table from them. With no source, profile this device first."""
    from ..calibration.run import Request, calibrate
    from ..calibration.schedule import parse_age
    from ..calibration.tables import waiting_note

    if more:
        sources = [files for files in (profiles, nccl, runs) if files]
        if len(sources) != 1:
            raise InputError(
                "it is unclear what it holds", file=str(more[0]), fix="Put --from, --nccl or --runs before it."
            )
        sources[0].extend(more)
    loaded = JobArguments(job, {}).load() if job else None
    request = Request(
        profiles=profiles or (),
        nccl_logs=nccl or (),
        runs=runs or (),
        gpu=_gpu(gpu, loaded),
        collectives=[name for names in collective or () for name in names.split(",")],
        ranks=ranks,
        nodes=nodes,
        job=loaded,
        device=device,
        max_age=None if age is None else parse_age(age),
        accept=accept,
    )
    with slow_progress() as progress:
        calibration = calibrate(request, db, progress)
    print_some(calibration.notes, print_note)
    for update in calibration.tables:
        _warn(update)
    for record in calibration.waiting:
        print_warning(waiting_note(record))
    if as_json:
        print_json(_document(calibration))
    elif calibration.skipped:
        reasons = {
            "fresh": "the cost table is fresh",
            "busy": "the GPU is busy",
            "locked": "another run holds the lock",
        }
        print_text(f"Skipped: {reasons[calibration.skipped]}.")
    else:
        for update in calibration.tables:
            _print_update(update)
    if fail_if_waiting and calibration.waiting:
        raise typer.Exit(EXIT_WAITING)


def _gpu(name: str | None, job: "Job | None") -> "Gpu | None":
    from ...models.base.messages import located
    from ...models.catalogue import find_gpu

    own = job.cluster.gpus if job else ()
    if name is None:
        return own[0] if len(own) == 1 else None
    with located(within="--gpu"):
        asked = next((gpu for gpu in own if gpu.name == name), None) or find_gpu(name)
    return next((gpu for gpu in own if gpu.name == asked.name), asked)


def _document(calibration: "Calibration") -> dict[str, Any]:
    """The first table's fields stand at the top too: there is seldom more than one."""
    tables = [asdict(update) for update in calibration.tables]
    top = tables[0] if tables else {"status": "skipped", "cost_table_id": None, "added": 0}
    waiting = [record.cost_table_id for record in calibration.waiting]
    return {**top, "skipped": calibration.skipped, "waiting": waiting, "notes": calibration.notes, "tables": tables}


def _warn(update: "TableUpdate") -> None:
    subjects = [f"{it['op']} {json.dumps(it['shape'])}".removesuffix(" {}") for it in update.set_aside]
    print_some(
        [f"set aside {name}: {it['reason']}" for name, it in zip(subjects, update.set_aside, strict=True)],
        print_warning,
    )
    if update.set_aside and not update.usable:
        print_warning(f"every measurement of {update.gpu} was set aside, so it has no new table")
    print_some([f"conflict: {text}" for text in update.conflicts], print_warning)


def _print_update(update: "TableUpdate") -> None:
    print_text(f"{update.gpu}: {counted(update.added, 'new measurement')}, {len(update.set_aside):,} set aside.")
    if update.changes:
        print_changes(update.changes)
    for framework, fit in update.site_fits.items():
        factors = ", ".join(f"{name} {value:.2f}" for name, value in fit["factors"].items())
        errors = f"{percent(fit['error_before'])} to {percent(fit['error_after'])}"
        runs = counted(fit["runs"], "run")
        print_text(f"Site factors for {framework}: {factors}. On its {runs}, the error goes from {errors}.")
    for framework, memory in update.site_memory.items():
        if memory["margin"] or memory["ran_out"]:
            failed = f" Not offered again: {counted(memory['ran_out'], 'layout')} that ran out." * bool(
                memory["ran_out"]
            )
            print_text(f"Memory margin for {framework}: {signed(memory['margin'])}.{failed}")
    if update.status == "activated":
        print_activation(update)
    elif update.status == "needs_accept":
        print_text(f"Cost table {update.cost_table_id} is stored, and needs --accept.")
    elif update.cost_table_id and not update.active:
        print_text(f"Nothing changed. They are in the inactive table {update.cost_table_id}; --accept uses them again.")
    else:
        print_text("Nothing changed.")
