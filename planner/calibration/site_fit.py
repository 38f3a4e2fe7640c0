"""Site factors from a few measured training steps.

Five runs cannot settle six factors, so the fit is Bayesian: all factors share one prior shift, each strays a little
from it, and the runs move them only as far as they give reason to.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.costs.constants import SITE_FACTORS
from ...models.costs.table import CostTable
from ...models.errors import InputError
from ...models.estimate import estimate_job
from ...models.inputs.jobs import job_to_dict, load_job
from ...models.inputs.messages import located
from ...models.inputs.runs import MeasuredRun, read_runs
from ...models.job import Job
from ...storage.measurements import Measurement
from .imports import Import

TIME_FIELDS = {"training_step": "step_time_s", "training_compute": "compute_time_s"}  # by a measurement's op

# Standard deviations of natural logarithms.
SHARED_SPREAD = 0.1
OWN_SPREAD = {"matmul": 0.05, "attention": 0.1, "memory_bound": 0.2, "launch": 0.3, "scaleup": 0.2, "scaleout": 0.3}
RUN_NOISE = 0.04
NOISE_DEGREES_OF_FREEDOM = 4  # Student's t: one odd run must not drag the rest
FACTOR_RANGE = (0.25, 8.0)

ITERATIONS = 8
CONVERGED = 2e-3
DERIVATIVE_STEP = 0.02


class TimedJob(NamedTuple):
    job: Job
    field: str  # of an estimate
    time_s: float


class SiteFit(NamedTuple):
    factors: dict[str, float]
    runs: int
    error_before: float  # mean absolute, as a fraction, on these same runs
    error_after: float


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
            own = imports.setdefault(gpu.name, Import(f"runs {path.name}", gpu.name, gpu))
            own.measurements += measurements
            own.notes += [f"{path}, {run.id}: {note}" for note in run.job.notes if "defaults" not in note]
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
    shape = {"job": job_to_dict(job.model_copy(update={"name": "run"}))}
    measurements = []
    for op, time_s in times_s.items():
        fault, predicted_s = None, getattr(estimate, TIME_FIELDS[op])
        if time_s < least_s:
            fault = f"impossible: {run.id} took {time_s:g} s, and its FLOPs take {least_s:.3g} s at the datasheet peak"
        elif time_s > FACTOR_RANGE[1] * predicted_s:
            fault = f"implausible: {run.id} took {time_s / predicted_s:.0f} times its estimate; is the time in seconds?"
        measurements.append(
            Measurement(estimate.gpu, op, job.train.precision, shape, time_s * 1e6, "runs", set_aside=fault)
        )
    return measurements


def timed_jobs(measurements: Iterable[Measurement]) -> dict[str, list[TimedJob]]:
    """The training runs among the measurements, by framework."""
    by_framework = defaultdict(list)
    for measurement in measurements:
        if measurement.op in TIME_FIELDS:
            job = load_job(measurement.shape["job"], allow_files=False)
            timed = TimedJob(job, TIME_FIELDS[measurement.op], measurement.time_us * 1e-6)
            by_framework[str(job.software.framework)].append(timed)
    return dict(by_framework)


def predicted_times_s(table: CostTable, runs: Sequence[TimedJob]) -> np.ndarray:
    return np.array([getattr(estimate_job(run.job, table), run.field) for run in runs])


def fit_site(table: CostTable, runs: Sequence[TimedJob]) -> SiteFit:
    """The most probable factors for runs on one GPU and framework, by Gauss-Newton steps on logarithms."""
    framework, measured = runs[0].job.software.framework, np.log([run.time_s for run in runs])

    def factors(logs: np.ndarray) -> dict[str, float]:
        return {name: round(float(value), 4) for name, value in zip(SITE_FACTORS, np.exp(logs), strict=True)}

    def misses(logs: np.ndarray) -> np.ndarray:
        return np.log(predicted_times_s(table.with_factors(framework, factors(logs)), runs)) - measured

    logs = np.zeros(len(SITE_FACTORS))
    before = missed = misses(logs)
    # Runs that all miss by much the same show a site that is simply slower, and the prior must let it be.
    shared = max(SHARED_SPREAD, abs(float(np.median(before))) if len(runs) > 1 else 0.0)
    prior_precision = np.linalg.inv(shared**2 + np.diag([OWN_SPREAD[name] ** 2 for name in SITE_FACTORS]))
    for _ in range(ITERATIONS):
        nudged = logs + DERIVATIVE_STEP * np.eye(len(logs))
        slopes = np.column_stack([misses(one) - missed for one in nudged]) / DERIVATIVE_STEP
        previous, logs = logs, _robust_step(logs, missed, slopes, prior_precision)
        missed = misses(logs)
        if np.abs(logs - previous).max() < CONVERGED:
            break
    error_before, error_after = (float(np.abs(np.expm1(errors)).mean()) for errors in (before, missed))
    return SiteFit(factors(logs), len(runs), error_before, error_after)


def _robust_step(logs: np.ndarray, missed: np.ndarray, slopes: np.ndarray, prior_precision: np.ndarray) -> np.ndarray:
    """Solves the linearised problem by reweighted least squares, which costs no further estimates."""
    targets, weights = slopes @ logs - missed, np.ones(len(missed))
    for _ in range(50):
        weighted = slopes.T * weights / RUN_NOISE**2
        logs = np.linalg.solve(weighted @ slopes + prior_precision, weighted @ targets)
        surprise = ((slopes @ logs - targets) / RUN_NOISE) ** 2
        weights = (NOISE_DEGREES_OF_FREEDOM + 1) / (NOISE_DEGREES_OF_FREEDOM + surprise)
    return np.clip(logs, *np.log(FACTOR_RANGE))
