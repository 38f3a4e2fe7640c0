"""Each recipe's bounds over a grid's rows, worked out only while its parents' bounds leave a row a chance.

Values are of the objective. There are two bounds: one under any split, and a higher one under the levelled and the
balanced split.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

import numpy as np

from ....models.costs.step import LayoutPrices
from ..candidates import peak_step_s
from ..choices import Variant
from .footprints import Footprints
from .grid import Grid
from .leaves import ANY_SPLIT, SOLVER_GAIN, Bounded, bounded_rows, roomy_any_split_s, roomy_s
from .recipes import Recipe, recipes_of
from .screen import SURE_SHARE, Spread, spread, squeeze

SAME = 1 + 1e-6
LIKE_SIZE = 1.01
OTHER_CP_KIND = 0.85  # of a step without its waits for cp: what another kind of cp is taken to need at least


@dataclass(eq=False)
class Root:
    """One choice of the rival switches."""

    grid: Grid
    variant: Variant
    rivals: list["Root"]  # itself too
    pacing: np.ndarray  # by row, shared by the rivals: the first one's even time, and what its pipeline adds to that

    def __post_init__(self) -> None:
        rows, self.footprints = len(self.grid.pp), dict[Hashable, Footprints]()
        self.floor = self.grid.objective(slice(None), peak_step_s(self.grid.space.workload, self.grid.num_gpus))
        self.checked = np.zeros(rows, dtype=bool)  # where it has no business, its floor is infinite
        self.without_cp = np.full(rows, inf)
        self.standing = np.full((2, rows), inf)  # the even time and the bytes of its plainest recipe

    @cached_property
    def cp_twin(self) -> "Root | None":
        """An earlier rival that differs only in its kind of cp."""
        own, earlier = self.variant.keys | {"cp_kind": None}, self.rivals[: self.rivals.index(self)]
        return next((rival for rival in earlier if rival.variant.keys | {"cp_kind": None} == own), None)

    @cached_property
    def beaten(self) -> np.ndarray:
        """By row: a rival is as quick and as small, so that its leaner recipes will be too."""
        beaten, (time_s, size) = np.zeros(len(self.floor), dtype=bool), self.standing
        for place, rival in enumerate(self.rivals):
            other_s, other_size = rival.standing
            quicker = other_s <= time_s if place < self.rivals.index(self) else other_s < time_s
            beaten |= quicker & (other_size <= size * LIKE_SIZE)
        return beaten & np.isfinite(time_s)

    def stand(self, rows: np.ndarray, standing: np.ndarray) -> None:
        self.standing[:, rows] = standing
        for rival in self.rivals:
            vars(rival).pop("beaten", None)


@dataclass(eq=False)
class Node:
    """Arrays are by bound and row, and infinite until the row is screened."""

    root: Root
    recipe: Recipe
    parents: list["Node"]
    screened: bool = False
    free: np.ndarray = field(init=False)  # minds no memory, and so holds for every leaner recipe
    linked: np.ndarray = field(init=False)  # the same with the host's link, for those that recompute no more
    waiting: np.ndarray = field(init=False)  # its own, until the row is bounded in full
    roomy: np.ndarray = field(init=False)  # by row: memory does not hold its leaf back, as far as is known

    @property
    def grid(self) -> Grid:
        return self.root.grid

    @cached_property
    def footprints(self) -> Footprints:
        if (key := self.recipe.memory_key) not in self.root.footprints:
            self.root.footprints[key] = Footprints(self.grid, self.recipe)
        return self.root.footprints[key]

    def inherited(self, which: int, every_mode: bool) -> np.ndarray | None:
        """By row: its parents' bound, if it is still to be screened."""
        if not all(parent.screened for parent in self.parents):
            return None
        bounds, twin = self.root.floor, self.root.cp_twin
        if not self.parents and twin:
            unknown = twin.checked & np.isinf(twin.floor)
            bounds = np.maximum(bounds, np.where(unknown, 0, twin.without_cp))
        for parent in self.parents:
            recomputes_more = self.recipe.recomputes_more_than(parent.recipe)
            passed = (parent.free if recomputes_more else parent.linked)[which]
            # More recompute leaves less to offload, so it may be quicker even where memory is to spare.
            spares_link = recomputes_more and parent.recipe.software.space.workload.stack.offload.activations
            if not (spares_link or (every_mode and self.recipe.differs_only_in_mode(parent.recipe))):
                passed = np.where(parent.roomy, inf, passed)
            bounds = np.maximum(bounds, passed)
        if self.screened:
            bounds = np.where(np.isfinite(self.free[which]), inf, bounds)
        if self.parents and len(self.root.rivals) > 1 and not every_mode:
            bounds = np.where(self.root.beaten, inf, bounds)
        return bounds

    def screen(self, rows: np.ndarray) -> None:
        grid, root = self.grid, self.root
        if len(unchecked := rows[~root.checked[rows]]):
            root.checked[unchecked] = True
            root.floor[unchecked[~grid.within_reach(root.variant, unchecked)]] = inf
        if not len(rows := rows[np.isfinite(root.floor[rows])]):
            return
        if not self.screened:
            self.free, self.linked, self.waiting = np.full((3, 2, len(root.floor)), inf)
            self.roomy, self.screened = np.zeros(len(root.floor), dtype=bool), True
        times = spread(grid, self.recipe, rows)
        promise_s = self._promise_s(rows, times)
        self.footprints.measure(rows)
        any_split_s, levelled_s, size_bytes = squeeze(grid, self.recipe, self.footprints, rows, times, promise_s)
        free = grid.objective(rows, np.array([times.even_s, promise_s]))
        linked = np.maximum(free, grid.objective(rows, times.link_s + times.update_s))
        for parent in self.parents:
            free = np.maximum(free, parent.free[:, rows])
            passed = parent.free if self.recipe.recomputes_more_than(parent.recipe) else parent.linked
            linked = np.maximum(linked, passed[:, rows])
        self.free[:, rows], self.linked[:, rows] = free, linked
        own = grid.objective(rows, np.array([any_split_s, np.maximum(any_split_s, levelled_s)]))
        self.waiting[:, rows] = np.maximum(linked, own)
        if self._is_plainest:
            root.without_cp[rows] = grid.objective(rows, (times.even_s - times.context_s) * OTHER_CP_KIND)
            if len(root.rivals) > 1:
                root.stand(rows, np.where(grid.launch(self.recipe, rows), [times.even_s, size_bytes], inf))

    def bound(self, rows: np.ndarray) -> Iterator[tuple[Bounded, np.ndarray]]:
        """In full. With each shape's rows come the two bounds of their leaves."""
        screened, self.waiting = self.waiting, self.waiting.copy()
        self.waiting[:, rows] = inf
        for bounded in bounded_rows(self.grid, self.recipe, self.footprints, rows):
            own = bounded.rows
            free, bound = self.grid.objective(own, np.array([bounded.free_s, bounded.bound_s]))
            self.roomy[own] = (bound <= free * SAME).all(axis=0)
            yield bounded, np.maximum(bound, screened[:, own])

    def sharpen(self, ceilings: np.ndarray) -> None:
        """Whole layers and the pipeline's ramp raise the bound under any split, here for all of a root's recipes."""
        if self.screened and not self.parents:
            rows = np.flatnonzero((self.free[ANY_SPLIT] <= ceilings) & np.isfinite(self.free[ANY_SPLIT]))
            bounds = self.grid.objective(rows, roomy_any_split_s(self.grid, self.recipe, rows))
            for each in (self.free, self.linked, self.waiting):
                each[ANY_SPLIT, rows] = np.maximum(each[ANY_SPLIT, rows], bounds)

    @property
    def _is_plainest(self) -> bool:
        return not self.parents and self.recipe.software.variant is self.root.variant

    def _promise_s(self, rows: np.ndarray, times: Spread) -> np.ndarray:
        """What a row's pipeline adds to the even time is worked out once, and shrinks with the work."""
        root = self.root
        if self._is_plainest and root is root.rivals[0] and not self.grid.space.workload.stack.offload.activations:
            root.pacing[:, rows] = times.even_s, np.maximum(roomy_s(self.grid, self.recipe, rows) - times.even_s, 0)
        first_s, added_s = root.pacing[:, rows]
        promise_s = times.even_s + added_s * np.minimum(times.even_s / first_s, 1) * SURE_SHARE
        return np.maximum(promise_s * (1 - SOLVER_GAIN), times.even_s)


def nodes_of(grid: Grid) -> Iterator[Node]:
    """Each after its parents. The roots take turns, so that the quickest recipes of each come first."""
    by_root, roots, prices = [], list[Root](), LayoutPrices(grid.space.workload)
    pacing = np.array([np.ones(len(grid.pp)), np.zeros(len(grid.pp))])
    for variant in grid.roots:
        roots.append(Root(grid, variant, roots, pacing))
        nodes: dict[Recipe, Node] = {}
        for recipe in recipes_of(grid.space, prices, variant, grid.ways):
            nodes[recipe] = Node(roots[-1], recipe, [nodes[parent] for parent in recipe.parents])
        by_root.append(nodes.values())
    return (node for turn in zip(*by_root, strict=True) for node in turn)
