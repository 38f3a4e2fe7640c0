"""The unknowns of a site's fit, and what is believed of them before any run.

A run's site factors are a sum of unknowns, as logarithms: the site's own; its model's, since two models use other
kernels and other code; and, for a run from before a link changed, that link as it then was in place of today's.
"""

from collections.abc import Collection, Mapping

import numpy as np

from ...models.estimates.sites import Belief
from ...models.workload.site_spread import LINK_FACTORS, SITE_FACTORS

LINKS = tuple(LINK_FACTORS)
MODEL_SHARE = 0.3  # of the variance of a factor that is not a link's: the part that differs between a site's models
LOGGED_LINK_SPREAD = 0.4  # of an unknown link's deviation: training still differs from a benchmark

_COUNT = len(SITE_FACTORS)


def factors_of_links(links: Collection[str]) -> np.ndarray:
    """A mask over SITE_FACTORS."""
    return np.isin(SITE_FACTORS, [name for link in links for name in LINK_FACTORS[link]])


_IS_LINK = factors_of_links(LINKS)


def with_logged_links(covariance: np.ndarray, logged: Collection[str]) -> np.ndarray:
    scale = np.where(factors_of_links(logged), LOGGED_LINK_SPREAD, 1.0)
    return covariance * np.outer(scale, scale)


class Unknowns:
    """In one vector: the site's factors, its links as they were, then the factors of each model."""

    def __init__(self, unknown_site: np.ndarray, logged: Collection[str], run_spreads: Mapping[str, float]):
        """`run_spreads` has each model's key, with the error that its runs have at a site that is known."""
        self.models = list(run_spreads)
        self.size = (2 + len(self.models)) * _COUNT
        self._run_spreads, self._unknown_site = run_spreads, unknown_site
        self._site = with_logged_links(unknown_site, logged)
        self._by_model = MODEL_SHARE * unknown_site * np.outer(~_IS_LINK, ~_IS_LINK)

    def covariance(self, seen: np.ndarray, shift: float, heeds_logs: bool = True) -> np.ndarray:
        """`shift` is the deviation of a further slowdown of everything. A factor that no run has `seen` goes with no
        other, so that it stays as it is."""
        together = np.outer(seen, seen)
        site = self._site if heeds_logs else self._unknown_site
        blocks = [site - self._by_model + shift**2 * together, np.diag(self._unknown_site.diagonal())]
        for spread in self._run_spreads.values():
            blocks.append(self._by_model + spread**2 * together + 1e-8 * np.eye(_COUNT))
        covariance = np.zeros((self.size, self.size))
        for index, block in enumerate(blocks):
            covariance[self._block(index), self._block(index)] = block * (together | np.eye(_COUNT, dtype=bool))
        return covariance

    def summing(self, model: str | None = None, outdated: Collection[str] = ()) -> np.ndarray:
        """The matrix that gives site factors from the unknowns."""
        matrix, earlier = np.zeros((_COUNT, self.size)), factors_of_links(outdated)
        matrix[:, self._block(0)], matrix[:, self._block(1)] = np.diag(~earlier), np.diag(earlier)
        if model is not None:
            matrix[:, self._block(2 + self.models.index(model))] = np.eye(_COUNT)
        return matrix

    def belief(self, fitted: Belief, model: str | None = None) -> Belief:
        """Of today's site factors: for one of the models, or for any other."""
        matrix = self.summing(model)
        return Belief(matrix @ fitted.mean, matrix @ fitted.covariance @ matrix.T + (model is None) * self._by_model)

    @staticmethod
    def _block(index: int) -> slice:
        return slice(index * _COUNT, (index + 1) * _COUNT)
