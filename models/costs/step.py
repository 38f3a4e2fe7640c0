"""The durations of one optimizer step, for any number of layouts that share a pipeline.

The timeline and the lower bound both read them from here.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from ..base.arithmetic import SCALARS, ceil_div
from ..base.errors import InputError
from ..hardware.kernels import Collective
from ..layout.axes import Axes, Mesh, MicroBatch, Sharding, axes_of
from ..layout.layout import Layout
from ..layout.placement import Group, pair_across_pods, place
from ..memory.parameters import vocabulary_rows
from ..pipeline import timeline
from ..pipeline.shape import NO_SLOT, Pipeline
from ..pipeline.timeline import SlotTimes, Timeline
from ..workload.setup import Setup
from ..workload.workload import Workload
from .pieces import Pricer
from .rows import Rows

MAX_TIMELINE_PASSES = 2**22  # chunks times micro-batches: some 100 times those of the largest published runs

# How much communication takes time. Each level includes those before it. With "none" a rank has only itself to wait
# for, with its offloaded activations; only with "all" does it share its host's processors.
Communication = Literal["bare", "none", "layers", "pipeline", "sync", "all"]
_LEVEL = {name: level for level, name in enumerate(get_args(Communication))}


class StepDurations(NamedTuple):
    slots: SlotTimes
    late_sync_s: np.ndarray  # by layout and stage: gradient sync that follows the last backward
    update_s: np.ndarray  # likewise: the optimizer, and any gather of the new weights that nothing hides


def send_collectives(setup: Setup, mesh: Mesh[int], micro: MicroBatch[int]) -> list[Collective]:
    """By link: one micro-batch's activations, or their gradients, from a stage to the next."""
    tokens = micro.micro_batch_size * ceil_div(setup.seq_len, mesh.cp)
    if micro.sequence_parallel or setup.framework.scatters_sends:
        tokens = ceil_div(tokens, mesh.tp)
    size = tokens * setup.model.streams * setup.model.hidden_size * setup.stack.style.element_bytes
    return [Collective("send_recv", size, 2, nodes) for nodes in (1, 2)]


def vocabulary_collective(setup: Setup, mesh: Mesh[int], sharding: Sharding[int], ends: Group) -> Collective:
    """The sum of the embedding's gradients over the first and last stages."""
    size = vocabulary_rows(setup, mesh.tp) * setup.model.hidden_size * setup.state(sharding.zero, True).reduce_bytes
    return ends.collective("all_reduce", size)


class LayoutPrices:
    """Remembers a workload's prices across pipelines, which mostly share them."""

    def __init__(self, workload: Workload, sites: Mapping[str, np.ndarray] | None = None):
        self.workload, self.pricer = workload, Pricer(workload, sites)
        count = self.pricer.sites
        self.groups = cache(lambda pp: Rows[tuple[Mesh[int], Sharding[int]]](partial(self._group_row, pp), count))
        self.sends = Rows(self._send_row, count)

    def _group_row(self, pp: int, key: tuple[Mesh[int], Sharding[int]]) -> tuple[float, ...]:
        mesh, sharding = key
        placement = place(mesh, sharding, pp, self.workload.seating)
        summed = vocabulary_collective(self.workload.setup, *key, placement.ends) if pp > 1 else None
        summed_s = self.pricer.collective_s(summed) if summed else 0.0
        return mesh.stage_gpus, placement.sync_link, summed_s, *placement.stages

    def _send_row(self, key: tuple[Mesh[int], MicroBatch[int], float]) -> list[list[float]]:
        """By link, and then between pods, at the key's share of their uplinks."""
        pricer, constants = self.pricer, self.workload.constants
        launch_s = pricer.slowdowns.host * constants.collective_launch_s
        sends = send_collectives(self.workload.setup, *key[:2])
        if self.workload.seating.has_narrow_uplinks:
            sends.append(pair_across_pods(key[2]).collective("send_recv", sends[0].size_bytes))
        return [[pricer.collective_s(send) * constants.pipeline_send_slowdown + launch_s for send in sends]]


class StepCosts:
    def __init__(self, prices: LayoutPrices, pipeline: Pipeline, layouts: Sequence[Axes[int]]):
        self.workload = workload = prices.workload
        self.pipeline, self.layouts = pipeline, layouts
        self.micro_batches = np.array([axes.micro_batches(workload.train.global_batch_size) for axes in layouts])
        # Of one flush. Where the stated number does not divide the step's, no launch rule lets the layout through.
        self.flush_micro_batches = np.gcd(self.micro_batches, workload.stack.pipeline_micro_batches or 0)
        self.flushes = self.micro_batches // np.maximum(self.flush_micro_batches, 1)
        self.pieces = prices.pricer.piece_costs(pipeline, layouts)
        groups = prices.groups(pipeline.pp).gather((axes.mesh, axes.sharding) for axes in layouts)
        self.stage_gpus, self.sync_link, self.vocabulary_sync_s, *self._stages, uplink_share = groups
        if pipeline.pp > 1:
            sends = zip(layouts, uplink_share.tolist(), strict=True)
            (self.send_s,) = prices.sends.gather((axes.mesh, axes.micro, share) for axes, share in sends)
        host_s = workload.constants.step_overhead_s * prices.pricer.slowdowns.host
        self.agreement_s = host_s * (self.stage_gpus * pipeline.pp > 1)
        self.staggered = pipeline.schedule.staggers_steps and workload.framework.staggers_steps

    def slot_runs(self, index: int) -> np.ndarray:
        """By slot: the micro-batches of a whole step."""
        return timeline.micro_batches_by_slot(self.pipeline, self.flush_micro_batches[index]) * self.flushes[index]

    def by_slot(self, by_piece: np.ndarray, rows: slice) -> np.ndarray:
        """One of `pieces`, summed so that its last axes are the layout and the slot."""
        return by_piece[..., rows].swapaxes(-1, -2) @ self.pipeline.piece_counts.T

    def durations(self, rows: slice, communication: Communication = "all") -> StepDurations:
        pipeline, pieces, level = self.pipeline, self.pieces, _LEVEL[communication]
        alone = level < _LEVEL["layers"]
        offloads = self.workload.stack.offload.activations and level >= _LEVEL["none"]
        pass_s = self.by_slot(pieces.alone_s if alone else pieces.pass_s, rows)
        link_use_s = self.by_slot(pieces.link_use_s, rows)
        nothing = np.zeros(pass_s.shape[1:])
        slots = SlotTimes(
            pass_s,
            self.by_slot(pieces.weight_gradient_s, rows),
            link_use_s * (not alone),
            *self._sends(rows, pass_s.shape, level >= _LEVEL["pipeline"] and pipeline.pp > 1),
            sync_s=nothing,
            sync_tail_s=nothing,
            sync_link=nothing.astype(np.int64),
            contention_s=nothing,
            weights_ready_s=nothing,
            offload_s=self.by_slot(pieces.offload_s, rows) if offloads else np.zeros(pass_s.shape),
        )
        update_s = self._update_s(rows, level)
        durations = StepDurations(slots, np.zeros_like(update_s), update_s)
        return self._with_sync(durations, rows) if level >= _LEVEL["sync"] else durations

    def simulate(
        self, index: int, communication: Communication = "all", record: bool = False
    ) -> tuple[float, Timeline, StepDurations]:
        """The step's time in seconds, with what it came from."""
        durations = self.durations(slice(index, index + 1), communication)
        result = self._timeline(index, durations.slots.of_layout(0), record)
        return float(self.finish(result.start_s[None], result.end_s[None], durations)[0]), result, durations

    def step_times_s(self, communication: Communication = "all") -> np.ndarray:
        """Of every layout, each from its own timeline."""
        durations = self.durations(slice(None), communication)
        runs = [self._timeline(index, durations.slots.of_layout(index)) for index in range(len(self.layouts))]
        return self.finish(np.array([run.start_s for run in runs]), np.array([run.end_s for run in runs]), durations)

    def _timeline(self, index: int, slots: SlotTimes, record: bool = False) -> Timeline:
        pipeline, micro_batches = self.pipeline, int(self.micro_batches[index])
        if micro_batches * len(pipeline.stage_layers) > MAX_TIMELINE_PASSES:
            raise InputError(
                f"{micro_batches:,} micro-batches through {len(pipeline.stage_layers):,} chunks is past the limit of "
                f"{MAX_TIMELINE_PASSES:,} passes a step",
                field="train.global_batch_size",
                fix="Use a smaller batch, or more dp, a larger micro_batch_size or fewer chunks.",
            )
        each, flushes = int(self.flush_micro_batches[index]), int(self.flushes[index])
        round_size = self.workload.framework.round_size(SCALARS, each, pipeline.pp)
        return timeline.simulate(pipeline, slots, each, round_size, record, flushes)

    def finish(self, start_s: np.ndarray, end_s: np.ndarray, durations: StepDurations) -> np.ndarray:
        """Step times, from when each stage's passes start and end. Clipping makes every stage wait for the last."""
        synced_s = end_s + durations.late_sync_s
        if self.staggered:
            return (synced_s - start_s + durations.update_s).max(axis=1)
        return synced_s.max(axis=1) + durations.update_s.max(axis=1)

    def update_s(self) -> np.ndarray:
        """By layout and stage: the optimizer's step, without any gather of the new weights."""
        return self._update_s(slice(None), _LEVEL["all"])

    def _update_s(self, rows: slice, level: int) -> np.ndarray:
        pipeline, pieces, stack = self.pipeline, self.pieces, self.workload.stack

        def stage_sum(by_piece: np.ndarray) -> np.ndarray:
            return pipeline.by_stage(self.by_slot(by_piece, rows)).sum(axis=-1)

        update_s = stage_sum(pieces.optimizer_s)
        if stack.optimizer.name == "muon":  # however many ranks share the matrices, one must do all of the longest
            held = pipeline.by_stage(pipeline.piece_counts.T).sum(axis=-1) > 0
            longest_s = (pieces.longest_matrix_s[:, rows, None] * held[:, None]).max(axis=0)
            update_s += np.maximum(longest_s - stage_sum(pieces.matrices_s), 0)
        if level >= _LEVEL["sync"] and pieces.awaited_sync_s.any():
            update_s += stage_sum(pieces.awaited_sync_s)
        if stack.offload.optimizer and level == _LEVEL["all"]:
            sharing = np.minimum(self.stage_gpus[rows, None] * pipeline.pp, self.workload.gpu.host_gpus)
            update_s += (sharing - 1) * stage_sum(pieces.cpu_adam_s)
        return update_s

    def _with_sync(self, durations: StepDurations, rows: slice) -> StepDurations:
        pipeline, pieces, (slots, late_sync_s, update_s) = self.pipeline, self.pieces, durations
        # With two copies of the model, their gradients are summed as well.
        reduce_s = self.by_slot(pieces.reduce_s, rows) * pipeline.schedule.copies
        gather_s = self.by_slot(pieces.gather_s, rows)
        late_sync_s += self.agreement_s[rows, None]
        if pipeline.shares_vocabulary_across_stages:
            late_sync_s[:, [0, -1]] += self.vocabulary_sync_s[rows, None]
        if not self.workload.stack.dp_overlap:
            stage_reduce_s, stage_gather_s = (pipeline.by_stage(time_s).sum(axis=-1) for time_s in (reduce_s, gather_s))
            return StepDurations(slots, late_sync_s + stage_reduce_s, update_s + stage_gather_s)
        # The piece that backward reaches last is reduced with nothing left to hide it; likewise the first gather.
        last_reduce_s, first_gather_s = (
            time_s[pipeline.first_pieces, rows].T for time_s in (pieces.reduce_s, pieces.gather_s)
        )
        first_gather_s = pipeline.by_stage(np.minimum(first_gather_s, gather_s))[..., :1]
        update_s[:, 0] += first_gather_s[:, 0, 0]
        hideable_s = np.minimum(reduce_s + gather_s, slots.work_s)
        contention = np.broadcast_to(1 - self.workload.constants.dp_overlap_efficiency, len(self.layouts))[rows, None]
        slots = slots._replace(
            sync_s=reduce_s,
            sync_tail_s=np.minimum(last_reduce_s, reduce_s),
            sync_link=slots.sync_link + self.sync_link[rows, None],
            contention_s=contention * hideable_s,
            weights_ready_s=(pipeline.by_stage(gather_s).cumsum(axis=-1) - first_gather_s).reshape(gather_s.shape),
        )
        return StepDurations(slots, late_sync_s, update_s)

    def _sends(self, rows: slice, shape: tuple[int, ...], take_time: bool) -> tuple[np.ndarray, np.ndarray]:
        """Their times and links, by way, layout and slot."""
        if not take_time:
            return np.zeros(shape), np.zeros(shape, dtype=np.int64)
        pipeline, (gpus, node_edges, pod_edges) = self.pipeline, (each[rows, None] for each in self._stages)
        neighbours = pipeline.neighbours[:, None, :]
        own, other = np.arange(shape[-1]) // pipeline.slots_per_stage, neighbours // pipeline.slots_per_stage
        first_rank, last_rank = np.minimum(own, other) * gpus, (np.maximum(own, other) + 1) * gpus - 1
        level = link = (first_rank // node_edges != last_rank // node_edges).astype(np.int64)
        if self.workload.seating.has_narrow_uplinks:
            level = link + (first_rank // pod_edges != last_rank // pod_edges)
        return np.choose(level, self.send_s[:, rows, None]) * ((neighbours != NO_SLOT) & (own != other)), link


def layout_costs(workload: Workload, layout: Layout) -> StepCosts:
    return StepCosts(LayoutPrices(workload.seated_as(layout)), workload.setup.pipeline_of(layout), [axes_of(layout)])


def costs_at_sites(workload: Workload, layout: Layout, sites: Mapping[str, np.ndarray]) -> StepCosts:
    """As of one layout for each site. `sites` has the values of each site factor."""
    prices = LayoutPrices(workload.seated_as(layout), sites)
    return StepCosts(prices, workload.setup.pipeline_of(layout), [axes_of(layout)] * prices.pricer.sites)
