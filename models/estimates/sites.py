"""What a layout's step may take at a site that is known only in part.

A site is the logarithms of SITE_FACTORS. They are taken as normal: about zero, and as spread as the measured sources
are, until the site's own measurements move and narrow them.
"""

from functools import cache
from math import exp, log, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..costs.step import Communication, costs_at_sites
from ..layout.layout import Layout
from ..workload.site_spread import SITE_FACTORS
from ..workload.workload import Workload

DRAWS = 24
LIKELY_SHARE = 0.8
SEARCHED_FACTORS = np.geomspace(1 / 4, 32, 15)  # of one cause alone, when a measured time is to be explained
_TAILS = np.array([1 - LIKELY_SHARE, 1 + LIKELY_SHARE]) / 2
_BISECTIONS = 12
_CANDIDATE_DESIGNS = 64


class Belief(NamedTuple):
    """Both are in the order of SITE_FACTORS."""

    mean: np.ndarray
    covariance: np.ndarray


class Forecast(NamedTuple):
    expected_s: float
    interval_s: tuple[float, float]


class Explanation(NamedTuple):
    factor: str  # one of SITE_FACTORS
    times: float  # how much longer it would have to take than was assumed
    deviations: float  # how far that lies from what sites do, in standard deviations


def unknown_site(workload: Workload) -> Belief:
    return Belief(np.zeros(len(SITE_FACTORS)), workload.validated.sites.covariance())


def site_belief(workload: Workload) -> Belief:
    """Given what the workload's cost table knows."""
    table, framework = workload.setup.table, workload.framework.name
    factors, narrowed = table.site_factors(framework), table.site_covariance(framework)
    mean = np.log([factors.get(name, 1.0) for name in SITE_FACTORS])
    return Belief(mean, unknown_site(workload).covariance if narrowed is None else np.array(narrowed))


def run_spread(workload: Workload) -> float:
    """The deviation of a step time's logarithm that no site factor explains: the model's own error."""
    spread = workload.validated.sites
    usual = spread.moe_run if workload.model.experts else spread.dense_run
    return usual * workload.setup.table.site_noise_scale(workload.framework.name)


def draw_sites(belief: Belief, count: int = DRAWS) -> np.ndarray:
    """A row for each site. They have exactly the belief's mean and covariance, and are the same for every layout."""
    values, vectors = np.linalg.eigh(belief.covariance)
    return belief.mean + _standard_draws(count) @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T


def step_times_at(
    workload: Workload, layout: Layout, sites: np.ndarray, communication: Communication = "all"
) -> np.ndarray:
    """From one timeline for each row of `sites`, which stand in place of the cost table's factors."""
    factors = dict(zip(SITE_FACTORS, np.exp(sites.T), strict=True))
    return costs_at_sites(workload, layout, factors).step_times_s(communication)


def forecast(workload: Workload, layout: Layout) -> Forecast:
    times_s = step_times_at(workload, layout, draw_sites(site_belief(workload)))
    low_s, high_s = np.exp(likely_range(np.log(times_s), run_spread(workload))).tolist()
    return Forecast(float(times_s.mean()), (low_s, high_s))


def likely_range(logs: np.ndarray, spread: float | np.ndarray) -> np.ndarray:
    """Its two ends take the place of the last axis, whose values are equally likely and each blurred by `spread`.

    The blur is logistic, since the model's own errors have longer tails than a normal's.
    """
    logs, scale = logs[..., None, :], np.asarray(spread)[..., None, None] * sqrt(3) / np.pi
    low, high = logs.min(axis=-1, keepdims=True) - 3 * scale, logs.max(axis=-1, keepdims=True) + 3 * scale
    at, step, sums = (low + high) / 2, (high - low) / 4, (2 * _TAILS[:, None] - 1) * logs.shape[-1]
    for _ in range(_BISECTIONS):
        at, step = at + np.copysign(step, sums - np.tanh((at - logs) / (2 * scale)).sum(-1, keepdims=True)), step / 2
    return at[..., 0]


def explanations(workload: Workload, layout: Layout, measured_s: float) -> list[Explanation]:
    """The factors that could each, alone, give the measured step time. The most ordinary comes first."""
    belief, steps, found = site_belief(workload), np.log(SEARCHED_FACTORS), []
    sites = belief.mean + np.concatenate([np.outer(steps, alone) for alone in np.eye(len(SITE_FACTORS))])
    by_factor = np.log(step_times_at(workload, layout, sites)).reshape(len(SITE_FACTORS), -1)
    for name, logs, variance in zip(SITE_FACTORS, by_factor, belief.covariance.diagonal(), strict=True):
        if logs[0] < log(measured_s) < logs[-1]:
            step = float(np.interp(log(measured_s), np.maximum.accumulate(logs), steps))
            found.append(Explanation(name, exp(step), abs(step) / sqrt(variance)))
    return sorted(found, key=lambda each: each.deviations)


@cache
def _standard_draws(count: int) -> np.ndarray:
    """Mirrored pairs from a Latin hypercube, made exactly uncorrelated. Of several, the one that this bends least."""
    levels = np.array([NormalDist().inv_cdf(0.5 + (level + 0.5) / count) for level in range(count // 2)])
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream the same in every release
    shape = _CANDIDATE_DESIGNS, len(levels), len(SITE_FACTORS)
    halves = levels[random.random_sample(shape).argsort(axis=1)] * np.where(random.random_sample(shape) < 0.5, -1, 1)
    left, _, right = np.linalg.svd(halves[np.linalg.cond(halves).argmin()], full_matrices=False)
    half = left @ right * sqrt(len(levels))
    return np.concatenate([half, -half])
