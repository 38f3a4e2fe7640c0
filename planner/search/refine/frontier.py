"""Branch and bound: the leaves that the recipes' bounds have let through, and the ceilings that they set.

A leaf is a layout with its switches and recompute. It gets a timeline, and then its split from CP-SAT, only while its
bound leaves it a chance.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from ..candidates import FEATURES
from .cut import Cut, cut
from .cutting import Cutting
from .grid import Grid
from .lattice import Node, nodes_of
from .leaves import ANY_SPLIT, LEVELLED, SOLVER_GAIN, Bounded, Ceilings

HOPE = 1.08  # what a leaf is expected to come to, over its bound. It only saves work: no result depends on it
SCREENED_AT_ONCE = 8000  # rows


class Goal(NamedTuple):
    """The best `top` leaves, at most one of each group."""

    top: int
    groups: np.ndarray | None  # by mesh
    sizes_below: np.ndarray | None = None  # by mesh: only leaves of fewer bytes count
    without: Sequence[int] = ()  # leaves
    every_mode: bool = False  # also recompute that a quicker layout did not need


class Frontier:
    """Leaves are numbered as they are found, which depends on the order of the work. `rank` does not."""

    def __init__(self, grids: Sequence[Grid]):
        meshes: dict[Hashable, int] = {}
        self.gpu_of_mesh: list[str] = []
        self._meshes_of: dict[Grid, np.ndarray] = {}  # by row
        for grid in grids:
            keys, index = grid.meshes()
            self._meshes_of[grid] = np.array([meshes.setdefault(key, len(meshes)) for key in keys], dtype=int)[index]
            self.gpu_of_mesh += [grid.space.workload.gpu.name] * (len(meshes) - len(self.gpu_of_mesh))
        turns = [pair for grid in grids if len(grid.pp) for pair in enumerate(nodes_of(grid))]
        self._places = {node: place for place, (_, node) in enumerate(sorted(turns, key=lambda pair: pair[0]))}
        # By leaf. `floors` hold under any split, and `values` are NaN until a leaf has its own.
        self.floors, self.bounds, self.values, self.sizes = np.empty((4, 0))
        self.meshes, self.features = np.empty(0, dtype=np.int64), np.empty((0, len(FEATURES)))
        self.cuts: dict[int, Cut] = {}
        self.tried: dict[int, Cutting] = {}  # those that have had a timeline
        self._leaves: list[tuple[Node, Bounded, int]] = []

    def try_out(self, number: int) -> None:
        """Raises the leaf's bound to nearly the timeline of its levelled or its balanced split."""
        if number not in self.tried:
            self.tried[number] = cutting = self.cutting(number)
            if cutting.footprint and self.bounds[number] < inf:
                value = self.value_at(number, cutting.plain_s * (1 - SOLVER_GAIN))
                self.bounds[number] = max(self.bounds[number], value)

    def value(self, number: int) -> float:
        """The objective, by the timeline of the leaf's split. Infinite if none fits."""
        if number not in self.cuts:
            self.try_out(number)
            self.settle(number, cut(self.cutting(number)))
        return float(self.values[number])

    def settle(self, number: int, found: Cut) -> None:
        self.tried[number] = self.cutting(number)
        self.cuts[number], self.values[number] = found, self.value_at(number, found.step_s)
        if not found.roomy:
            self.release(number)

    def release(self, number: int) -> None:
        """Memory holds the leaf back after all, so its leaner recipes are worth a look."""
        node, bounded, index = self._leaves[number]
        node.release(bounded.rows[index])

    def value_at(self, number: int, step_s: float) -> float:
        _, bounded, index = self._leaves[number]
        return float(bounded.grid.objective(bounded.rows[index : index + 1], np.array([step_s]))[0])

    def step_s_at(self, number: int, value: float) -> float:
        """The inverse of `value_at`, which is a power of the step's time."""
        unit = self.value_at(number, 1.0)
        return float((value / unit) ** (1 / np.log2(self.value_at(number, 2.0) / unit)))

    def cutting(self, number: int) -> Cutting:
        _, bounded, index = self._leaves[number]
        return self.tried.get(number) or bounded.cutting(index)

    def is_roomy(self, number: int) -> bool:
        node, bounded, index = self._leaves[number]
        return node.is_roomy(bounded.rows[index])

    def place(self, number: int) -> tuple[int, int]:
        """In a fixed order, in which the plainer recipe comes first."""
        node, bounded, index = self._leaves[number]
        return self._places[node], int(bounded.rows[index])

    def rank(self, number: int) -> tuple[float, int, int]:
        """A leaf that beat its bound counts as no better than that, or the order of the work could change the list."""
        return max(float(self.values[number]), float(self.bounds[number])), *self.place(number)

    def winners(self, goal: Goal) -> list[int]:
        """Of the leaves that have their split."""
        ranked = np.flatnonzero(np.isfinite(self.values + self.bounds) & self._counts(goal)).tolist()
        ranked.sort(key=self.rank)
        if goal.groups is not None:
            firsts = np.unique(goal.groups[self.meshes[ranked]], return_index=True)[1]
            ranked = [ranked[at] for at in sorted(firsts.tolist())]
        return ranked[: goal.top]

    def ceilings(self, goal: Goal, hope: float = inf) -> np.ndarray:
        """By mesh: the value above which a leaf cannot win, if those not yet cut came to `hope` times their bound."""
        values = np.where(np.isnan(self.values), self.bounds * hope, np.maximum(self.values, self.bounds))
        values, ceilings = np.where(self._counts(goal), values, inf), np.full(len(self.gpu_of_mesh), inf)
        if goal.groups is not None:
            least = np.full(len(self.gpu_of_mesh), inf)
            np.minimum.at(least, goal.groups[self.meshes], values)
            values, ceilings = least, least[goal.groups]
        if len(values) >= goal.top:
            ceilings = np.minimum(ceilings, np.partition(values, goal.top - 1)[goal.top - 1])
        return ceilings if goal.sizes_below is None else np.where(goal.sizes_below > 0, ceilings, 0)

    def open_leaves(self, goal: Goal, hope: float = inf) -> np.ndarray:
        """Those without a split that could still win."""
        under = (self.bounds <= self.ceilings(goal, hope)[self.meshes]) & np.isfinite(self.bounds)
        return np.flatnonzero(np.isnan(self.values) & under & self._counts(goal))

    def sweep(self, goal: Goal, stop: Callable[[], bool]) -> bool:
        """Makes leaves of whatever could still win, if hopes came true. Tells whether there was any such work."""
        return self._sweep(LEVELLED, lambda: self.ceilings(goal, HOPE), goal.every_mode, stop)

    def sweep_any_split(self, ceilings: np.ndarray, stop: Callable[[], bool]) -> bool:
        return self._sweep(ANY_SPLIT, lambda: ceilings, False, stop)

    def least_unseen(self, which: int) -> float:
        """A bound on all that is not yet a leaf, but for the leaner recipes of roomy leaves."""
        unseen = (each for node in self._places for each in (node.inherited(which, False), node.waiting(which)))
        return min((float(each.bounds.min(initial=inf)) for each in unseen), default=inf)

    def _sweep(self, which: int, limits: Callable[[], np.ndarray], every_mode: bool, stop: Callable[[], bool]) -> bool:
        worked, ceilings = False, limits()

        def ceilings_of(node: Node, rows: np.ndarray) -> np.ndarray:
            return np.asarray(ceilings[self._meshes_of[node.grid][rows]])

        def under(node: Node, rows: np.ndarray, bounds: np.ndarray) -> np.ndarray:
            if not len(rows):
                return rows
            places = np.flatnonzero((bounds <= ceilings_of(node, rows)) & np.isfinite(bounds))
            return np.sort(rows[places[np.argsort(bounds[places], kind="stable")[:SCREENED_AT_ONCE]]])

        for node in self._places:
            while True:
                if len(rows := under(node, *node.inherited(which, every_mode))):
                    if stop():
                        return True
                    node.screen(rows)
                if which == ANY_SPLIT:
                    node.sharpen(partial(ceilings_of, node))
                if len(hopeful := under(node, *node.waiting(which))):
                    if stop():
                        return True
                    self._grow(node, hopeful, partial(ceilings_of, node))
                    ceilings = limits()
                worked = worked or bool(len(rows) or len(hopeful))
                if max(len(rows), len(hopeful)) < SCREENED_AT_ONCE:
                    break
        return worked

    def _grow(self, node: Node, rows: np.ndarray, ceilings_of: Ceilings) -> None:
        columns: list[tuple[np.ndarray, ...]] = [(self.floors, self.bounds, self.sizes, self.meshes, self.features)]
        for bounded, bounds in node.bound(rows, ceilings_of):
            kept = np.flatnonzero(np.isfinite(bounds[ANY_SPLIT]))
            self._leaves += [(node, bounded, index) for index in kept.tolist()]
            meshes = self._meshes_of[node.grid][bounded.rows[kept]]
            columns.append((*bounds[:, kept], bounded.size_bytes[kept], meshes, bounded.features[kept]))
        joined = map(np.concatenate, zip(*columns, strict=True))
        self.floors, self.bounds, self.sizes, self.meshes, self.features = joined
        self.values = np.concatenate([self.values, np.full(len(self.bounds) - len(self.values), np.nan)])

    def _counts(self, goal: Goal) -> np.ndarray:
        counts = np.ones(len(self.bounds), dtype=bool)
        if goal.sizes_below is not None:
            counts = self.sizes < goal.sizes_below[self.meshes]
        counts[list(goal.without)] = False
        return counts
