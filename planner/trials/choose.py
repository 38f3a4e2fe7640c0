"""Which layouts to try: each in turn is the one that most lowers the expected best of all that were run.

The expectation is over scenarios. Each has a site, drawn from what is known of this one, and for each layout an error
of the model, which layouts share as far as they are alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.values import Objective
from ...models.estimates.sites import draw_sites, run_spread, site_belief, step_times_at, unknown_site
from ...models.layout.axes import AXIS_NAMES
from ...models.layout.layout import Layout
from ...models.workload.site_spread import SITE_FACTORS
from ...models.workload.workload import Workload
from ..search.candidates import objective_value

SITES = 32
WEIGHED_SITES = 512  # of which SITES are kept, as often as they would have given a measured time
ERRORS_A_SITE = 64
LIKENESS = 0.7  # the correlation of two layouts' errors falls by this for each choice in which they differ
TIMING_NOISE = 0.01  # of a short run
# Of the error of a dense model's run: the part that differs between the layouts of one job. The rest moves them alike.
LAYOUT_ERROR_SHARE = 0.6
# Gains in the objective. One run tells nothing of how layouts differ here, so a second is asked for more readily.
WORTH_A_RUN = 0.01
WORTH_A_SECOND_RUN = 0.002
_CHOICES = (*AXIS_NAMES, "pp", "vpp", "schedule")


class Option(NamedTuple):
    workload: Workload
    layout: Layout
    measured_s: float | None = None  # None: it was not tried


class Pick(NamedTuple):
    option: int  # its place among those that were given
    chance_best: float
    expected_gain: float | None


def choose(options: Sequence[Option], count: int, objective: Objective = "time") -> list[Pick]:
    """Of the untried options, `count` or all. With none tried, the first is the best on average."""
    values = _scenarios(options, objective)
    chances = np.bincount(values.argmin(axis=0), minlength=len(options)) / values.shape[1]
    left = [index for index, option in enumerate(options) if option.measured_s is None]
    best = np.delete(values, left, axis=0).min(axis=0, initial=np.inf)
    picks: list[Pick] = []
    while left and len(picks) < count:
        with_each = np.minimum(values[left], best).mean(axis=1)
        index = left.pop(int(np.lexsort((values[left].mean(axis=1), with_each))[0]))
        gain = float(1 - with_each.min() / best.mean()) if np.isfinite(best).all() else None
        picks.append(Pick(index, float(chances[index]), gain and max(gain, 0.0)))
        best = np.minimum(best, values[index])
    return picks


def value_of(option: Option, step_s: np.ndarray, objective: Objective) -> np.ndarray:
    return objective_value(objective, option.workload, step_s, np.full(len(step_s), option.layout.num_gpus))


def _scenarios(options: Sequence[Option], objective: Objective) -> np.ndarray:
    """The objective, by option and scenario."""
    tried = [index for index, option in enumerate(options) if option.measured_s is not None]
    rivals = _sites_that_explain(options[tried[0]]) if len(tried) == 1 else np.empty((0, len(SITE_FACTORS)))
    sites = (np.vstack([draw_sites(site_belief(it.workload), SITES), rivals]) for it in options)
    logs = np.log([step_times_at(it.workload, it.layout, own) for it, own in zip(options, sites, strict=True)])
    misses = np.log([options[index].measured_s or 0.0 for index in tried])[:, None] - logs[tried]
    choices = np.array([[str(getattr(option.layout, name)) for name in _CHOICES] for option in options])
    alike = LIKENESS ** (choices[:, None] != choices).sum(axis=-1)
    spread = options[0].workload.validated.sites.dense_run
    own_spread = _layout_spread(LAYOUT_ERROR_SHARE * spread, misses)
    covariance = spread**2 + own_spread**2 * alike + TIMING_NOISE**2 * np.eye(len(options))
    # Given the tried runs' errors, which differ with the site, the others' are normal again.
    pull = np.linalg.solve(covariance[np.ix_(tried, tried)], covariance[tried]).T
    variances, axes = np.linalg.eigh(covariance - pull @ covariance[tried])
    # NumPy keeps this generator's stream the same in every release. Mirrored draws favour no layout on average.
    normal = np.random.RandomState(0).standard_normal((*logs.shape, ERRORS_A_SITE // 2))
    errors = np.tensordot(axes * np.sqrt(np.maximum(variances, 0)) @ axes.T, np.dstack([normal, -normal]), 1)
    times_s = np.exp((logs + pull @ misses)[..., None] + errors).reshape(len(options), -1)
    return np.array([value_of(option, own_s, objective) for option, own_s in zip(options, times_s, strict=True)])


def _sites_that_explain(run: Option) -> np.ndarray:
    """One run cannot tell a slow host from a slow network, but the site's fit settles on one. These have each cause."""
    sites = draw_sites(unknown_site(run.workload), WEIGHED_SITES)
    misses = np.log(step_times_at(run.workload, run.layout, sites) / (run.measured_s or 0.0)) / run_spread(run.workload)
    reach = np.cumsum(np.exp((np.min(misses**2) - misses**2) / 2))
    return sites[np.searchsorted(reach, (np.arange(SITES) + 0.5) / SITES * reach[-1])]


def _layout_spread(usual: float, misses: np.ndarray) -> float:
    """The usual spread counts as one run. Trials that come out as predicted end the search sooner."""
    if len(misses) < 2:
        return usual
    return float(np.sqrt((usual**2 + len(misses) * misses.mean(axis=1).var()) / len(misses)))
