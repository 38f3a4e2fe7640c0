"""Gauss-Newton steps of a robust fit that is held toward a prior. The model's constants and a site's factors use them.

An error costs a simulation, so each step takes the slopes once and solves the linearised problem to the end.
"""

from typing import Literal, NamedTuple

import numpy as np


class Loss(NamedTuple):
    """Half of sum(weights * shape((errors / noise)^2)) + |pull @ (point - prior)|^2."""

    shape: Literal["soft_l1", "cauchy"]  # as SciPy defines them
    noise: float
    weights: np.ndarray | float
    prior: np.ndarray
    pull: np.ndarray


def best_point(
    loss: Loss, point: np.ndarray, errors: np.ndarray, slopes: np.ndarray, bounds: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """The least loss within `bounds`, if the errors at `point` change along `slopes`."""
    from scipy.optimize import least_squares  # slow to import, and most calibrations fit no runs

    matrix = np.vstack([slopes / loss.noise, loss.pull])
    offsets = np.concatenate([errors / loss.noise, loss.pull @ (point - loss.prior)])

    def cost(squares: np.ndarray) -> np.ndarray:
        """SciPy's own losses have no weights, and would soften the prior. No curvature makes it reweight each step."""
        terms, grown = np.array([squares, np.ones_like(squares), np.zeros_like(squares)]), 1 + squares[: len(errors)]
        shaped = (2 * grown**0.5 - 2, grown**-0.5) if loss.shape == "soft_l1" else (np.log(grown), 1 / grown)
        terms[:2, : len(errors)] = loss.weights * np.array(shaped)
        return terms

    start = np.clip(point, *bounds)
    return least_squares(lambda to: offsets + matrix @ (to - point), start, lambda _: matrix, bounds, loss=cost).x
