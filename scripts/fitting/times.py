"""The time constants, fitted together with a site effect for each source.

A source's site factors take up what is odd about its cluster, so the constants describe the median site. Runs and
sites both have Student's t errors: one far from the rest pulls little.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS
from meshplan.models.workload.constants import Constants
from meshplan.models.workload.site_spread import SITE_FACTORS
from meshplan.planner.calibration.robust_fit import Loss, best_point

from .cases import Case, source_sizes, sources_of
from .memory import MEMORY_NAMES

TIME_FIELDS = [field for field in fields(Constants) if field.name not in MEMORY_NAMES]
PRIOR = np.log([field.default for field in TIME_FIELDS])
LOW, HIGH = np.log([field.metadata["range"] for field in TIME_FIELDS]).T
CONSTANTS, FACTORS = len(TIME_FIELDS), len(SITE_FACTORS)

PRIOR_DEVIATIONS = 8  # that a constant's plausible range spans
RUN_NOISE = 0.05
FREEDOM = 4  # Student's degrees
INDEPENDENT_RUNS = 10  # a source's runs share a model and a stack, so however many, they count as about this many
RANKING_WEIGHT = 1.0  # of errors relative to the other layouts of the same sweep
# Half of what sites differ by. With more, sources take on what the constants should learn, and those left out do worse.
SITE_EFFECTS = {
    "matmul": 0.035,
    "attention": 0.06,
    "memory_bound": 0.13,
    "launch": 0.3,
    "scaleup": 0.18,
    "scaleout": 0.3,
    "rails": 0.27,
}
REACHES = (0.25, 0.25, 0.2, 0.1, 0.05)  # of each step, as shares of a constant's range
LEFT_OUT_REACH = 0.4
SLOPE_STEP = 0.02
SITE_REACH = 4  # how much further than a constant, by its range, a site factor may move in one step


class Fit(NamedTuple):
    """Logarithms throughout."""

    constants: np.ndarray
    sites: dict[str, np.ndarray]  # by source


class Tangent(NamedTuple):
    """By run, at a fit: the error at the run's own site, and its slopes by constant and then by site factor."""

    errors: np.ndarray
    slopes: np.ndarray


def constants_at(logs: np.ndarray) -> Constants:
    values = {field.name: float(f"{value:.4g}") for field, value in zip(TIME_FIELDS, np.exp(logs), strict=True)}
    return replace(DEFAULT_CONSTANTS, **values)


def tangent_at(cases: Sequence[Case], fit: Fit) -> Tangent:
    """Each run is priced once, with every parameter's nudge as one more site."""
    nudges = SLOPE_STEP * np.eye(1 + CONSTANTS + FACTORS)[:, 1:]
    by_site = np.exp(fit.constants + nudges[:, :CONSTANTS]).T
    by_site.flags.writeable = False
    constants = replace(DEFAULT_CONSTANTS, **{field.name: row for field, row in zip(TIME_FIELDS, by_site, strict=True)})
    errors = np.array(
        [case.log_errors(constants, fit.sites[case.run.source] + nudges[:, CONSTANTS:]) for case in cases]
    )
    return Tangent(errors[:, 0], (errors[:, 1:] - errors[:, :1]) / SLOPE_STEP)


def run_weights(cases: Sequence[Case]) -> np.ndarray:
    return INDEPENDENT_RUNS / (source_sizes(cases) + INDEPENDENT_RUNS)


def fit_times(cases: Sequence[Case]) -> Fit:
    fit = Fit(PRIOR, dict.fromkeys(sources_of(cases).tolist(), np.zeros(FACTORS)))
    for reach in REACHES:
        fit = improved(cases, fit, tangent_at(cases, fit), reach)
    return fit


def constants_left_out(cases: Sequence[Case], fit: Fit, tangent: Tangent) -> dict[str, np.ndarray]:
    """By source: those that the other sources give, along the whole fit's slopes."""
    sources, refitted = sources_of(cases), {}
    for source in fit.sites:
        others = Tangent(*(part[sources != source] for part in tangent))
        rest = [case for case in cases if case.run.source != source]
        refitted[source] = improved(rest, fit, others, LEFT_OUT_REACH).constants
    return refitted


def improved(cases: Sequence[Case], fit: Fit, tangent: Tangent, reach: float) -> Fit:
    """The optimum of the linearised loss, within `reach` of each constant's range."""
    names, source = np.unique(sources_of(cases), return_inverse=True)
    own = (source[:, None] == np.arange(len(names)))[:, :, None] * tangent.slopes[:, None, CONSTANTS:]
    slopes = np.hstack([tangent.slopes[:, :CONSTANTS], own.reshape(len(cases), -1)])
    groups = np.array([case.run.group or case.run.id for case in cases])
    same, identity = groups[:, None] == groups, np.eye(len(cases))
    swept, weights = same.sum(axis=1) > 1, run_weights(cases)
    mixing = np.vstack([identity, (identity - same / same.sum(axis=1))[swept]])
    weights = np.concatenate([weights, RANKING_WEIGHT * weights[swept]])

    sites, span = [fit.sites[name] for name in names], HIGH - LOW
    whiten = np.diag([1 / SITE_EFFECTS[name] for name in SITE_FACTORS])
    pulls = [whiten * np.sqrt((FREEDOM + FACTORS) / (FREEDOM + ((whiten @ site) ** 2).sum())) for site in sites]
    point, rest = np.concatenate([fit.constants, *sites]), np.zeros(len(names) * FACTORS)
    pull = block_diag(np.diag(PRIOR_DEVIATIONS / span), *pulls)
    loss = Loss("cauchy", RUN_NOISE * FREEDOM**0.5, (FREEDOM + 1) * weights, np.concatenate([PRIOR, rest]), pull)
    step = reach * np.concatenate([span, rest + SITE_REACH])
    low, high = np.concatenate([LOW, rest - np.inf]), np.concatenate([HIGH, rest + np.inf])
    bounds = np.maximum(low, point - step), np.minimum(high, point + step)
    best = best_point(loss, point, mixing @ tangent.errors, mixing @ slopes, bounds)
    return Fit(best[:CONSTANTS], dict(zip(names.tolist(), best[CONSTANTS:].reshape(-1, FACTORS), strict=True)))
