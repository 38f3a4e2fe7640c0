"""Optuna tunes the order in which layouts are simulated, so that good ones come early.

A layout's score is the logarithm of its bound plus a weighted sum of its features. The order cannot change a proven
result. It decides what a search that runs out of time has found.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import optuna

from ...models.jobs.results import Trial
from .candidates import FEATURES, Candidates

DEFAULT_WEIGHTS_FILE = Path(__file__).with_name("rank_weights.json")  # written by scripts/tune_defaults.py
BOUND_ORDER: Mapping[str, float] = dict.fromkeys(FEATURES, 0.0)
# The bound is within a few percent. Ranges three times as wide let a fit stray far on jobs that it has not seen.
SCHEDULE_TRAITS = ("interleaving", "split_backward")
WEIGHT_RANGES = {name: (-0.015, 0.03) if name in SCHEDULE_TRAITS else (-0.06, 0.3) for name in FEATURES}
TRIALS = 12
RANDOM_TRIALS = 5
SHORTLIST = 5


@cache
def default_rank_weights() -> Mapping[str, float]:
    return json.loads(DEFAULT_WEIGHTS_FILE.read_bytes())


def shortlist(candidates: Candidates, weights: Mapping[str, float], length: int) -> list[int]:
    """Those with the least scores, in order."""
    scores = np.log(candidates.bounds) + candidates.features @ np.array([weights.get(name, 0.0) for name in FEATURES])
    last = min(length, len(scores)) - 1
    numbers = np.flatnonzero(scores <= np.partition(scores, last)[last])
    return numbers[np.argsort(scores[numbers], kind="stable")[:length]].tolist()


def new_study(start: Mapping[str, float], seed: int, random_trials: int) -> optuna.Study:
    """In memory, with `start` as its first trial."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, multivariate=True)
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({name: float(np.clip(start.get(name, 0.0), *WEIGHT_RANGES[name])) for name in FEATURES})
    return study


def suggested_weights(trial: optuna.Trial) -> dict[str, float]:
    return {name: trial.suggest_float(name, *WEIGHT_RANGES[name]) for name in FEATURES}


def tune_order(
    candidates: Candidates, start: Mapping[str, float], seed: int, out_of_time: Callable[[], bool]
) -> list[Trial]:
    """Each trial simulates the shortlist that its weights pick; its value is their mean over the least bound."""
    study = new_study(start, seed, RANDOM_TRIALS)
    trials: list[Trial] = []
    while len(trials) < TRIALS and not (trials and out_of_time()):
        trial = study.ask()
        weights = suggested_weights(trial)
        values = [candidates.value(number) for number in shortlist(candidates, weights, SHORTLIST)]
        value = float(np.mean(values) / candidates.bounds.min())
        study.tell(trial, value)
        trials.append(Trial(number=trial.number, weights=weights, value=value))
    return trials
