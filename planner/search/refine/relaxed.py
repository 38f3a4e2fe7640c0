"""A lower bound on a layout's step under any split and any recomputed layers, for many layouts at once.

Every stage does its passes one after another. Unless its steps are staggered or its backward is split, it also waits
for the first micro-batch to reach it, and for its last gradient to reach the first stage. Layers are whole, and a stage
takes no more of them than its memory holds.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import ceil_div
from ....models.costs.bound import ROUNDING, lower_bound
from ....models.costs.step import StepCosts
from ....models.pipeline.shape import DOWN, UP
from ....models.pipeline.timeline import micro_batches_by_slot
from .footprints import Footprint
from .probe import Probe

RAMP_GUESSES = (1.0, 0.25)  # of a micro-batch's way through the model: how far above the bound so far to look


class Room(NamedTuple):
    footprint: Footprint
    limit_bytes: np.ndarray  # by layout


class Relaxation:
    """`costs` are of a probe. Arrays are by layout, then by stage, then by the stage's number of common layers."""

    def __init__(self, costs: StepCosts, probe: Probe, alike: bool):
        """With `alike`, every chunk that has a layer recomputes one."""
        self._probe, schedule, pieces, pp = probe, probe.schedule, costs.pieces, probe.pp
        durations = costs.durations(slice(None))
        self.slots = slots = durations.slots
        self._counts = counts = micro_batches_by_slot(probe, costs.flush_micro_batches) * costs.flushes[:, None]
        self._runs = runs = counts.min(axis=1)
        stalls = slots.send_s * schedule.blocking_sends
        self._ends_s = probe.by_stage(counts * (slots.work_s + stalls.sum(axis=0))).sum(axis=-1)

        work_s = pieces.pass_s.sum(axis=0) + pieces.weight_gradient_s
        kept_s = work_s[probe.rows_of(probe.kinds)]
        self._recomputes = any(probe.recompute_layers)
        extra_s = work_s[probe.rows_of(probe.kinds, True)] - kept_s if self._recomputes else 0 * kept_s
        kept_s, extra_s = kept_s + np.minimum(extra_s, 0), np.maximum(extra_s, 0)
        kinds, amounts = list(probe.kinds), np.array(list(probe.kinds.values()))
        self._common = probe.common_kinds
        self._layer_s, self._extra_s = kept_s[self._common].min(axis=0), extra_s[self._common].min(axis=0)
        self._quickest_s = kept_s.min(axis=0)
        inner = probe.by_stage(probe.inner_slots).sum(axis=-1)
        self._least_extra_s = alike * inner * (runs * extra_s.min(axis=0))[:, None]

        whole = copy(costs)
        whole.pipeline = probe.loaded
        loaded = whole.durations(slice(None))
        self.update_s = loaded.update_s.mean(axis=1)
        if not costs.staggered:
            self.update_s = np.maximum(self.update_s, durations.update_s.max(axis=1))
        hideable_s = np.minimum(pieces.reduce_s + pieces.gather_s, work_s)[probe.rows_of(probe.kinds)]
        share = (1 - costs.workload.constants.dp_overlap_efficiency) * costs.workload.stack.dp_overlap * (runs > 0)
        self.contention_s = share * np.minimum(hideable_s, kept_s)  # by kind
        self._after_s = self.update_s * (not costs.staggered)

        self._ramps = not (schedule.splits_backward or costs.staggered)
        self._ramp_s, self._first_layers_s = np.zeros_like(self._ends_s), np.zeros_like(self._ends_s)
        self.tail_s = durations.late_sync_s[:, 0] + slots.sync_tail_s[:, 0]
        if self._ramps:
            firsts = slice(None, None, probe.slots_per_stage)
            hop_s = (slots.work_s + slots.send_s.sum(axis=0))[:, firsts]
            self._ramp_s = hop_s.cumsum(axis=1) - hop_s + (slots.send_s - stalls)[UP][:, firsts] + self.tail_s[:, None]
            leading = [kinds.index(kind) for kind in probe.blocks.layers[: max(pp - 2, 0)]]
            self._first_layers_s[:, 2:] = kept_s[leading].cumsum(axis=0).T  # only the first chunk may have none

        self.model_s = amounts @ kept_s
        layers_s = (costs.micro_batches * self.model_s + amounts @ self.contention_s) / pp
        self.even_s = layers_s + (self._ends_s + self._least_extra_s).mean(axis=1)
        spread_s = self.even_s + (self._ramp_s + self._first_layers_s).mean(axis=1) + self.update_s
        if self._ramps:
            there_and_back_s = self.model_s + (slots.work_s + slots.send_s.sum(axis=0)).sum(axis=1)
            spread_s = np.maximum(spread_s, costs.flushes * there_and_back_s + self.tail_s + self.update_s)
        offloads, self._copy_s = costs.workload.stack.offload.activations, None
        if offloads and not self._recomputes:
            # A stage's reloads begin once it has offloaded its warm-up, but for the last of that.
            warmup = probe.by_stage(np.minimum([slot.warmup for slot in probe.in_flight], counts)).min(axis=-1)
            whole_rounds = self._ramps & (costs.flushes == 1) & (costs.micro_batches % pp == 0)
            copies = runs[:, None] + np.maximum(warmup - 1, 0) * whole_rounds[:, None]
            self._copy_s = pieces.offload_s[DOWN][probe.rows_of(probe.kinds), :, None, None] * copies[..., None]
        self.free_s = np.maximum(spread_s, self._whole_layers(None)) * ROUNDING
        self.linked_s = self.free_s  # also with the time of offloaded activations, which more recompute may shorten
        if offloads and not self._recomputes:
            link_s = (counts * loaded.slots.offload_s).sum(axis=-1).max(axis=0) / pp
            self.linked_s = np.maximum(self.free_s, (link_s + self._after_s) * ROUNDING)
        if pp == 1 and not self._recomputes:
            self.linked_s = np.maximum(self.linked_s, lower_bound(whole).step_s)
        self.free_s = self.free_s if offloads else self.linked_s

    def within(self, room: Room) -> np.ndarray:
        """Infinite where no split fits."""
        return np.maximum(self.linked_s, self._whole_layers(room) * ROUNDING)

    def features(self, bound_s: np.ndarray) -> dict[str, np.ndarray]:
        probe, slots = self._probe, self.slots
        send_s = probe.by_stage(self._counts * (slots.send_s[DOWN] + slots.send_s[UP])).sum(axis=-1).max(axis=1)
        bubble_s = self.model_s * (probe.pp - 1) / len(probe.chunk_of_slot) * self._ramps
        return {
            "sends": np.minimum(send_s / bound_s, 1),
            "sync": self.contention_s.max(axis=0) * len(probe.blocks.layers) / probe.pp / bound_s,
            "idle": 1 - self.even_s / bound_s,
            "bubble": np.minimum(bubble_s / bound_s, 1),
            "squeeze": 1 - self.linked_s / bound_s,
        }

    def _whole_layers(self, room: Room | None) -> np.ndarray:
        """Rare layers are either left out, or counted and taken to be wherever they could help a stage."""
        probe = self._probe
        time_s = self._placing(room, probe.placed, np.zeros(probe.pp))
        if (every := len(probe.blocks.layers)) > probe.placed and probe.schedule.copies == 1 and probe.pp > 1:
            time_s = np.maximum(time_s, self._placing(room, every, probe.most_rare))
        return time_s

    def _placing(self, room: Room | None, placed: int, most_rare: np.ndarray) -> np.ndarray:
        """The time by which the stages could have taken that many layers between them."""
        probe, runs = self._probe, self._runs[:, None, None]
        most = min(placed, 2 * ceil_div(placed, probe.pp) + 2)
        layers = np.arange(1, most + 1)
        rare = np.minimum(layers, most_rare[:, None])
        each_s = runs * self._layer_s[:, None, None] + self.contention_s[self._common].min(axis=0)[:, None, None]
        extra_s = self._least_extra_s[..., None]
        if room:
            recomputed = self._least_recomputed(room, layers, rare)
            memory_s = runs * self._extra_s[:, None, None] * np.maximum(np.minimum(recomputed, layers) - rare, 0)
            extra_s = np.where(recomputed > layers, np.inf, np.maximum(extra_s, memory_s))
        own_s = (self._ends_s + self._ramp_s)[..., None] + (layers - rare) * each_s + extra_s
        own_s = own_s + rare * runs * self._quickest_s[:, None, None]
        link_s: np.ndarray | float = 0.0
        if room and self._copy_s is not None:
            link_s = (layers - rare) * self._copy_s[self._common].min(axis=0) + rare * self._copy_s.min(axis=0)

        def soonest(times_s: np.ndarray) -> np.ndarray:
            """The last column stands for any more layers, too."""
            times_s = np.maximum(times_s, link_s)
            flat = times_s.reshape(len(times_s), -1)
            return np.minimum(np.partition(flat, placed - 1)[:, placed - 1], times_s[..., -1].min(axis=1))

        first_s = self._first_layers_s[..., None]
        time_s = soonest(own_s + first_s)
        if self._ramps and probe.vpp == 1 and probe.pp > 1:
            # Within a guessed time, the later stages hold only so many layers. The rest lie on a stage's ramp.
            for guess in RAMP_GUESSES:
                guess_s = time_s + guess * self.model_s
                able = (own_s + first_s <= guess_s[:, None, None]).sum(axis=-1)
                able = np.where(able == most, placed, able)
                before = placed - layers - (able.sum(axis=1, keepdims=True) - able.cumsum(axis=1))[..., None]
                times_s = own_s + np.maximum(first_s, (before - most_rare.max()) * self._layer_s[:, None, None])
                # A stage's time may now fall with its layers, so each count stands for the quickest from it on.
                times_s[..., -1] = (own_s + first_s)[..., -1] if most < placed else times_s[..., -1]
                times_s = np.minimum.accumulate(times_s[..., ::-1], axis=-1)[..., ::-1]
                time_s = np.maximum(time_s, np.minimum(soonest(times_s), guess_s))
        return np.maximum(time_s, (self._ends_s + self._ramp_s).max(axis=1)) + self._after_s

    def _least_recomputed(self, room: Room, layers: np.ndarray, rare: np.ndarray) -> np.ndarray:
        """Of a stage's layers, for it to fit. More than it has where it cannot."""
        probe, common, (floor, state, kept, kept_recomputed, held) = self._probe, self._common, room.footprint
        held = probe.by_stage(held.T)
        fewest = held.min(axis=-1)
        # Each inner chunk has a layer. Any other may be where the fewest micro-batches are in flight.
        beyond = ((held - fewest[..., None]) * probe.by_stage(probe.inner_slots)).sum(axis=-1)
        floor = np.where(layers > rare, floor[common].min(axis=0).T[..., None], floor.min(axis=0).T[..., None])

        def excess(kept: np.ndarray) -> np.ndarray:
            each = (state[..., None] + fewest * kept[..., None])[..., None]
            size = (layers - rare) * each[common].min(axis=0) + rare * each.min(axis=0)
            return size + floor + (beyond * kept.min(axis=0)[:, None] - room.limit_bytes[:, None])[..., None]

        if not self._recomputes:
            return np.where(excess(kept) > 0, np.inf, 0)
        saved = np.maximum((kept - kept_recomputed).max(axis=0), 1)[:, None] * held.max(axis=-1)
        least = np.minimum(np.ceil(np.maximum(excess(kept), 0) / saved[..., None]), layers)
        return np.where(excess(np.minimum(kept, kept_recomputed)) > 0, np.inf, least)
