"""The levelled split of many layouts at once: stages of equal work as far as memory lets them, in chunks of like size.

It is what a layout is judged by before CP-SAT is asked for a better one.
"""

from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import ceil_div
from ....models.costs.bound import lower_bound
from ....models.costs.step import StepCosts
from ....models.pipeline.shape import Pipeline
from .footprints import Footprint
from .probe import Probe
from .recipes import Recomputing
from .relaxed import Room


class Splits(NamedTuple):
    sizes: np.ndarray  # by layout and chunk
    recomputed: np.ndarray  # by layout and slot


class Leveller:
    """`costs` are of the probe, and `start` is the balanced split."""

    def __init__(self, costs: StepCosts, probe: Probe, start: Pipeline, recomputing: Recomputing, movable: bool):
        self.costs, self._probe, self._recomputing = costs, probe, recomputing
        self._movable = movable and probe.schedule.copies == 1 and len(start.stage_layers) > 1
        self._running = np.array(list(probe.running.values()))
        self.balanced = self._with_recomputed(np.tile(start.stage_layers, (len(costs.layouts), 1)), 0)
        work_s = costs.pieces.pass_s.sum(axis=0) + costs.pieces.weight_gradient_s
        # Layers are dealt as if all were the mean common one. The others stay where the balanced split has them.
        self._shares = np.array([count * (kind in probe.common) for kind, count in probe.kinds.items()], dtype=float)
        self._shares /= self._shares.sum()
        self._balanced_kinds = self._kinds(Splits(*(each[:1] for each in self.balanced)))[0][:, 0]
        kind_s = work_s[probe.rows_of(probe.kinds)]
        self._layer_s = self._shares @ kind_s
        self._ends = (probe.piece_counts @ work_s + self._unlike(kind_s)).T / self._layer_s[:, None]  # in layers
        self._replay = np.zeros_like(self._layer_s)
        if recomputing is not Recomputing.NONE:
            self._replay = np.maximum(self._shares @ work_s[probe.rows_of(probe.kinds, True)] / self._layer_s - 1, 0)

    def levelled(self, room: Room | None) -> tuple[Splits, np.ndarray]:
        """Also whether each could fit."""
        probe, total, layouts = self._probe, len(self._probe.blocks.layers), len(self._layer_s)
        most = min(total * probe.schedule.copies, 2 * ceil_div(total * probe.schedule.copies, probe.pp) + 2)
        if not self._movable:
            most = int(probe.by_stage(self.balanced.sizes[0, probe.chunk_of_slot]).sum(axis=-1).max())
        layers = np.arange(most + 1)
        needed = self._least_recomputed(room, layers) if room else np.zeros((layouts, probe.pp, most + 1))
        sizes = self._deal(needed, layers) if self._movable else self.balanced.sizes
        by_stage = probe.by_stage(sizes[:, probe.chunk_of_slot]).sum(axis=-1)
        recomputed = np.take_along_axis(needed, np.minimum(by_stage, most)[..., None], axis=-1)[..., 0]
        fits = (recomputed <= by_stage).all(axis=1)
        return self._with_recomputed(sizes, np.minimum(recomputed, by_stage).astype(np.int64)), fits

    def bound_s(self, splits: Splits) -> np.ndarray:
        probe, (kept, recomputed) = self._probe, self._kinds(splits)
        counts = np.tile(probe.piece_counts.T, (len(splits.sizes), 1, 1))
        counts[:, probe.rows_of(probe.kinds)] = kept.swapaxes(0, 1)
        if self._recomputing is not Recomputing.NONE:
            counts[:, probe.rows_of(probe.kinds, True)] = recomputed.swapaxes(0, 1)
        return lower_bound(_Dealt(self.costs, counts)).step_s

    def peak_bytes(self, splits: Splits, footprint: Footprint) -> np.ndarray:
        """By the footprint, and so never too many."""
        (kept, recomputed), held = self._kinds(splits), footprint.held.T
        state = (kept + recomputed) * footprint.state[..., None]
        saved = held * (kept * footprint.kept[..., None] + recomputed * footprint.kept_recomputed[..., None])
        present = self._probe.by_stage(kept + recomputed).sum(axis=-1) > 0
        floor = (footprint.floor.swapaxes(1, 2) * present).max(axis=0)
        return (floor + self._probe.by_stage((state + saved).sum(axis=0)).sum(axis=-1)).max(axis=1)

    def _deal(self, needed: np.ndarray, layers: np.ndarray) -> np.ndarray:
        """Each layer goes to the stage that would end soonest with it, and there to the chunk with the least work."""
        probe, total, layouts = self._probe, len(self._probe.blocks.layers), len(self._layer_s)
        inner, ends = probe.by_stage(probe.inner_slots), probe.by_stage(self._ends)
        ramp = np.arange(probe.pp) * total / len(probe.stage_layers) / self.costs.micro_batches[:, None]
        replay = self._replay[:, None, None] * np.minimum(needed, layers)
        work = (ends.sum(axis=-1) + ramp)[..., None] + layers + replay + total * (needed > layers)
        work = np.where(layers <= inner.sum(axis=-1)[:, None], -1, work)[..., 1:].reshape(layouts, -1)
        stages = np.argpartition(work, total - 1)[:, :total] // (len(layers) - 1)
        by_stage = (stages[..., None] == np.arange(probe.pp)).sum(axis=1)
        # Of equal chunks the later gets the layer, as it holds fewer micro-batches.
        width = probe.slots_per_stage
        loads = ends + inner - np.arange(width) * 1e-6
        spare, lightest = (by_stage - inner.sum(axis=-1))[..., None], np.sort(loads, axis=-1)
        level = ((spare + lightest.cumsum(axis=-1)) / np.arange(1, width + 1)).min(axis=-1, keepdims=True)
        wanted = np.maximum(level - loads, 0)
        whole = np.floor(wanted)
        places = np.argsort(np.argsort(whole - wanted, axis=-1), axis=-1)
        by_slot = (inner + whole + (places < spare - whole.sum(axis=-1, keepdims=True))).reshape(layouts, -1)
        return by_slot[:, probe.routes[0]].astype(np.int64)

    def _least_recomputed(self, room: Room, layers: np.ndarray) -> np.ndarray:
        """By layout, stage and its number of layers. More than that number where it cannot fit."""
        probe, shares, (floor, state, kept, kept_recomputed, held) = self._probe, self._shares, room.footprint
        unlike = probe.by_stage((self._unlike(state) + held * self._unlike(kept)).T).sum(axis=-1)
        spare = room.limit_bytes[:, None] - floor[shares > 0].max(axis=0).T - unlike
        held, (rounds, extra) = probe.by_stage(held.T), np.divmod(layers, probe.slots_per_stage)
        of_later = (held[..., ::-1].cumsum(axis=-1) - held[..., ::-1])[..., extra]
        in_flight = rounds * held.sum(axis=-1, keepdims=True) + of_later
        size = layers * (shares @ state)[:, None, None] + in_flight * (shares @ kept)[:, None, None]
        excess = np.maximum(size - spare[..., None], 0) * (layers > 0)
        saved = held.mean(axis=-1) * (shares @ (kept - kept_recomputed))[:, None]
        return np.ceil(excess / np.maximum(saved, 1)[..., None])

    def _unlike(self, by_kind: np.ndarray) -> np.ndarray:
        """By slot and layout: what the rare layers of the balanced split have beyond the mean common one."""
        rare = self._balanced_kinds * (self._shares == 0)[:, None]
        return rare.T @ (by_kind - self._shares @ by_kind)

    def _with_recomputed(self, sizes: np.ndarray, by_stage: np.ndarray | int) -> Splits:
        probe, width = self._probe, self._probe.slots_per_stage
        counts = np.broadcast_to(by_stage, (len(sizes), probe.pp))[..., None]
        depths = (counts + width - 1 - np.arange(width)) // width
        if self._recomputing is Recomputing.ALIKE:
            depths = np.broadcast_to(np.maximum(depths.max(axis=(1, 2), keepdims=True), 1), depths.shape)
        depths = depths.reshape(len(sizes), -1) * (self._recomputing is not Recomputing.NONE)
        return Splits(sizes, np.minimum(depths, sizes[:, probe.chunk_of_slot]))

    def _kinds(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """The layers that are kept, and those that are recomputed: by kind, layout and slot."""
        chunks = self._probe.chunk_of_slot
        end = splits.sizes.cumsum(axis=1)[:, chunks]
        begin = end - splits.sizes[:, chunks]
        first, middle, last = (self._running[:, edge] for edge in (begin, begin + splits.recomputed, end))
        return last - middle, middle - first


class _Dealt(StepCosts):
    """A probe's costs, with pieces of its own for each layout."""

    def __init__(self, costs: StepCosts, counts: np.ndarray):
        """`counts` are by layout, piece and slot."""
        vars(self).update(vars(costs))
        self._counts = counts

    def by_slot(self, by_piece: np.ndarray, rows: slice) -> np.ndarray:
        own = by_piece[..., rows]
        summed = own.reshape(-1, *own.shape[-2:]).transpose(2, 0, 1) @ self._counts[rows]
        return summed.swapaxes(0, 1).reshape(*own.shape[:-2], *summed.shape[::2])
