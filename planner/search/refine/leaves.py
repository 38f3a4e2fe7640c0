"""A recipe's rows, bounded: those that could fit become leaves, which wait for their split."""

from collections.abc import Iterator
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
from .probe import Probe
from .recipes import Recipe, Recomputing
from .relaxed import Relaxation, Room


class Bounded(NamedTuple):
    """Rows of one shape under one recipe. Times are of the step."""

    grid: Grid
    recipe: Recipe
    shape: int
    rows: np.ndarray
    layouts: list[Axes[int]]
    free_s: np.ndarray  # a bound that minds no memory, and so holds for every leaner recipe
    linked_s: np.ndarray  # the same with the host's link, which holds for those that recompute no more
    bound_s: np.ndarray  # infinite where nothing launches and fits
    features: np.ndarray
    size_bytes: np.ndarray  # of the fullest stage, roughly
    limit_bytes: np.ndarray
    footprint: Footprint | None

    def cutting(self, index: int) -> Cutting:
        grid, footprint = self.grid, self.footprint and self.footprint.of_layout(index)
        start, probe = grid.shapes[self.shape], grid.probe(self.shape, self.recipe.recomputing)
        limit_bytes, least_s = int(self.limit_bytes[index]), float(self.bound_s[index])
        return Cutting(grid, self.recipe, start, probe, self.layouts[index], limit_bytes, footprint, least_s)


def bounded_rows(grid: Grid, recipe: Recipe, rows: np.ndarray) -> Iterator[Bounded]:
    """One for each shape among the rows."""
    for group in (rows[grid.pp[rows] == 1], rows[grid.pp[rows] > 1]):
        shapes = list(grid.by_shape(group))
        probes = [grid.probe(shape, recipe.recomputing) for shape, _ in shapes]
        footprints = None
        if not all(grid.is_fixed(grid.shapes[shape], recipe.recomputing) for shape, _ in shapes):
            footprints = Footprints(recipe.software.space.workload, probes, grid.axes(group, recipe.mode))
        for (shape, own), probe in zip(shapes, probes, strict=True):
            yield _bounded(grid, recipe, shape, group[own], footprints and footprints.of(probe, own))


def _bounded(grid: Grid, recipe: Recipe, shape: int, rows: np.ndarray, footprint: Footprint | None) -> Bounded:
    software, start, probe = recipe.software, grid.shapes[shape], grid.probe(shape, recipe.recomputing)
    layouts, axes = grid.layouts(rows, recipe.mode), grid.axes(rows, recipe.mode)
    relaxation = Relaxation(StepCosts(software.prices, probe, layouts), probe, recipe.recomputing is Recomputing.ALIKE)
    limit_bytes = grid.limit_bytes(rows, recipe.mode)
    if footprint:
        bound_s, size_bytes = relaxation.within(Room(footprint, limit_bytes)), _even_bytes(probe, footprint)
        ruled = grid.recomputing_one(shape) if recipe.recomputing is not Recomputing.NONE else start
    else:
        size_bytes, ruled = peak_memory_bytes(software.space, start, axes), start
        fits = ARRAYS.all_of(size_bytes <= limit_bytes, *(r.holds for r in host_rules(software.space, start, axes)))
        bound_s = np.where(fits, relaxation.linked_s, np.inf)
    if np.isfinite(bound_s).any():
        allowed = grid.hold(software.variant.ties(ARRAYS, ruled, axes))
        allowed = allowed & grid.hold(software.space.rules(ARRAYS, ruled, axes)) if allowed.any() else allowed
        bound_s = np.where(allowed, bound_s, np.inf)
    features = relaxation.features(np.where(np.isfinite(bound_s), bound_s, relaxation.linked_s)) | {
        "interleaving": 1 - 1 / start.slots_per_stage,
        "split_backward": start.schedule.splits_backward,
        "overflow": np.clip(size_bytes / limit_bytes - 1, 0, 1),
    }
    table = np.column_stack([np.broadcast_to(features.get(name, 0.0), len(rows)) for name in FEATURES])
    times_s = relaxation.free_s, relaxation.linked_s, bound_s
    return Bounded(grid, recipe, shape, rows, layouts, *times_s, table, size_bytes, limit_bytes, footprint)


def _even_bytes(probe: Probe, footprint: Footprint) -> np.ndarray:
    """If each chunk had the same share of every kind of layer."""
    shares = np.array(list(probe.kinds.values())) / len(probe.stage_layers)
    by_slot = shares @ footprint.state + footprint.held * (shares @ footprint.kept)
    return (footprint.floor.max(axis=0) + probe.by_stage(by_slot.T).sum(axis=-1).T).max(axis=0)
