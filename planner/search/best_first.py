"""The loop of every search: simulate candidates in the order of their lower bounds, until no other can win."""

from bisect import insort
from collections.abc import Callable, Collection
from math import inf
from typing import NamedTuple

import numpy as np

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
    simulated: Collection[int] = (),
    settle_ties: bool = True,
    out_of_time: Callable[[], bool] = lambda: False,
    report: Progress = lambda phase, done, total: None,
) -> Best:
    """The best `top` of the candidates, which are numbered as their `bounds` are. Time never leaves a place empty.

    The `simulated` candidates are ranked first, as they cost nothing more. Without `settle_ties`, a candidate that
    can at best equal the last winner is skipped.
    """
    order = np.argsort(bounds, kind="stable")
    bounds = bounds[order]
    winners, gap = sorted((simulate(number), number) for number in simulated)[:top], None
    for position, number in enumerate(order.tolist()):
        if number in simulated:
            continue
        cutoff = winners[-1][0][0] if len(winners) == top else inf
        contenders = int(bounds.searchsorted(cutoff, side="right" if settle_ties else "left"))
        if position >= contenders:
            break
        if cutoff < inf and out_of_time():
            gap = float(1 - bounds[position] / cutoff)
            break
        report("simulate", position, contenders)
        insort(winners, (simulate(number), number), key=lambda winner: winner[0])
        del winners[top:]
    return Best([number for _, number in winners], gap)
