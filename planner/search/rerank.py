"""Optuna tunes the order in which layouts are simulated, so that good ones come early.

A layout's score is the logarithm of its bound plus a weighted sum of its features. The order cannot change a proven
result. It decides what a search that runs out of time has found.
"""

from collections.abc import Callable, Mapping

import numpy as np
import optuna

from ...models.results import Trial
from .candidates import FEATURES, Candidates

DEFAULT_RANK_WEIGHTS: Mapping[str, float] = dict.fromkeys(FEATURES, 0.0)
WEIGHT_RANGE = (-0.2, 1.0)
TRIALS = 12
RANDOM_TRIALS = 5
SHORTLIST = 5


def shortlist(candidates: Candidates, weights: Mapping[str, float], length: int) -> list[int]:
    scores = np.log(candidates.bounds) + candidates.features @ np.array([weights[name] for name in FEATURES])
    return np.argsort(scores, kind="stable")[:length].tolist()


def tune_order(
    candidates: Candidates, start: Mapping[str, float], seed: int, out_of_time: Callable[[], bool]
) -> list[Trial]:
    """Each trial simulates the shortlist that its weights pick; its value is their mean over the least bound."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS))
    study.enqueue_trial({name: float(np.clip(start.get(name, 0.0), *WEIGHT_RANGE)) for name in FEATURES})
    trials: list[Trial] = []
    while len(trials) < TRIALS and not (trials and out_of_time()):
        trial = study.ask()
        weights = {name: trial.suggest_float(name, *WEIGHT_RANGE) for name in FEATURES}
        values = [candidates.value(number) for number in shortlist(candidates, weights, SHORTLIST)]
        value = float(np.mean(values) / candidates.bounds.min())
        study.tell(trial, value)
        trials.append(Trial(number=trial.number, weights=weights, value=value))
    return trials
