from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ...models.base.errors import MeshplanError
from .common import DbOption, JsonOption, print_json, print_text, print_warning
from .job_options import JobArguments
from .measuring import DeviceOption, JobOption, print_some, slow_progress

_SECTIONS = "collectives, launch, gemm, fp8, grouped, streams, attention, compiled, mixers or job"


def command(
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="Where the JSON lines go.", show_default=False)],
    job: JobOption = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only", metavar="SECTION", help=f"Time this alone: {_SECTIONS}. May repeat.", show_default=False
        ),
    ] = None,
    device: DeviceOption = "auto",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time kernels on this device, and under torchrun the collectives too, for `meshplan calibrate --from`."""
    from ..calibration.local_gpu import local_device, profile_device, under_torchrun, why_busy

    loaded = JobArguments(job, {}).load() if job else None
    if not under_torchrun() and (busy := why_busy(local_device(device))):
        print_warning(f"{busy}, so these times may be too long")
    with slow_progress() as progress:
        summary = profile_device(out, device, only or (), loaded, db, progress)
    if summary is None:
        return
    if not (as_json and summary.measurements):
        print_some([f"skipped {it['kernel']}: {it['reason']}" for it in summary.skipped], print_warning)
    if not summary.measurements:
        raise MeshplanError(f"nothing could be timed on {summary.device}, so {out} was not written.")
    if as_json:
        print_json(asdict(summary))
    else:
        print_text(f"{summary.measurements:,} measurements of {summary.device} in {summary.seconds:g} s: {out}")
