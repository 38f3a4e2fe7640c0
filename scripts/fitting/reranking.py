"""Optuna widens or narrows the learnt spreads, for the first picks and the likely ranges that they give.

A trial must be cheap. So each run's timeline is simulated along each site factor alone, and a drawn site adds up what
its factors do.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import optuna

from meshplan.models.estimates.sites import LIKELY_SHARE, Belief, draw_sites, likely_range
from meshplan.models.workload.constants import Constants
from meshplan.models.workload.site_spread import SITE_FACTORS, SiteSpread
from meshplan.planner.validation.score import SMALLEST_SWEEP

from .cases import Case, source_sizes, sources_of

TUNED = ("launch", "scaleup", "scaleout", "shared")
WIDEST = 2.0  # times a learnt spread; and its inverse, the narrowest
TRIALS = 50
KNOTS = np.array([-3, -1.5, -0.9, -0.45, -0.2, 0, 0.2, 0.45, 0.8, 1.2, 1.7, 2.3, 3])
NEAR_TIE = 0.02  # layouts this close in expected time share the pick, so that no single sweep decides a value
INTERVAL_WEIGHT = 0.3  # of the interval score, against the first pick's loss; both are differences of logarithms
PULL = 0.05  # for each squared logarithm of a multiplier: thirty sources know a spread better than a few sweeps do
ORDINARY_WEIGHT = 3  # in the interval score, against a tuned benchmark: most sites are ordinary


class Sweeps:
    def __init__(self, cases: Sequence[Case], constants: Mapping[str, Constants]):
        """Each run is priced with its source's entry of `constants`."""
        sites = np.concatenate([np.outer(KNOTS, alone) for alone in np.eye(len(SITE_FACTORS))])
        errors = np.array([case.log_errors(constants[case.run.source], sites) for case in cases])
        self._errors = errors[:, KNOTS.searchsorted(0)]
        self._growth = np.expm1(errors - self._errors[:, None])
        self._sources = sources_of(cases)
        self._weights = np.where([case.is_ordinary for case in cases], ORDINARY_WEIGHT, 1) / source_sizes(cases)
        self._is_moe = np.array([bool(case.workload.model.experts) for case in cases])
        self._measured = np.log([case.measured_s for case in cases])
        groups = defaultdict(list)
        for row, case in enumerate(cases):
            groups[case.run.group].append(row)
        self._sweeps = [np.array(rows) for group, rows in groups.items() if group and len(rows) >= SMALLEST_SWEEP]

    def loss(self, spread: SiteSpread, without: str | None) -> float:
        sites = draw_sites(Belief(np.zeros(len(SITE_FACTORS)), spread.covariance()))
        shares = np.array([np.interp(logs, KNOTS, knot) for logs in sites.T for knot in np.eye(len(KNOTS))])
        errors = self._errors[:, None] + np.log(np.maximum(1 + self._growth @ shares, 0.1))
        low, high = likely_range(errors, np.where(self._is_moe, spread.moe_run, spread.dense_run)).T
        scores = high - low + 2 / (1 - LIKELY_SHARE) * (np.maximum(low, 0) + np.maximum(-high, 0))  # Winkler's
        expected, regrets = np.log(np.exp(errors).mean(axis=1)) + self._measured, defaultdict(list)
        for rows in self._sweeps:
            picked = np.exp((expected[rows].min() - expected[rows]) / NEAR_TIE)
            lost = np.average(self._measured[rows], weights=picked) - self._measured[rows].min()
            regrets[self._sources[rows[0]]].append(lost)
        regret = np.mean([np.mean(own) for source, own in regrets.items() if source != without])
        return float(regret + INTERVAL_WEIGHT * np.average(scores, weights=self._weights * (self._sources != without)))

    def tuned(self, learnt: SiteSpread, without: str | None = None) -> SiteSpread:
        def objective(trial: optuna.Trial) -> float:
            times = {name: trial.suggest_float(name, 1 / WIDEST, WIDEST, log=True) for name in TUNED}
            return self.loss(_scaled(learnt, times), without) + PULL * float((np.log([*times.values()]) ** 2).sum())

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.enqueue_trial(dict.fromkeys(TUNED, 1.0))
        study.optimize(objective, n_trials=TRIALS)
        return _scaled(learnt, study.best_params)


def _scaled(spread: SiteSpread, times: Mapping[str, float]) -> SiteSpread:
    own = {name: value * times.get(name, 1.0) for name, value in spread.own.items()}
    return replace(spread, own=own, shared=spread.shared * times["shared"])
