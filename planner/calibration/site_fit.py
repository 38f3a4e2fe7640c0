"""Site factors, and how well they are known, from a few measured training steps.

Five runs cannot settle seven factors, so the fit is Bayesian: it starts from how much sites differ, and the runs move
and narrow that only as far as they give reason to. A step's time has corners, as where the host becomes slower than
the GPU, so its slopes are taken across the sites that are still plausible and not at one point.
"""

from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ...models.estimates.sites import Belief, run_spread, step_times_at, unknown_site
from ...models.layout.layout import Layout
from ...models.workload.reported import model_key
from ...models.workload.site_spread import SITE_FACTORS
from ...models.workload.workload import Workload
from .robust_fit import Loss, best_point
from .site_prior import Unknowns

NOISE_DEGREES_OF_FREEDOM = 3  # Student's t: one odd run must not drag the rest
SHIFT_CHANCES = {0.0: 0.4, 0.1: 0.3, 0.3: 0.3}  # of a site that is simply slower throughout, by its deviation
LOG_CHANCES = {True: 0.85, False: 0.15}  # that the links are still as their logs found them
# Of the deviation of a run about its site: the part that all of a model's runs share, and each run's own.
MODEL_ERROR_SHARE = 0.7
RUN_ERROR_SHARE = 0.7
USUAL_AS_RUNS = 3  # how many of the site's runs that usual deviation weighs as
SEEN_FROM_SHARE = 1e-3  # of some run's time
FACTOR_RANGE = (0.125, 16.0)

_T_DEVIATION = 1.3  # a normal with this many times the scale of Student's t has about its middle 80%

ITERATIONS = 6
CONVERGED = 0.005  # the mean change of the runs' predicted times
STEPS = (1.0, 0.5, 0.2)  # tried in turn along each Gauss-Newton step
TRUSTS = np.linspace(1, 0, 5)
CLEARLY_WORSE = 1.2  # five runs are few, so a lesser difference between two trusts is chance
OWN_RUN_WEIGHT = 0.3  # of a run's error with itself in the fit, beside its error when left out


class TimedRun(NamedTuple):
    workload: Workload
    layout: Layout
    time_s: float
    compute_only: bool = False
    outdated: Collection[str] = ()  # the links that have changed since

    def times_s(self, sites: np.ndarray) -> np.ndarray:
        return step_times_at(self.workload, self.layout, sites, "none" if self.compute_only else "all")


class SiteFit(NamedTuple):
    site: Belief  # for a model that has no run
    models: dict[str, Belief]
    noise_scale: float  # of the usual deviation of a run, for one of those models
    trust: float  # the share of the most probable change that was made
    before: np.ndarray  # by run: the logarithm of predicted over measured time, as is the next
    after: np.ndarray


class _Line(NamedTuple):
    """The runs' errors near one point."""

    errors: np.ndarray
    slopes: np.ndarray  # by run and unknown
    noise: np.ndarray


def fit_site(runs: Sequence[TimedRun], logged_links: Collection[str] = ()) -> SiteFit:
    """Of runs on one GPU and framework. Their workloads' tables give the kernel times; their factors are not read."""
    keys = [model_key(run.workload.model) for run in runs]
    usual = np.array([run_spread(run.workload) for run in runs])
    model_spreads = dict(zip(keys, usual * MODEL_ERROR_SHARE, strict=True))
    unknowns, scale = Unknowns(unknown_site(runs[0].workload).covariance, logged_links, model_spreads), RUN_ERROR_SHARE
    noise = scale * usual
    sums = np.array([unknowns.summing(key, run.outdated) for key, run in zip(keys, runs, strict=True)])
    nothing = np.zeros(unknowns.size)

    def errors_at(points: np.ndarray) -> np.ndarray:
        """By point and run."""
        return np.log([run.times_s(points @ own.T) / run.time_s for run, own in zip(runs, sums, strict=True)]).T

    fitted = Belief(nothing, unknowns.covariance(np.ones(len(SITE_FACTORS), dtype=bool), 0.0))
    before = errors = errors_at(nothing[None])[0]
    slopes = _slopes(runs, sums, fitted)
    seen = np.abs(slopes).max(axis=0) >= SEEN_FROM_SHARE
    line = _Line(errors, np.einsum("rf,rfu->ru", slopes, sums), noise)
    prior = _prior(unknowns, seen, line)
    loss = _loss(prior)
    for iteration in range(ITERATIONS):
        if iteration:
            line = _Line(errors, np.einsum("rf,rfu->ru", _slopes(runs, sums, fitted), sums), noise)
        bounds = nothing + np.log(FACTOR_RANGE[0]), nothing + np.log(FACTOR_RANGE[1])
        step = best_point(loss, fitted.mean, errors / noise, line.slopes / noise[:, None], bounds) - fitted.mean
        points = fitted.mean + np.outer([0.0, *STEPS], step)
        tried = errors_at(points)
        best = int(np.argmin([_cost(loss, point, own / noise) for point, own in zip(points, tried, strict=True)]))
        moved, errors = np.abs(tried[best] - errors).mean(), tried[best]
        line = line._replace(errors=errors)
        fitted = Belief(points[best], _narrowed(prior, line))
        scale = _noise_scale(line, fitted, usual)
        noise = scale * usual
        if iteration and moved < CONVERGED:
            break

    after = errors_at(np.outer(TRUSTS, fitted.mean))
    trusted = _trusted(before, after, line, fitted)
    trust = float(TRUSTS[trusted])
    doubt = np.outer(fitted.mean, fitted.mean) * (1 - trust) ** 2
    fitted = Belief(trust * fitted.mean, fitted.covariance + doubt)
    models = {key: unknowns.belief(fitted, key) for key in unknowns.models}
    return SiteFit(unknowns.belief(fitted), models, scale * _T_DEVIATION, trust, before, after[trusted])


def _slopes(runs: Sequence[TimedRun], sums: np.ndarray, fitted: Belief) -> np.ndarray:
    """By run and site factor: of the time's logarithm, between that factor's plausible low and high."""
    slopes = []
    for run, own in zip(runs, sums, strict=True):
        reach = np.sqrt(np.diag(own @ fitted.covariance @ own.T))
        high, low = np.log(run.times_s(own @ fitted.mean + np.vstack([np.diag(reach), -np.diag(reach)]))).reshape(2, -1)
        slopes.append((high - low) / (2 * reach))
    return np.array(slopes)


def _prior(unknowns: Unknowns, seen: np.ndarray, line: _Line) -> np.ndarray:
    """It allows a slowdown of everything, and links unlike their logs, as far as that explains the runs better."""
    # One run cannot tell a slow network from a slow site, and to guess the latter would spoil every other estimate.
    cases = list(product(SHIFT_CHANCES if len(line.errors) > 1 else [0.0], LOG_CHANCES))
    covariances = [unknowns.covariance(seen, shift, heeds_logs) for shift, heeds_logs in cases]
    log_chances = np.log([SHIFT_CHANCES[shift] * LOG_CHANCES[heeds_logs] for shift, heeds_logs in cases])
    for index, covariance in enumerate(covariances):
        spread = line.slopes @ covariance @ line.slopes.T + np.diag(line.noise**2)
        log_chances[index] -= (np.linalg.slogdet(spread)[1] + line.errors @ np.linalg.solve(spread, line.errors)) / 2
    return np.average(covariances, axis=0, weights=np.exp(log_chances - log_chances.max()))


def _loss(prior: np.ndarray) -> Loss:
    """For errors in units of their noise. The negative logarithm of Student's t is a scaled Cauchy loss."""
    pull, freedom = np.linalg.inv(np.linalg.cholesky(prior)), NOISE_DEGREES_OF_FREEDOM
    return Loss("cauchy", freedom**0.5, freedom + 1, np.zeros(len(prior)), pull)


def _cost(loss: Loss, point: np.ndarray, errors: np.ndarray) -> float:
    return float(np.sum(loss.weights * np.log1p((errors / loss.noise) ** 2)) + np.sum((loss.pull @ point) ** 2))


def _variances(line: _Line) -> np.ndarray:
    """A run that the fit misses is taken to be that much noisier."""
    return (NOISE_DEGREES_OF_FREEDOM * line.noise**2 + line.errors**2) / (NOISE_DEGREES_OF_FREEDOM + 1)


def _narrowed(prior: np.ndarray, line: _Line) -> np.ndarray:
    shared = line.slopes @ prior
    return prior - shared.T @ np.linalg.solve(shared @ line.slopes.T + np.diag(_variances(line)), shared)


def _leverages(line: _Line, fitted: Belief) -> np.ndarray:
    """By run: the share of its own error that the fit takes up."""
    return np.einsum("ru,uv,rv->r", line.slopes, fitted.covariance, line.slopes) / _variances(line)


def _noise_scale(line: _Line, fitted: Belief, usual: np.ndarray) -> float:
    """Of the usual error of a run: what this site's runs show. Some sites follow the model far better than others."""
    squares = (line.errors / usual) ** 2 * line.noise**2 / _variances(line)
    unexplained_runs = (1 - _leverages(line, fitted)).sum()
    return float(np.sqrt((USUAL_AS_RUNS * RUN_ERROR_SHARE**2 + squares.sum()) / (USUAL_AS_RUNS + unexplained_runs)))


def _trusted(before: np.ndarray, after: np.ndarray, line: _Line, fitted: Belief) -> int:
    """Which of TRUSTS predicts best each run from the others. So a fit that would only make other runs worse, as
    when its runs disagree for reasons that no factor has, is not made."""
    left_out = before + np.outer(TRUSTS, after[0] / (1 - _leverages(line, fitted)) - before)
    can_tell = len(before) > 2
    scores = can_tell * np.abs(np.expm1(left_out)).mean(axis=1) + OWN_RUN_WEIGHT * np.abs(np.expm1(after)).mean(axis=1)
    return int(scores.argmin()) if scores[0] > CLEARLY_WORSE * scores.min() + 1e-4 else 0
