"""How much sites differ, learnt from the sources by expectation-maximisation on the linearised model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshplan.models.workload.site_spread import AGED, SITE_FACTORS, SiteSpread

from .cases import Case
from .times import CONSTANTS, FREEDOM, RUN_NOISE, SITE_EFFECTS, Tangent, run_weights

ROUNDS = 20
PRIOR_SOURCES = 6  # that the first guess counts as: the sources say little of attention, or of a node's links
FIRST_GUESS = SiteSpread({name: 2 * value for name, value in SITE_EFFECTS.items()}, 0.04, 0.1, 0.0, 0.0, 0.0)
LEAST_SHARED = 0.02
LOGISTIC_DECILE = np.log(9) * 3**0.5 / np.pi  # deviations, that a tenth of a logistic's values lie above


class Evidence(NamedTuple):
    """What one source's runs say of its site."""

    precision: np.ndarray
    pull: np.ndarray  # the precision times the likeliest site
    slopes: np.ndarray  # by run, as are the rest
    errors: np.ndarray  # at the site of zeros
    weights: np.ndarray
    is_moe: np.ndarray


def evidence_of(cases: Sequence[Case], tangent: Tangent, site: np.ndarray, shift: np.ndarray) -> Evidence:
    """Of one source. `tangent` was taken at `site`, and `shift` leads to the constants fitted without the source."""
    slopes = tangent.slopes[:, CONSTANTS:]
    errors = tangent.errors + tangent.slopes[:, :CONSTANTS] @ shift - slopes @ site
    weights = run_weights(cases) * (FREEDOM + 1) / (FREEDOM * RUN_NOISE**2 + tangent.errors**2)
    is_moe = np.array([bool(case.workload.model.experts) for case in cases])
    return Evidence(slopes.T * weights @ slopes, -slopes.T @ (weights * errors), slopes, errors, weights, is_moe)


def learn_spread(sources: Sequence[Evidence], allocator_slack: float) -> SiteSpread:
    spread = FIRST_GUESS
    for _ in range(ROUNDS):
        posteriors = [_posterior(source, spread) for source in sources]
        moments = sum(np.outer(site, site) + covariance for site, covariance in posteriors)
        spread = _structured((moments + PRIOR_SOURCES * FIRST_GUESS.covariance()) / (len(sources) + PRIOR_SOURCES))
    dense, moe = (_run_spread(sources, spread, is_moe) for is_moe in (False, True))
    return SiteSpread(spread.own, spread.shared, spread.software_age, dense, moe, allocator_slack)


def _posterior(source: Evidence, spread: SiteSpread) -> tuple[np.ndarray, np.ndarray]:
    covariance = np.linalg.inv(source.precision + np.linalg.inv(spread.covariance()))
    return covariance @ source.pull, covariance


def _structured(moments: np.ndarray) -> SiteSpread:
    """The nearest covariance that a SiteSpread can state. The surest pairs of factors say most of what is shared."""
    variances, pairs = moments.diagonal(), ~np.eye(len(moments), dtype=bool)
    aged = np.outer(AGED, AGED) & pairs
    sureness = (pairs & ~aged) / np.outer(variances, variances)
    shared = np.clip(np.average(moments, weights=sureness), LEAST_SHARED**2, variances.min() / 2)
    age = np.clip(moments[aged].mean() - shared, 0, variances[AGED].min() / 2)
    own = np.sqrt(variances - shared - age * AGED).tolist()
    return SiteSpread(dict(zip(SITE_FACTORS, own, strict=True)), float(shared**0.5), float(age**0.5), 0.0, 0.0, 0.0)


def _run_spread(sources: Sequence[Evidence], spread: SiteSpread, is_moe: bool) -> float:
    """From each run's error at the site that its source's other runs give. Sources weigh equally."""
    misses, shares = [], []
    for source in sources:
        own = source.is_moe == is_moe
        if own.sum() > 1:
            site, covariance = _posterior(source, spread)
            leverage = source.weights * (source.slopes @ covariance * source.slopes).sum(axis=1)
            misses += np.abs((source.errors + source.slopes @ site) / (1 - leverage))[own].tolist()
            shares += [1 / own.sum()] * own.sum()
    return float(np.quantile(misses, 0.8, weights=shares, method="inverted_cdf") / LOGISTIC_DECILE)
