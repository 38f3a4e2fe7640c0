"""Optuna tunes the order in which layouts are simulated, so that good ones come early.

A layout's score is the logarithm of its bound plus a weighted sum of its features. The order cannot change a proven
result. It decides what a search that runs out of time has found.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import optuna

from ...models.jobs.results import Trial
from .candidates import FEATURES

DEFAULT_WEIGHTS_FILE = Path(__file__).with_name("rank_weights.json")  # written by scripts/tune_defaults.py
BOUND_ORDER: Mapping[str, float] = dict.fromkeys(FEATURES, 0.0)
# The bound is within a few percent. Ranges three times as wide let a fit stray far on jobs that it has not seen.
SCHEDULE_TRAITS = ("interleaving", "split_backward")
WEIGHT_RANGES = {name: (-0.015, 0.03) if name in SCHEDULE_TRAITS else (-0.06, 0.3) for name in FEATURES}
TRIALS = 12
RANDOM_TRIALS = 5
SHORTLIST = 5
UNFIT = 2.0  # times the least bound: what a layout counts as if no split of it fits


class Ranked(Protocol):
    """Layouts that wait for their timeline."""

    @property
    def bounds(self) -> np.ndarray: ...
    @property
    def features(self) -> np.ndarray: ...
    @property
    def meshes(self) -> np.ndarray: ...
    def value(self, number: int) -> float: ...


@cache
def default_rank_weights() -> Mapping[str, float]:
    return json.loads(DEFAULT_WEIGHTS_FILE.read_bytes())


def work_order(candidates: Ranked, weights: Mapping[str, float]) -> np.ndarray:
    """By score, but each mesh's first before any mesh's second."""
    scores = np.log(candidates.bounds) + candidates.features @ np.array([weights.get(name, 0.0) for name in FEATURES])
    order = np.argsort(scores, kind="stable")
    later = np.ones(len(order), dtype=bool)
    later[np.unique(candidates.meshes[order], return_index=True)[1]] = False
    return order[np.argsort(later, kind="stable")]


def shortlist(candidates: Ranked, weights: Mapping[str, float], length: int) -> list[int]:
    return work_order(candidates, weights)[:length].tolist()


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


def best_weights(trials: list[Trial]) -> Mapping[str, float]:
    return min(trials, key=lambda trial: trial.value).weights


def tune_order(
    candidates: Ranked, start: Mapping[str, float], seed: int, out_of_time: Callable[[], bool]
) -> list[Trial]:
    """Each trial simulates the shortlist that its weights pick; its value is their mean over the least bound."""
    study = new_study(start, seed, RANDOM_TRIALS)
    trials: list[Trial] = []
    while len(trials) < TRIALS and not (trials and out_of_time()):
        trial = study.ask()
        weights = suggested_weights(trial)
        values = np.array([candidates.value(number) for number in shortlist(candidates, weights, SHORTLIST)])
        value = float(np.nan_to_num(values / candidates.bounds.min(), posinf=UNFIT).mean())
        study.tell(trial, value)
        trials.append(Trial(number=trial.number, weights=weights, value=value))
    return trials
