"""The measurements in a file of training runs."""

from pathlib import Path

from ....models.base.errors import InputError
from ....models.base.fields import as_name
from ....models.base.messages import located
from ....models.inputs.jobs import job_to_dict
from ....models.inputs.runs import MeasuredRun, read_runs
from ....models.inputs.workloads import estimate_job
from ....storage.measurements import Measurement
from .imports import Import

TIME_FIELDS = {"training_step": "step_time_s", "training_compute": "compute_time_s"}  # by a measurement's op
MOST_TIMES_THE_ESTIMATE = 8


def read_site_runs(path: Path) -> list[Import]:
    """One import for each GPU in the file."""
    imports: dict[str, Import] = {}
    runs, untimed = read_runs(path), 0
    for run in runs:
        with located(file=f"{path}, {run.id}"):
            measurements = _measurements(run)
        untimed += not measurements
        if measurements:
            gpu = run.job.cluster.gpus[0]
            own = imports.setdefault(gpu.name, Import(f"runs {as_name(path.name)}", gpu.name, gpu))
            own.measurements += measurements
            own.notes += [f"{path}: {note}" for note in run.job.notes]
    if not imports:
        raise InputError("no run in it has a time", file=str(path), fix="Give measured.step_time_s for each run.")
    if untimed:
        next(iter(imports.values())).notes.append(f"{path}: left out {untimed} run(s) without a time")
    return list(imports.values())


def _measurements(run: MeasuredRun) -> list[Measurement]:
    times_s = {op: time_s for op, field in TIME_FIELDS.items() if (time_s := getattr(run.measured, field))}
    if run.measured.oom or not times_s:
        return []
    job, estimate = run.job, estimate_job(run.job)
    peak_tflops = job.cluster.gpus[0].peak_tflops(job.train.precision) or 0
    least_s = estimate.model_flops / (estimate.num_gpus * peak_tflops * 1e12)
    # Neither changes a time, and a run is known by its shape: with them, the same run could be stored twice.
    bare = job.model_copy(update={"name": "run", "model": job.model.model_copy(update={"numerics": None})})
    shape = {"job": job_to_dict(bare)}
    measurements = []
    for op, time_s in times_s.items():
        fault, predicted_s = None, getattr(estimate, TIME_FIELDS[op])
        if time_s < least_s:
            fault = f"impossible: {run.id} took {time_s:g} s, and its FLOPs take {least_s:.3g} s at the datasheet peak"
        elif time_s > MOST_TIMES_THE_ESTIMATE * predicted_s:
            fault = f"implausible: {run.id} took {time_s / predicted_s:.0f} times its estimate; is the time in seconds?"
        measurements.append(
            Measurement(estimate.gpu, op, job.train.precision, shape, time_s * 1e6, "runs", set_aside=fault)
        )
    return measurements
