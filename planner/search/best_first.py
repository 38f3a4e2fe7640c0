"""The loop of every search: simulate candidates in the order of their lower bounds, until no other can win."""

from bisect import insort
from collections.abc import Callable, Collection
from math import inf
from typing import NamedTuple

import numpy as np

ALWAYS_FILLED = 10  # places, however small the time budget

Progress = Callable[[str, int, int], None]  # phase, done, total; raising from it cancels the search
Rank = tuple[float, ...]  # a candidate's simulated value, then whatever breaks ties; less is better


class Best(NamedTuple):
    numbers: list[int]  # of the winning candidates, best first
    gap: float | None  # None if proven; else by what fraction a candidate not simulated could beat the last winner


def best_first(
    bounds: np.ndarray,
    simulate: Callable[[int], Rank],
    top: int,
    *,
    groups: np.ndarray | None = None,
    simulated: Collection[int] = (),
    settle_ties: bool = True,
    out_of_time: Callable[[], bool] = lambda: False,
    report: Progress = lambda phase, done, total: None,
) -> Best:
    """The best `top` of the candidates, which are numbered as their `bounds` are. An infinite bound leaves one out.

    With `groups`, at most one of each group wins. The `simulated` candidates are ranked first, as they cost nothing
    more. Without `settle_ties`, a candidate that can at best equal the last winner is skipped.
    """
    order = np.argsort(bounds, kind="stable")[: np.count_nonzero(np.isfinite(bounds))]
    bounds, group_of = bounds[order], range(len(bounds)) if groups is None else groups.tolist()
    winners: list[tuple[Rank, int]] = []
    leaders: dict[int, tuple[Rank, int]] = {}  # of each group

    def enter(number: int) -> None:
        entry, leader = (simulate(number), number), leaders.get(group_of[number])
        if leader is None or entry[0] < leader[0]:
            leaders[group_of[number]] = entry
            if leader in winners:
                winners.remove(leader)
            insort(winners, entry, key=lambda winner: winner[0])
            del winners[top:]

    for number in sorted(simulated):
        enter(number)
    gap = None
    for position, number in enumerate(order.tolist()):
        cutoff = winners[-1][0][0] if len(winners) == top else inf
        if bounds[position] > cutoff or (bounds[position] == cutoff and not settle_ties):
            break
        leader = leaders.get(group_of[number])
        if number in simulated or (leader and bounds[position] > leader[0][0]):
            continue
        if len(winners) >= min(top, ALWAYS_FILLED) and out_of_time():
            gap = max(float(1 - bounds[position] / winners[-1][0][0]), 0.0)
            break
        report("simulate", position, int(bounds.searchsorted(cutoff, side="right")))
        enter(number)
    return Best([number for _, number in winners], gap)
