"""Site factors from a few measured training steps.

Five runs cannot settle six factors, so the fit is Bayesian: all factors share one prior shift, each strays a little
from it, and the runs move them only as far as they give reason to.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.catalogue.fitted import DEFAULT_CONSTANTS
from ...models.estimates.estimate import estimate_layout
from ...models.hardware.table import CostTable
from ...models.inputs.jobs import load_job
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.workload.constants import Constants
from ...models.workload.resolve import layout_of_job
from ...models.workload.site_spread import SITE_FACTORS
from ...storage.measurements import Measurement
from .robust_fit import Loss, best_point, slopes_at
from .sources.training_runs import TIME_FIELDS

# Standard deviations of natural logarithms.
SHARED_SPREAD = 0.05
OWN_SPREAD = {"matmul": 0.08, "attention": 0.15, "memory_bound": 0.3, "launch": 0.4, "scaleup": 0.3, "scaleout": 0.4}
# These are other hardware than the GPU. They share its shift only if they decide this much of some run's time.
SEEN_FROM_SHARE = {"launch": 0.1, "scaleup": 1e-3, "scaleout": 1e-3}
RUN_NOISE = 0.05
NOISE_DEGREES_OF_FREEDOM = 4  # Student's t: one odd run must not drag the rest
FACTOR_RANGE = (0.25, 8.0)

ITERATIONS = 8
CONVERGED = 2e-3


class TimedJob(NamedTuple):
    job: Job
    field: str  # of an estimate
    time_s: float


class SiteFit(NamedTuple):
    factors: dict[str, float]
    runs: int
    error_before: float  # mean absolute, as a fraction, on these same runs
    error_after: float


def timed_jobs(measurements: Iterable[Measurement]) -> dict[str, list[TimedJob]]:
    """The training runs among the measurements, by framework."""
    by_framework = defaultdict(list)
    for measurement in measurements:
        if measurement.op in TIME_FIELDS:
            job = load_job(measurement.shape["job"], allow_files=False)
            timed = TimedJob(job, TIME_FIELDS[measurement.op], measurement.time_us * 1e-6)
            by_framework[str(job.software.framework)].append(timed)
    return dict(by_framework)


def predicted_times_s(
    table: CostTable, runs: Sequence[TimedJob], constants: Constants = DEFAULT_CONSTANTS
) -> np.ndarray:
    times_s = []
    for job, field, _ in runs:
        workload = replace(workload_of(job, 0, table), constants=constants)
        layout = layout_of_job(workload, job)
        times_s.append(getattr(estimate_layout(workload, layout), field))
    return np.array(times_s)


def fit_site(table: CostTable, runs: Sequence[TimedJob], constants: Constants = DEFAULT_CONSTANTS) -> SiteFit:
    """The most probable factors for runs on one GPU and framework, by Gauss-Newton steps on logarithms."""
    framework, measured = runs[0].job.software.framework, np.log([run.time_s for run in runs])

    def factors(logs: np.ndarray) -> dict[str, float]:
        return {name: round(float(value), 4) for name, value in zip(SITE_FACTORS, np.exp(logs), strict=True)}

    def misses(logs: np.ndarray, _rows: object = None) -> np.ndarray:
        return np.log(predicted_times_s(table.with_factors(framework, factors(logs)), runs, constants)) - measured

    logs = np.zeros(len(SITE_FACTORS))
    before = missed = misses(logs)
    # Runs that all miss by much the same show a site that is simply slower, and the prior must let it be.
    shared = max(SHARED_SPREAD, abs(float(np.median(before))) if len(runs) > 1 else 0.0)
    for _ in range(ITERATIONS):
        slopes = slopes_at(misses, logs, missed)
        previous, logs = logs, best_point(_loss(shared, slopes), logs, missed, slopes, tuple(np.log(FACTOR_RANGE)))
        missed = misses(logs)
        if np.abs(logs - previous).max() < CONVERGED:
            break
    error_before, error_after = (float(np.abs(np.expm1(errors)).mean()) for errors in (before, missed))
    return SiteFit(factors(logs), len(runs), error_before, error_after)


def _loss(shared: float, slopes: np.ndarray) -> Loss:
    """Runs on one node say nothing of the network, nor do runs that the GPU bounds say anything of the host."""
    shares = np.abs(slopes).max(axis=0) >= [SEEN_FROM_SHARE.get(name, 0) for name in SITE_FACTORS]
    own = np.diag([OWN_SPREAD[name] ** 2 for name in SITE_FACTORS])
    pull = np.linalg.inv(np.linalg.cholesky(shared**2 * np.outer(shares, shares) + own))
    freedom = NOISE_DEGREES_OF_FREEDOM  # the negative logarithm of Student's t is a scaled Cauchy loss
    return Loss("cauchy", RUN_NOISE * freedom**0.5, freedom + 1, np.zeros(len(SITE_FACTORS)), pull)
