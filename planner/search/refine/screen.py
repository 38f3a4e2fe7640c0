"""A first look at a recipe's rows, for all shapes at once: their work spread evenly, and the layers that fit."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ....models.costs.bound import ROUNDING
from ....models.costs.pieces import EXPOSED_CAUSES
from ....models.costs.step import StepCosts
from .footprints import Footprints
from .grid import Grid
from .probe import Probe
from .recipes import Recipe, Recomputing

MEMORY_SLACK = 1.02  # a stage's odd layers go to the chunks that hold the fewest micro-batches
RECOMPUTED_SHARES = np.array([0, 0.125, 0.25, 0.375, 0.5, 0.75, 1])  # of a stage's layers
SURE_SHARE = 0.8  # of a time that the mean stage takes, what the slowest stage of a levelled split is sure to take


class Spread(NamedTuple):
    """By row, in seconds of a step."""

    even_s: np.ndarray  # the mean stage's passes and update
    update_s: np.ndarray
    link_s: np.ndarray  # the mean stage's offloaded activations and update
    context_s: np.ndarray  # the part of `even_s` that waits for cp
    layer_s: np.ndarray  # of the quickest common layer
    replay_s: np.ndarray  # what recomputing it adds


class Squeeze(NamedTuple):
    """By row. Infinite where the stages cannot hold the layers."""

    any_split_s: np.ndarray  # a bound on the step
    levelled_s: np.ndarray  # the same, in chunks of like size
    size_bytes: np.ndarray  # of the first stage, with its share of the layers


def spread(grid: Grid, recipe: Recipe, rows: np.ndarray) -> Spread:
    """Shapes that price their pieces alike are priced together."""
    setup, groups = recipe.software.space.workload.setup, defaultdict[object, list[tuple[int, np.ndarray]]](list)
    for number, own in grid.by_shape(rows):
        shape = grid.shapes[number]
        overlaps = (setup.overlaps_experts(shape, whole) for whole in (False, True))
        groups[shape.pp, shape.schedule.folded, shape.schedule.copies, *overlaps].append((number, own))
    times_s = np.empty((len(Spread._fields), len(rows)))
    for group in groups.values():
        probe, own = grid.probe(group[0][0], recipe.recomputing), np.concatenate([own for _, own in group])
        _, firsts, index = np.unique(grid.base_of[rows[own]], return_index=True, return_inverse=True)
        costs = StepCosts(recipe.software.prices, probe.loaded, grid.layouts(rows[own[firsts]], recipe.mode))
        times_s[:, own] = np.array(_spread(costs, probe))[:, index]
    return Spread(*times_s)


def _spread(costs: StepCosts, probe: Probe) -> Spread:
    pieces, counts, copies = costs.pieces, probe.loaded.piece_counts.sum(axis=0), probe.schedule.copies
    work_s, runs = pieces.pass_s.sum(axis=0) + pieces.weight_gradient_s, costs.micro_batches // copies
    update_s = costs.update_s().mean(axis=1)
    layer_s, recomputes = work_s[probe.rows_of(probe.common)], any(probe.recompute_layers)
    replay_s = work_s[probe.rows_of(probe.common, recomputes)] - layer_s
    return Spread(
        (runs * (counts @ work_s) / probe.pp + update_s) * ROUNDING,
        update_s * (not costs.staggered),
        runs * (counts @ pieces.offload_s).max(axis=0) / probe.pp * (not recomputes) * ROUNDING,
        runs * (counts @ pieces.exposed_by_cause_s[EXPOSED_CAUSES.index("cp")]) / probe.pp,
        runs * layer_s.min(axis=0) * ROUNDING,
        runs * np.maximum(replay_s.min(axis=0), 0),
    )


def squeeze(
    grid: Grid, recipe: Recipe, footprints: Footprints, rows: np.ndarray, times: Spread, promise_s: np.ndarray
) -> Squeeze:
    """`promise_s` is what each row comes to with all the memory that it wants."""
    result, limit_bytes = np.empty((len(Squeeze._fields), len(rows))), grid.space.memory_limit_bytes
    for shape, own in grid.by_shape(rows):
        probe = grid.probe(shape, recipe.recomputing)
        floor, state, kept, kept_recomputed, held = footprints.of(recipe, probe, rows[own])
        common, held = probe.common_kinds, probe.by_stage(held.T)
        floor, state, mean_held = floor[common].min(axis=0).T, state[common, :, None], held.mean(axis=-1)
        shares = RECOMPUTED_SHARES[1:] if recipe.recomputing is not Recomputing.NONE else np.zeros(1)
        saved = np.maximum(kept - kept_recomputed, 0)[common, :, None]
        kept = kept[common, :, None] - shares[:, None, None, None] * saved
        each = np.concatenate([state + held.min(axis=-1) * kept[-1:], state + mean_held * kept]).min(axis=1)
        limits = np.array([1, *[MEMORY_SLACK] * len(shares)])[:, None, None] * limit_bytes
        layers = _fullest_stage(np.maximum(limits - floor, 0) // np.maximum(each, 1), probe.placed)
        time_s = layers * times.layer_s[own] + times.update_s[own]
        least_shares = RECOMPUTED_SHARES[: len(shares), None] * probe.placed
        if recipe.recomputing is Recomputing.ALIKE:
            least_shares = np.maximum(least_shares, probe.inner_slots.sum() - (len(probe.blocks.layers) - probe.placed))
        replayed_s = promise_s[own] + SURE_SHARE * least_shares / probe.pp * times.replay_s[own]
        size_bytes = floor[:, 0] + probe.placed / probe.pp * each[-1, :, 0]
        result[:, own] = time_s[0], np.maximum(time_s[1:], replayed_s).min(axis=0), size_bytes
    return Squeeze(*result)


def _fullest_stage(room: np.ndarray, layers: int) -> np.ndarray:
    """The fewest layers that it can have, given how many each stage has room for on the last axis."""
    room = np.sort(room, axis=-1)
    before, left = room.cumsum(axis=-1) - room, np.arange(room.shape[-1], 0, -1)
    return np.where(room.sum(axis=-1) >= layers, np.ceil(((layers - before) / left).max(axis=-1)), np.inf)
