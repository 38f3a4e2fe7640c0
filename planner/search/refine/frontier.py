"""Branch and bound over recipes, rows and splits.

A recipe is priced for a row only while its parents' bounds leave the row a chance, and a leaf gets its split from
CP-SAT, and then a timeline, only while its own bound does.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from ....models.base.values import Objective
from ....models.layout.axes import Mesh
from ..candidates import FEATURES, mesh_of, objective_value, peak_step_s
from .cut import Cut, cut
from .cutting import Cutting
from .grid import Grid
from .leaves import Bounded, bounded_rows
from .recipes import Recipe, recipes_of

HOPE = 1.04  # what a leaf is expected to come to, over its bound. It only saves work: no result depends on it
PRICED_AT_ONCE = 4000  # rows
SAME = 1 + 1e-6


class Goal(NamedTuple):
    """The best `top` leaves, at most one of each group."""

    top: int
    groups: np.ndarray | None  # by mesh
    sizes_below: np.ndarray | None = None  # by mesh: only leaves of fewer bytes count
    without: Sequence[int] = ()  # leaves
    every_mode: bool = False  # also recompute that a quicker layout did not need


@dataclass(eq=False)
class _Node:
    """A recipe over one grid's rows. Values are of the objective, and infinite until the row is priced."""

    grid: Grid
    recipe: Recipe
    parents: list["_Node"]
    mesh_of: np.ndarray  # by row
    floor: np.ndarray  # by row; infinite where its root has no business
    root_checked: np.ndarray
    root: Recipe
    free: np.ndarray | None = None
    linked: np.ndarray | None = None
    roomy: np.ndarray | None = None  # memory does not hold the row's leaf back, as far as is known

    def pending(self, every_mode: bool) -> np.ndarray | None:
        """By row: the bound that it inherits, if it is still to be priced."""
        bounds = self.floor
        for parent in self.parents:
            if parent.free is None:
                return None
            passed = parent.free if self.recipe.recomputes_more_than(parent.recipe) else parent.linked
            if not (every_mode and self.recipe.differs_only_in_mode(parent.recipe)):
                passed = np.where(parent.roomy, inf, passed)
            bounds = np.maximum(bounds, passed)
        return bounds if self.free is None else np.where(np.isfinite(self.free), inf, bounds)


class Frontier:
    """Leaves are numbered as they are found, which depends on the order of the work. `rank` does not."""

    def __init__(self, grids: Sequence[Grid], objective: Objective):
        self.objective, self._nodes = objective, list[_Node]()
        meshes: dict[Hashable, int] = {}
        self.gpu_of_mesh: list[str] = []
        by_grid = [list(self._nodes_of(grid, meshes)) for grid in grids if len(grid.pp)]
        self._nodes = [
            node
            for _, node in sorted((each for nodes in by_grid for each in enumerate(nodes)), key=lambda pair: pair[0])
        ]
        self._place = {node: place for place, node in enumerate(self._nodes)}
        self.bounds, self.values, self.sizes = np.empty(0), np.empty(0), np.empty(0)
        self.meshes, self.features = np.empty(0, dtype=np.int64), np.empty((0, len(FEATURES)))
        self.cuts: dict[int, Cut] = {}
        self._leaves: list[tuple[_Node, Bounded, int]] = []

    def value(self, number: int) -> float:
        """The objective, by the timeline of the leaf's split. Infinite if none fits."""
        if number not in self.cuts:
            node, bounded, index = self._leaves[number]
            self.settle(number, cut(self.cutting(number), self.is_roomy(number)))
        return float(self.values[number])

    def settle(self, number: int, found: Cut) -> None:
        node, bounded, index = self._leaves[number]
        assert node.roomy is not None
        self.cuts[number], self.values[number] = found, self.value_at(number, found.step_s)
        node.roomy[bounded.rows[index]] &= found.roomy

    def value_at(self, number: int, step_s: float) -> float:
        _, bounded, index = self._leaves[number]
        return float(self._objective(bounded.grid, bounded.rows[index : index + 1], np.array([step_s]))[0])

    def step_s_at(self, number: int, value: float) -> float:
        """The inverse of `value_at`."""
        power = 2 if self.objective == "balanced" else 1
        return float((value / self.value_at(number, 1.0)) ** (1 / power))

    def cutting(self, number: int) -> Cutting:
        _, bounded, index = self._leaves[number]
        return bounded.cutting(index)

    def is_roomy(self, number: int) -> bool:
        node, bounded, index = self._leaves[number]
        return node.roomy is not None and bool(node.roomy[bounded.rows[index]])

    def place(self, number: int) -> tuple[int, int]:
        """In a fixed order, in which the plainer recipe comes first."""
        node, bounded, index = self._leaves[number]
        return self._place[node], int(bounded.rows[index])

    def rank(self, number: int) -> tuple[float, int, int]:
        return float(self.values[number]), *self.place(number)

    def winners(self, goal: Goal) -> list[int]:
        """Of the leaves that have their split."""
        ranked = sorted(np.flatnonzero(np.isfinite(self.values) & self._counts(goal)).tolist(), key=self.rank)
        if goal.groups is not None:
            firsts = np.unique(goal.groups[self.meshes[ranked]], return_index=True)[1]
            ranked = [ranked[at] for at in sorted(firsts.tolist())]
        return ranked[: goal.top]

    def ceilings(self, goal: Goal, hope: float = inf) -> np.ndarray:
        """By mesh: the value above which a leaf cannot win, if those without a split came to `hope` times their bound."""
        values = np.where(self._counts(goal), np.where(np.isnan(self.values), self.bounds * hope, self.values), inf)
        ceilings = np.full(len(self.gpu_of_mesh), inf)
        if goal.groups is not None:
            least = np.full(len(self.gpu_of_mesh), inf)
            np.minimum.at(least, goal.groups[self.meshes], values)
            values, ceilings = least, least[goal.groups]
        if len(values) >= goal.top:
            ceilings = np.minimum(ceilings, np.partition(values, goal.top - 1)[goal.top - 1])
        return ceilings if goal.sizes_below is None else np.where(goal.sizes_below > 0, ceilings, 0)

    def open_leaves(self, goal: Goal, hope: float = inf) -> np.ndarray:
        """Those without a split that could still win."""
        under = self.bounds <= self.ceilings(goal, hope)[self.meshes]
        return np.flatnonzero(np.isnan(self.values) & under & self._counts(goal))

    def sweep(self, goal: Goal, stop: Callable[[], bool]) -> bool:
        """Prices whatever could still win, if hopes came true. Tells whether there was any."""
        priced, ceilings = False, self.ceilings(goal, HOPE)
        for node in self._nodes:
            while (pending := node.pending(goal.every_mode)) is not None:
                rows = np.flatnonzero((pending <= ceilings[node.mesh_of]) & np.isfinite(pending))
                if not len(rows):
                    break
                if stop():
                    return True
                self._price(node, np.sort(rows[np.argsort(pending[rows], kind="stable")[:PRICED_AT_ONCE]]), pending)
                priced, ceilings = True, self.ceilings(goal, HOPE)
                if len(rows) <= PRICED_AT_ONCE:
                    break
        return priced

    def least_unpriced(self) -> float:
        """A bound on all that is not yet a leaf, but for the leaner recipes of roomy leaves."""
        pendings = (node.pending(every_mode=False) for node in self._nodes)
        return min((float(pending.min()) for pending in pendings if pending is not None), default=inf)

    def _counts(self, goal: Goal) -> np.ndarray:
        counts = np.ones(len(self.bounds), dtype=bool)
        if goal.sizes_below is not None:
            counts = self.sizes < goal.sizes_below[self.meshes]
        counts[list(goal.without)] = False
        return counts

    def _price(self, node: _Node, rows: np.ndarray, inherited: np.ndarray) -> None:
        grid, unchecked = node.grid, rows[~node.root_checked[rows]]
        if len(unchecked):
            node.root_checked[unchecked] = True
            node.floor[unchecked[~grid.within_reach(node.root.software.variant, unchecked)]] = inf
            rows = rows[np.isfinite(node.floor[rows])]
        if node.free is None or node.linked is None or node.roomy is None:
            node.free, node.linked = np.full((2, len(node.floor)), inf)
            node.roomy = np.zeros(len(node.floor), dtype=bool)
        columns = [(self.bounds, self.sizes, self.meshes, self.features)]
        for bounded in bounded_rows(grid, node.recipe, rows):
            own = bounded.rows
            free, linked, bound = (
                self._objective(grid, own, time_s) for time_s in (bounded.free_s, bounded.linked_s, bounded.bound_s)
            )
            node.free[own], node.linked[own], node.roomy[own] = free, linked, bound <= free * SAME
            kept = np.flatnonzero(np.isfinite(bound))
            self._leaves += [(node, bounded, index) for index in kept.tolist()]
            columns.append((bound[kept], bounded.size_bytes[kept], node.mesh_of[own[kept]], bounded.features[kept]))
        self.bounds, self.sizes, self.meshes, self.features = map(np.concatenate, zip(*columns, strict=True))
        self.values = np.concatenate([self.values, np.full(len(self.bounds) - len(self.values), np.nan)])

    def _objective(self, grid: Grid, rows: np.ndarray | slice, step_s: np.ndarray) -> np.ndarray:
        return objective_value(self.objective, grid.space.workload, step_s, grid.num_gpus[rows])

    def _nodes_of(self, grid: Grid, meshes: dict[Hashable, int]) -> Iterator[_Node]:
        """The roots' recipes take turns, so that the quickest of each root come first."""
        workload = grid.space.workload
        degrees = np.column_stack([grid.pp, *(grid.columns[name] for name in ("dp", "tp", "cp", "ep"))]).astype(
            np.int64
        )
        distinct, index = np.unique(degrees, axis=0, return_inverse=True)
        keys = [mesh_of(workload, pp, Mesh(*rest)) for pp, *rest in distinct.tolist()]
        mesh_of_row = np.array([meshes.setdefault(key, len(meshes)) for key in keys])[index.ravel()]
        self.gpu_of_mesh += [workload.gpu.name] * (len(meshes) - len(self.gpu_of_mesh))
        floor = self._objective(grid, slice(None), peak_step_s(workload, grid.num_gpus))
        by_root = []
        for root in grid.roots:
            nodes: dict[Recipe, _Node] = {}
            own, checked, recipes = (
                floor.copy(),
                np.zeros(len(floor), dtype=bool),
                recipes_of(grid.space, root, grid.ways),
            )
            for recipe in recipes:
                parents = [nodes[parent] for parent in recipe.parents]
                nodes[recipe] = _Node(grid, recipe, parents, mesh_of_row, own, checked, recipes[0])
            by_root.append(nodes.values())
        return (node for turn in zip(*by_root, strict=True) for node in turn)
