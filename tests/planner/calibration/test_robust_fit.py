"""The fitter, against the least of its loss on a fine grid."""

import numpy as np
import pytest

from meshplan.planner.calibration.robust_fit import Loss, best_point

SHAPES = {"soft_l1": lambda squares: 2 * np.sqrt(1 + squares) - 2, "cauchy": np.log1p}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("highest", [1.0, 0.1])
def test_it_finds_the_least_loss_of_a_line_with_an_outlier(shape, highest):
    dice = np.random.default_rng(0)
    inputs, weights = dice.uniform(-1, 1, (8, 2)), dice.uniform(0.5, 2, 8)
    measured = inputs @ [0.3, -0.2] + dice.normal(0, 0.02, 8) + np.eye(8)[0]
    loss = Loss(shape, 0.1, weights, np.array([0.1, 0.0]), np.array([[8.0, 0], [3, 5]]))
    grid = np.dstack(np.meshgrid(np.arange(-0.5, highest + 1e-9, 0.004), np.arange(-0.5, 0.5, 0.004))).reshape(-1, 2)
    costs = SHAPES[shape](((grid @ inputs.T - measured) / 0.1) ** 2) @ weights
    costs += (((grid - loss.prior) @ loss.pull.T) ** 2).sum(axis=1)

    start = np.array([0.05, 0.05])
    errors = inputs @ start - measured
    found = best_point(loss, start, errors, inputs, (np.full(2, -0.5), np.full(2, highest)))
    assert found == pytest.approx(grid[costs.argmin()], abs=0.004)
