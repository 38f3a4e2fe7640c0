"""Each recipe's bounds over a grid's rows, worked out only while its parents' bounds leave a row a chance.

Values are of the objective. There are two bounds: one under any split, and a higher one under the levelled and the
balanced split.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from ....models.costs.step import LayoutPrices
from ..candidates import peak_step_s
from ..choices import Variant
from .footprints import Footprints
from .grid import Grid
from .leaves import ANY_SPLIT, SOLVER_GAIN, Behind, Bounded, Ceilings, bounded_rows, roomy_any_split_s, roomy_s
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


class Open(NamedTuple):
    """Some of a grid's rows, in order, each with a bound."""

    rows: np.ndarray
    bounds: np.ndarray


class Node:
    """It holds only the rows that were screened, which for most recipes are few. Bounds are by kind and such row."""

    def __init__(self, root: Root, recipe: Recipe, parents: list["Node"]):
        self.root, self.grid, self.recipe, self.parents = root, root.grid, recipe, parents
        self._rows = np.empty(0, dtype=np.int64)
        self._free = np.empty((2, 0))  # minds no memory, and so holds for every leaner recipe
        self._linked = np.empty((2, 0))  # the same with the host's link, for those that recompute no more
        self._waiting = np.empty((2, 0))  # its own, until the row is bounded in full
        self._roomy = np.empty(0, dtype=bool)  # memory does not hold its leaf back, as far as is known

    @cached_property
    def footprints(self) -> Footprints:
        if (key := self.recipe.memory_key) not in self.root.footprints:
            self.root.footprints[key] = Footprints(self.grid, self.recipe)
        return self.root.footprints[key]

    def is_roomy(self, row: int) -> bool:
        return bool(self._roomy[self._rows.searchsorted(row)])

    def release(self, row: int) -> None:
        self._roomy[self._rows.searchsorted(row)] = False

    def waiting(self, which: int) -> Open:
        return Open(self._rows, self._waiting[which])

    def inherited(self, which: int, every_mode: bool) -> Open:
        """The rows that are still to be screened, with their parents' bound."""
        root, twin = self.root, self.root.cp_twin
        rows = min((parent._rows for parent in self.parents), key=len) if self.parents else np.arange(len(root.floor))
        bounds = root.floor[rows]
        if not len(rows):
            return Open(rows, bounds)
        if not self.parents and twin:
            bounds = np.maximum(bounds, np.where(twin.checked & np.isinf(twin.floor), 0, twin.without_cp))
        for parent in self.parents:
            places, passes = parent._find(rows)
            recomputes_more = self.recipe.recomputes_more_than(parent.recipe)
            # More recompute leaves less to offload, so it may be quicker even where memory is to spare.
            spares_link = recomputes_more and parent.recipe.software.space.workload.stack.offload.activations
            if not (spares_link or (every_mode and self.recipe.differs_only_in_mode(parent.recipe))):
                passes &= ~parent._roomy[places]
            bounds = np.maximum(bounds, np.where(passes, self._passed_by(parent)[which, places], inf))
        if len(self._rows):
            bounds = np.where(self._find(rows)[1], inf, bounds)
        if self.parents and len(root.rivals) > 1 and not every_mode:
            bounds = np.where(root.beaten[rows], inf, bounds)
        return Open(rows, bounds)

    def screen(self, rows: np.ndarray) -> None:
        grid, root = self.grid, self.root
        if len(unchecked := rows[~root.checked[rows]]):
            root.checked[unchecked] = True
            root.floor[unchecked[~grid.within_reach(root.variant, unchecked)]] = inf
        if not len(rows := rows[np.isfinite(root.floor[rows])]):
            return
        times = spread(grid, self.recipe, rows)
        promise_s = self._promise_s(rows, times)
        self.footprints.measure(rows)
        any_split_s, levelled_s, size_bytes = squeeze(grid, self.recipe, self.footprints, rows, times, promise_s)
        free = grid.objective(rows, np.array([times.even_s, promise_s]))
        linked = np.maximum(free, grid.objective(rows, times.link_s + times.update_s))
        for parent in self.parents:
            places = parent._rows.searchsorted(rows)
            free = np.maximum(free, parent._free[:, places])
            linked = np.maximum(linked, self._passed_by(parent)[:, places])
        own = grid.objective(rows, np.array([any_split_s, np.maximum(any_split_s, levelled_s)]))
        places = self._rows.searchsorted(rows)
        self._rows, self._roomy = np.insert(self._rows, places, rows), np.insert(self._roomy, places, False)
        self._free = np.insert(self._free, places, free, axis=1)
        self._linked = np.insert(self._linked, places, linked, axis=1)
        self._waiting = np.insert(self._waiting, places, np.maximum(linked, own), axis=1)
        if self._is_plainest:
            root.without_cp[rows] = grid.objective(rows, (times.even_s - times.context_s) * OTHER_CP_KIND)
            if len(root.rivals) > 1:
                root.stand(rows, np.where(grid.launch(self.recipe, rows), [times.even_s, size_bytes], inf))

    def bound(self, rows: np.ndarray, ceilings_of: Ceilings) -> Iterator[tuple[Bounded, np.ndarray]]:
        """In full. With each shape's rows come the two bounds of their leaves."""
        screened, self._waiting = self._waiting, self._waiting.copy()
        self._waiting[:, self._rows.searchsorted(rows)] = inf
        for bounded in bounded_rows(self.grid, self.recipe, self.footprints, rows, ceilings_of):
            places = self._rows.searchsorted(bounded.rows)
            free, bound = self.grid.objective(bounded.rows, np.array([bounded.free_s, bounded.bound_s]))
            if isinstance(bounded, Behind):
                self._waiting[:, places] = np.maximum(bound, screened[:, places])
                for each in (self._free, self._linked):
                    each[:, places] = np.maximum(each[:, places], free)
            else:
                self._roomy[places] = (bound <= free * SAME).all(axis=0)
                yield bounded, np.maximum(bound, screened[:, places])

    def sharpen(self, ceilings_of: Ceilings) -> None:
        """Whole layers and the pipeline's ramp raise the bound under any split, here for all of a root's recipes."""
        if not self.parents:
            places = np.flatnonzero(self._free[ANY_SPLIT] <= ceilings_of(self._rows))
            bounds = self.grid.objective(rows := self._rows[places], roomy_any_split_s(self.grid, self.recipe, rows))
            for each in (self._free, self._linked, self._waiting):
                each[ANY_SPLIT, places] = np.maximum(each[ANY_SPLIT, places], bounds)

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each among its own, and whether it is there."""
        places = np.minimum(self._rows.searchsorted(rows), len(self._rows) - 1)
        return places, self._rows[places] == rows

    def _passed_by(self, parent: "Node") -> np.ndarray:
        return parent._free if self.recipe.recomputes_more_than(parent.recipe) else parent._linked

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
