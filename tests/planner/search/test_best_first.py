"""The shared loop, against sorting every candidate."""

import numpy as np
import pytest

from meshplan.planner.search.best_first import best_first


@pytest.mark.parametrize("top", [1, 5, 300])
def test_it_ranks_as_sorting_does_and_simulates_only_what_could_win(top):
    dice = np.random.default_rng(top)
    bounds = dice.integers(1, 30, 200).astype(float)  # whole numbers, so that many tie
    ranks = list(zip(bounds + dice.integers(0, 5, 200), dice.random(200), strict=True))
    simulated = set()

    def simulate(number):
        simulated.add(number)
        return ranks[number]

    winners = sorted(range(200), key=ranks.__getitem__)[:top]
    assert best_first(bounds, simulate, top) == (winners, None)
    assert simulated == set(np.flatnonzero(bounds <= ranks[winners[-1]][0]))


def test_without_time_it_fills_the_places_and_states_the_gap():
    bounds, values = np.array([3.0, 1, 2]), [3, 5, 4]
    assert best_first(bounds, lambda number: (values[number],), 2, out_of_time=lambda: True) == ([2, 1], 1 - 3 / 5)


def test_ties_may_be_left_unsettled():
    ranks = [(1, 9), (1, 0)]
    assert best_first(np.ones(2), ranks.__getitem__, 1, settle_ties=False).numbers == [0]
    assert best_first(np.ones(2), ranks.__getitem__, 1).numbers == [1]
