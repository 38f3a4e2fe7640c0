"""How the edges of racks or pods cut all the groups of one axis."""

from functools import lru_cache
from math import lcm
from typing import NamedTuple

import numpy as np


class Grid(NamedTuple):
    """The ranks' order: `run` ranks of the first stage, as many of the next, and so on round the stages."""

    stage_gpus: int
    pp: int
    run: int


class Cut(NamedTuple):
    """A part is what one island holds of a group that spans several."""

    islands: int  # the most that a group spans
    fewest_ranks: int  # of any part
    rings: int  # parts in the island that has most: each sends one ring's bytes out of it
    exchanges: float  # buffers that leave the busiest island when every group runs an all-to-all


def cut_of(grid: Grid, ranks: int, stride: int, island: int) -> Cut | None:
    """Of groups of `ranks`, `stride` apart within their stage. None if each lies within one island."""
    extent, total = ranks * stride, grid.stage_gpus * grid.pp
    if ranks == 1 or total <= island:
        return None
    if grid.run == grid.stage_gpus and grid.stage_gpus % extent == 0:  # the pattern repeats, whatever the stages
        period = min(total, lcm(extent, island))
        grid = Grid(period, 1, period)
    return _counted(grid, ranks, stride, island)


@lru_cache(maxsize=65536)
def _counted(grid: Grid, ranks: int, stride: int, island: int) -> Cut | None:
    # A layout that cannot launch may have groups that do not fill a stage.
    in_stage = np.arange(max(grid.stage_gpus // (ranks * stride), 1) * ranks * stride)
    seats = in_stage % grid.run + grid.run * (np.arange(grid.pp)[:, None] + grid.pp * (in_stage // grid.run))
    islands = (seats // island).reshape(-1, ranks, stride).swapaxes(1, 2).reshape(-1, ranks)
    islands = islands[islands[:, 0] != islands[:, -1]]  # a group's seats ascend
    if not len(islands):
        return None
    begins = np.diff(islands, prepend=-1) != 0
    sizes, homes = np.diff(np.flatnonzero(begins), append=begins.size), islands[begins]
    leaving = np.bincount(homes, weights=sizes * (1 - sizes / ranks))
    return Cut(int(begins.sum(axis=1).max()), int(sizes.min()), int(np.bincount(homes).max()), float(leaving.max()))
