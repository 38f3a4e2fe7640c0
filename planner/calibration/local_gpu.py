"""The device on this machine: what it is, whether others are using it, and profiling it."""

import os
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...models.base.errors import InputError, MeshplanError
from ...models.base.values import MIB
from ...models.hardware.kernels import Kernel
from ...models.hardware.measurements import describe_kernel
from ...models.jobs.job import Job
from .. import api

if TYPE_CHECKING:
    from ...kernels.profiler.run import ProfileSummary

BUSY_UTILISATION_PERCENT = 10
BUSY_MEMORY_MIB = 2048  # more than a desktop or our own context holds
UTILISATION_WINDOW_S = 1.0
SMI_TIMEOUT_S = 30
PROFILED_PLANS = 3


class LocalDevice(NamedTuple):
    type: str
    name: str
    ordinal: int = 0
    uuid: str | None = None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports that planning does without."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MeshplanError(f"this needs {error.name}: pip install 'meshplan[{extra}]'") from error


def local_device(requested: str, extra: str = "gpu") -> LocalDevice:
    with needs_extra(extra):
        from ...kernels.device import DeviceError, resolve_device
        from ...kernels.extra import torch
    try:
        device = resolve_device(requested)
    except DeviceError as error:
        raise InputError(str(error), field="--device") from error
    if device.type != "cuda":
        return LocalDevice(device.type, f"the {device.type.upper()}")
    card = torch.cuda.get_device_properties(device)
    return LocalDevice("cuda", card.name, device.index or 0, f"GPU-{card.uuid}")


def why_busy(device: LocalDevice) -> str | None:
    """None when the GPU is free. Ask before giving it any work."""
    if device.type != "cuda":
        return None
    answer = _ask_the_driver(device)
    if answer and answer[0] >= BUSY_UTILISATION_PERCENT:
        time.sleep(UTILISATION_WINDOW_S)  # it may still count work that has just ended
        answer = _ask_the_driver(device)
    utilisation, used_mib = answer or (0, _used_mib(device))
    if utilisation >= BUSY_UTILISATION_PERCENT:
        return f"{device.name} is busy with other work ({utilisation}% utilisation)"
    if used_mib >= BUSY_MEMORY_MIB:
        return f"{device.name} is busy with other work ({used_mib:,} MiB in use)"
    return None


def _ask_the_driver(device: LocalDevice) -> tuple[int, int] | None:
    """Utilisation and memory in use. None without nvidia-smi, as on ROCm, or where it cannot say, as under MIG."""
    query = [
        "nvidia-smi",
        f"--id={device.uuid}",
        "--query-gpu=utilization.gpu,memory.used",
        "--format=csv,noheader,nounits",
    ]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=SMI_TIMEOUT_S, check=True).stdout
        utilisation, used_mib = map(int, answer.split(","))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return utilisation, used_mib


def _used_mib(device: LocalDevice) -> int:
    from ...kernels.extra import torch

    free_bytes, total_bytes = torch.cuda.mem_get_info(device.ordinal)
    return (total_bytes - free_bytes) // MIB


def under_torchrun() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def profile_device(
    out: Path, device: str, only: Collection[str], job: Job | None, db: api.Database, progress: api.Progress
) -> "ProfileSummary | None":
    """None on torchrun's ranks other than the first."""
    if "job" in only and job is None:
        raise InputError("there is no job to take shapes from", field="--only job", fix="Give one with --job.")
    shapes = [describe_kernel(kernel) for kernel in kernels_of_job(job, db)] if job else []
    with needs_extra("gpu"):
        from ...kernels.profiler.run import run_profile
    try:
        return run_profile(out, device, only, shapes, progress)
    except ValueError as error:
        raise InputError(str(error)) from error
    except (RuntimeError, OSError) as error:
        raise MeshplanError(f"profiling stopped: {str(error).strip()[:500]}") from error


def kernels_of_job(job: Job, db: api.Database) -> list[Kernel]:
    """Those of the job's own layout; where it pins none, or several, those of its best plans."""
    from ...models.costs.calls import job_kernels
    from ...models.inputs.workloads import workload_of
    from ...models.layout.axes import AXIS_NAMES
    from ...models.workload.resolve import layout_of_job

    pins, cluster = [values for _, values in job.layout if values], job.cluster
    choices = [
        cluster.gpus,
        cluster.num_gpus,
        *job.layout.model_dump(include={*AXIS_NAMES, "pp", "vpp", "schedule"}).values(),
    ]
    if pins and (cluster.num_gpus or job.layout.dp) and all(len(values) <= 1 for values in choices):
        workload = workload_of(job)
        planned = [(workload, layout_of_job(workload, job))]
    else:
        plans = api.search(job, db, store=False).plans[:PROFILED_PLANS]
        if not plans:
            raise InputError(
                "no layout of the job fits, so it has no shapes to time", fix="Run `meshplan search` on it."
            )
        planned = [(workload_of(api.job_of_plan(job, plan)), plan.layout) for plan in plans]
    return list(dict.fromkeys(kernel for workload, layout in planned for kernel in job_kernels(workload, layout)))
