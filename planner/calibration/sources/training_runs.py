"""The measurements in a file of training runs, or in one run's log."""

from pathlib import Path
from typing import Any, NamedTuple

from ....models.base.errors import InputError
from ....models.base.fields import as_name
from ....models.base.messages import located
from ....models.costs.step import layout_costs
from ....models.hardware.gpu import Gpu
from ....models.inputs.jobs import job_to_dict
from ....models.inputs.runs import Measured, read_runs
from ....models.inputs.workloads import workload_of
from ....models.jobs.job import Job
from ....models.workload.resolve import layout_of_job
from ....storage.measurements import Measurement
from ..reports import MEMORY_OP, TIME_FIELDS
from .imports import Import
from .training_logs import is_training_log, read_training_log

MOST_TIMES_THE_ESTIMATE = 8
MEMORY_FIELDS = ("peak_allocated_gib", "peak_reserved_gib")
MOST_OF_CAPACITY = 1.08  # gigabytes taken for GiB, at worst


class _Run(NamedTuple):
    name: str
    job: Job
    measured: Measured


def read_site_runs(path: Path, gpu: Gpu | None = None, job: Job | None = None) -> list[Import]:
    """One import for each GPU in the file. `gpu` and `job` tell what a log does not."""
    if is_training_log(path):
        runs = [_Run(as_name(path.name), *read_training_log(path, gpu, job))]
    else:
        runs = [_Run(run.id, run.job, run.measured) for run in read_runs(path)]
    imports: dict[str, Import] = {}
    silent = 0
    for run in runs:
        with located(file=str(path) if run.name == path.name else f"{path}, {run.name}"):
            measurements = _measurements(run)
        silent += not measurements
        if measurements:
            card = run.job.cluster.gpus[0]
            own = imports.setdefault(card.name, Import(f"runs {as_name(path.name)}", card.name, card))
            own.measurements += measurements
            own.notes += [f"{path}: {note}" for note in run.job.notes]
    if not imports:
        fix = "Give measured.step_time_s, a peak of memory or `oom: true` for each run."
        raise InputError("no run in it has a time or says anything of memory", file=str(path), fix=fix)
    if silent:
        next(iter(imports.values())).notes.append(f"{path}: left out {silent} run(s) with neither time nor memory")
    return list(imports.values())


def _measurements(run: _Run) -> list[Measurement]:
    job, measured = run.job, run.measured
    times_s = {op: time_s for op, field in TIME_FIELDS.items() if (time_s := getattr(measured, field))}
    used_gib = {field: gib for field in MEMORY_FIELDS if (gib := getattr(measured, field))}
    if not (times_s or used_gib or measured.oom):
        return []
    workload = workload_of(job, shared=True)
    layout, gpu, precision, shape = layout_of_job(workload, job), workload.gpu, job.train.precision, _shape(job)
    least_s = workload.step_flops / (layout.num_gpus * (gpu.peak_tflops(precision) or gpu.bf16_tflops) * 1e12)
    measurements = []
    for op, time_s in times_s.items() if not measured.oom else ():
        fault = None
        predicted_s = least_s  # that alone clears most runs, without a simulation
        if time_s > MOST_TIMES_THE_ESTIMATE * least_s:
            predicted_s = layout_costs(workload, layout).simulate(0, "all" if op == "training_step" else "none")[0]
        if time_s < least_s:
            fault = (
                f"impossible: {run.name} took {time_s:g} s, and its FLOPs take {least_s:.3g} s at the datasheet peak"
            )
        elif time_s > MOST_TIMES_THE_ESTIMATE * predicted_s:
            fault = (
                f"implausible: {run.name} took {time_s / predicted_s:.0f} times its estimate; is the time in seconds?"
            )
        measurements.append(Measurement(gpu.name, op, precision, shape, time_s * 1e6, "runs", set_aside=fault))
    if used_gib or measured.oom:
        fault = None
        if not measured.oom and (most_gib := max(used_gib.values())) > MOST_OF_CAPACITY * gpu.memory_gib:
            fault = f"impossible: {run.name} used {most_gib:g} GiB of {gpu.memory_gib:g}; is that of one GPU, in GiB?"
        memory = shape | {"oom": measured.oom} | used_gib
        measurements.append(Measurement(gpu.name, MEMORY_OP, precision, memory, 0.0, "runs", set_aside=fault))
    return measurements


def _shape(job: Job) -> dict[str, Any]:
    """A run is known by its shape. With what changes no time in it, the same run could be stored twice."""
    model, search = job.model.model_copy(update={"numerics": None}), job.search.model_copy(update={"refine": False})
    return {"job": job_to_dict(job.model_copy(update={"name": "run", "model": model, "search": search}))}
