"""Optuna fits the rank weights to the timeline. Held-out scenarios then compare them with simpler orders."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..best_first import Progress
from ..candidates import FEATURES
from ..rerank import BOUND_ORDER, UNFIT, WEIGHT_RANGES, new_study, shortlist, suggested_weights
from .scenarios import SIMULATIONS, Scenario, split

RANDOM_TRIALS = 20
RANDOM_DRAWS = 20  # of the baseline's weights
LEAST_SQUARES_LAYOUTS = 20  # of each scenario: the first in bound order
TIE = 1e-9

Weights = Mapping[str, float]


class Regret(NamedTuple):
    """On the held-out scenarios, as a fraction of the optimum."""

    order: str
    simulations: int
    mean: float
    worst: float
    optimal: float  # the share of scenarios with no regret


class Tuning(NamedTuple):
    weights: dict[str, float]
    tuned_on: int
    held_out: int
    regrets: list[Regret]


def tune(scenarios: Sequence[Scenario], start: Weights, trials: int, seed: int, report: Progress) -> Tuning:
    training, held_out = split(scenarios)
    weights, dice = fit_by_optuna(training, start, trials, seed, report), random.Random(seed)
    orders: dict[str, list[Weights]] = {
        "tuned": [weights],
        **({} if start == BOUND_ORDER else {"weights before": [start]}),
        "bound alone": [BOUND_ORDER],
        "least squares": [fit_by_least_squares(training)],
        "random weights": [{n: dice.uniform(*WEIGHT_RANGES[n]) for n in FEATURES} for _ in range(RANDOM_DRAWS)],
    }
    regrets = []
    for done, (order, draws) in enumerate(orders.items()):
        report("compare", done, len(orders))
        table = np.array([scenario.regrets(draw) for draw in draws for scenario in held_out])
        for simulations, column in zip(SIMULATIONS, table.T, strict=True):
            regrets.append(
                Regret(order, simulations, *map(float, (column.mean(), column.max(), np.mean(column < TIE))))
            )
    return Tuning(weights, len(training), len(held_out), regrets)


def fit_by_optuna(
    scenarios: Sequence[Scenario], start: Weights, trials: int, seed: int, report: Progress
) -> dict[str, float]:
    """Minimises the mean regret. The first trial is `start`, so on these scenarios the result is no worse."""
    study = new_study(start, seed, RANDOM_TRIALS)
    for done in range(trials):
        report("tune", done, trials)
        trial = study.ask()
        weights = suggested_weights(trial)
        study.tell(trial, float(np.mean([scenario.regrets(weights) for scenario in scenarios])))
    return study.best_params


def fit_by_least_squares(scenarios: Sequence[Scenario]) -> dict[str, float]:
    """Regresses the logarithm of simulation over bound on the features, with an intercept for each scenario."""
    centred = []
    for _, candidates, _ in scenarios:
        numbers = shortlist(candidates, BOUND_ORDER, LEAST_SQUARES_LAYOUTS)
        slack = np.log(np.minimum([candidates.value(n) for n in numbers] / candidates.bounds[numbers], UNFIT))
        table = np.column_stack([candidates.features[numbers], slack])
        centred.append(table - table.mean(axis=0))
    rows = np.vstack(centred)
    return dict(zip(FEATURES, np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=None)[0].tolist(), strict=True))
