"""A recipe's rows, bounded: those that could fit become leaves, which wait for their split."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import ARRAYS
from ....models.costs.step import StepCosts
from ....models.layout.axes import Axes
from ..candidates import FEATURES
from ..solve import host_rules, peak_memory_bytes
from .cutting import Cutting
from .footprints import Footprint, Footprints
from .grid import Grid
from .levelled import Leveller, Splits
from .recipes import Recipe, Recomputing
from .relaxed import Relaxation, Room

ANY_SPLIT, LEVELLED = 0, 1  # the two bounds of a row
SOLVER_GAIN = 0.005  # a layout is dropped only if its levelled and balanced splits are behind by more than this

Ceilings = Callable[[np.ndarray], np.ndarray]  # of the objective, for the given rows


class Bounded(NamedTuple):
    """Rows of one shape under one recipe. Times are of the step, by which of the two bounds and then by row."""

    grid: Grid
    recipe: Recipe
    shape: int
    rows: np.ndarray
    layouts: list[Axes[int]]
    free_s: np.ndarray  # if it had all the memory that it wants, and offloading took no time
    bound_s: np.ndarray  # infinite where nothing launches and fits
    features: np.ndarray
    size_bytes: np.ndarray  # of the fullest stage, roughly
    limit_bytes: np.ndarray
    footprint: Footprint | None
    levelled: Splits | None

    def cutting(self, index: int) -> Cutting:
        grid, footprint = self.grid, self.footprint and self.footprint.of_layout(index)
        start, probe = grid.shapes[self.shape], grid.probe(self.shape, self.recipe.recomputing)
        limit_bytes, least_s = int(self.limit_bytes[index]), float(self.bound_s[ANY_SPLIT, index])
        hint = self.levelled and Splits(*(each[index] for each in self.levelled))
        return Cutting(grid, self.recipe, start, probe, self.layouts[index], limit_bytes, footprint, hint, least_s)


class Behind(NamedTuple):
    """Rows of one shape that no split brings under their ceilings, so that none was worked out."""

    rows: np.ndarray
    free_s: np.ndarray
    bound_s: np.ndarray


def roomy_s(grid: Grid, recipe: Recipe, rows: np.ndarray) -> np.ndarray:
    """A bound on the better of the levelled and the balanced split, with all the memory that they want."""
    times_s = np.empty(len(rows))
    for shape, own in grid.by_shape(rows):
        leveller = _leveller(grid, recipe, shape, _costs(grid, recipe, shape, rows[own]))
        times_s[own] = np.minimum(leveller.bound_s(leveller.balanced), leveller.bound_s(leveller.levelled(None)[0]))
    return times_s


def roomy_any_split_s(grid: Grid, recipe: Recipe, rows: np.ndarray) -> np.ndarray:
    times_s = np.empty(len(rows))
    for shape, own in grid.by_shape(rows):
        probe, costs = grid.probe(shape, recipe.recomputing), _costs(grid, recipe, shape, rows[own])
        times_s[own] = Relaxation(costs, probe, recipe.recomputing is Recomputing.ALIKE).free_s
    return times_s


def bounded_rows(
    grid: Grid, recipe: Recipe, footprints: Footprints, rows: np.ndarray, ceilings_of: Ceilings
) -> Iterator[Bounded | Behind]:
    """One for each shape among the rows that launch."""
    for shape, own in grid.by_shape(rows := rows[grid.launch(recipe, rows)]):
        fixed, probe = grid.is_fixed(grid.shapes[shape], recipe.recomputing), grid.probe(shape, recipe.recomputing)
        footprint = None if fixed else footprints.of(recipe, probe, rows[own])
        yield _bounded(grid, recipe, shape, rows[own], footprint, ceilings_of(rows[own]))


def _costs(grid: Grid, recipe: Recipe, shape: int, rows: np.ndarray) -> StepCosts:
    return StepCosts(recipe.software.prices, grid.probe(shape, recipe.recomputing), grid.layouts(rows, recipe.mode))


def _leveller(grid: Grid, recipe: Recipe, shape: int, costs: StepCosts) -> Leveller:
    probe = grid.probe(shape, recipe.recomputing)
    return Leveller(costs, probe, grid.shapes[shape], recipe.recomputing, movable=not grid.space.pins.stage_layers)


def _bounded(
    grid: Grid, recipe: Recipe, shape: int, rows: np.ndarray, footprint: Footprint | None, ceilings: np.ndarray
) -> Bounded | Behind:
    space, start, costs = recipe.software.space, grid.shapes[shape], _costs(grid, recipe, shape, rows)
    limit_bytes, alike = grid.limit_bytes(rows, recipe.mode), recipe.recomputing is Recomputing.ALIKE
    relaxation = Relaxation(costs, grid.probe(shape, recipe.recomputing), alike)
    if footprint:
        any_s = relaxation.within(room := Room(footprint, limit_bytes))
        if (grid.objective(rows, any_s) > ceilings).all():
            return Behind(rows, relaxation.free_s, any_s)
        leveller = _leveller(grid, recipe, shape, costs)
        levelled = leveller.levelled(room)
        size_bytes, fitting_s = _fitting(leveller, room, *levelled)
        bound_s = np.array([any_s, np.maximum(any_s, fitting_s * (1 - SOLVER_GAIN))])
        pairs = zip(levelled[0], leveller.levelled(None)[0], strict=True)
        unhindered = np.all([(one == other).all(axis=1) for one, other in pairs], axis=0) & levelled[1]
        free_s, splits = np.array([relaxation.free_s, np.where(unhindered, bound_s[LEVELLED], 0)]), levelled[0]
    else:
        axes = grid.axes(rows, recipe.mode)
        size_bytes, splits = peak_memory_bytes(space, start, axes), None
        fits = ARRAYS.all_of(size_bytes <= limit_bytes, *(rule.holds for rule in host_rules(space, start, axes)))
        free_s, bound_s = (
            np.tile(relaxation.free_s, (2, 1)),
            np.where(fits, np.tile(relaxation.linked_s, (2, 1)), np.inf),
        )
    features = relaxation.features(np.where(np.isfinite(bound_s[LEVELLED]), bound_s[LEVELLED], relaxation.linked_s)) | {
        "interleaving": 1 - 1 / start.slots_per_stage,
        "split_backward": start.schedule.splits_backward,
        "overflow": np.clip(size_bytes / limit_bytes - 1, 0, 1),
    }
    table = np.column_stack([np.broadcast_to(features.get(name, 0.0), len(rows)) for name in FEATURES])
    memory = size_bytes, limit_bytes, footprint, splits
    return Bounded(grid, recipe, shape, rows, list(costs.layouts), free_s, bound_s, table, *memory)


def _fitting(leveller: Leveller, room: Room, levelled: Splits, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levelled split's bytes, and a bound on the better of it and the balanced one, of those that may fit."""
    times_s = np.where(fits, leveller.bound_s(levelled), np.inf) if fits.any() else np.full(len(fits), np.inf)
    stays = leveller.peak_bytes(leveller.balanced, room.footprint) <= room.limit_bytes
    if stays.any():
        times_s = np.where(stays, np.minimum(times_s, leveller.bound_s(leveller.balanced)), times_s)
    return leveller.peak_bytes(levelled, room.footprint), times_s
