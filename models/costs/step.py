"""The durations of one optimizer step, for any number of layouts that share a pipeline.

The timeline and the lower bound both read them from here.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base.arithmetic import SCALARS, ceil_div
from ..base.errors import InputError
from ..hardware.kernels import Collective
from ..layout.axes import Axes
from ..layout.placement import Placement, place
from ..memory.parameters import vocabulary_rows
from ..pipeline import timeline
from ..pipeline.shape import NO_SLOT, Pipeline
from ..pipeline.timeline import Timeline
from .pieces import PieceCost, Pricer
from .rows import RowCache

MAX_TIMELINE_PASSES = 2**22  # chunks times micro-batches: some 100 times those of the largest published runs
COST: Any = PieceCost(*range(len(PieceCost._fields)))  # column numbers, by name

# How much communication takes time. Each level includes those before it.
Communication = Literal["none", "layers", "pipeline", "all"]


class StepDurations(NamedTuple):
    """Each array's first axis is the layout."""

    slots: np.ndarray  # by slot, the timeline's columns
    late_sync_s: np.ndarray  # by stage: gradient sync that follows the last backward
    update_s: np.ndarray  # by stage: the optimizer, and any gather of the new weights that nothing hides


class _Links(NamedTuple):
    """By layout."""

    domain: np.ndarray
    sync_link: np.ndarray
    send_scaleup_s: np.ndarray
    send_scaleout_s: np.ndarray
    vocabulary_sync_s: np.ndarray


def send_collective(pricer: Pricer, axes: Axes, nodes: int) -> Collective:
    """One micro-batch's activations, or their gradients, from a stage to the next."""
    workload = pricer.workload
    tokens = axes.micro_batch_size * ceil_div(workload.train.seq_len, axes.cp)
    if axes.sequence_parallel or workload.framework.scatters_sends:
        tokens = ceil_div(tokens, axes.tp)
    return Collective("send_recv", tokens * workload.model.hidden_size * workload.style.element_bytes, 2, nodes)


def vocabulary_collective(pricer: Pricer, axes: Axes, pp: int, placement: Placement) -> Collective:
    """The sum of the embedding's gradients over the first and last stages."""
    workload = pricer.workload
    size = (
        vocabulary_rows(workload, axes.tp) * workload.model.hidden_size * workload.state(axes.zero, True).reduce_bytes
    )
    return Collective("all_reduce", size, 2, 2 if axes.stage_gpus * pp > placement.domain else 1)


class LayoutPrices:
    """Remembers the costs of layouts across pipelines, which mostly share them."""

    def __init__(self, pricer: Pricer):
        self.pricer = pricer
        self._placements: dict[tuple[int, tuple[int, ...]], Placement] = {}
        self._group_rows, self._send_rows = RowCache(), RowCache()

    def of(self, pipeline: Pipeline, layouts: Sequence[Axes]) -> tuple[_Links, np.ndarray]:
        """The links by layout, and the costs by layout, piece and PieceCost's field."""
        pp, placed = pipeline.pp, [self._placement(axes, pipeline.pp) for axes in layouts]
        domain, sync_link, vocabulary_s = self._group_rows.gather(
            pp, [(axes[:7],) for axes in layouts], lambda axes: self._groups(Axes.sharding(axes), pp)
        ).T
        send_s = self._send_rows.gather(
            pp > 1,
            [(axes[1:3], axes[7:9]) for axes in layouts],
            lambda tp_cp, rest: self._sends_s(Axes._make((1, *tp_cp, 1, 1, 0, 1, *rest, 0))) if pp > 1 else [0, 0],
        ).T
        links = _Links(domain, sync_link, send_s[0], send_s[1], vocabulary_s)
        situations = self.pricer.workload.situations(pipeline, layouts, placed)
        return links, self.pricer.piece_costs(pipeline.pieces, pp, layouts, placed, situations)

    def _placement(self, axes: Axes, pp: int) -> Placement:
        key = pp, axes[:7]
        if key not in self._placements:
            self._placements[key] = place(axes, pp, self.pricer.workload.gpu.gpus_per_node)
        return self._placements[key]

    def _groups(self, axes: Axes, pp: int) -> list[float]:
        pricer, placement = self.pricer, self._placement(axes, pp)
        vocabulary_s = pricer.collective_s(vocabulary_collective(pricer, axes, pp, placement)) if pp > 1 else 0
        return [placement.domain, max(group.link for group in placement[5:]), vocabulary_s]

    def _sends_s(self, axes: Axes) -> list[float]:
        pricer, constants = self.pricer, self.pricer.workload.constants
        return [
            pricer.collective_s(send_collective(pricer, axes, nodes)) * constants.pipeline_send_slowdown
            + pricer.slowdowns.host * constants.collective_launch_s
            for nodes in (1, 2)
        ]


class StepCosts:
    def __init__(self, prices: LayoutPrices, pipeline: Pipeline, layouts: Sequence[Axes]):
        self.workload = workload = prices.pricer.workload
        self.pipeline, self.layouts = pipeline, layouts
        self.micro_batches = np.array([axes.micro_batches(workload.train.global_batch_size) for axes in layouts])
        self.links, self.pieces = prices.of(pipeline, layouts)  # pieces: layout, piece, PieceCost's field
        self.stage_gpus = np.array([axes.stage_gpus for axes in layouts])
        self.overhead_s = (
            workload.constants.step_overhead_s * prices.pricer.slowdowns.host * (self.stage_gpus * pipeline.pp > 1)
        )
        self.staggered = pipeline.schedule.staggers_steps and workload.framework.staggers_steps

    def durations(self, rows: slice, communication: Communication = "all") -> StepDurations:
        pipeline, constants = self.pipeline, self.workload.constants
        costs = pipeline.piece_counts @ self.pieces[rows]
        slots = np.zeros((*costs.shape[:2], timeline.COLUMNS))
        slots[..., : timeline.SEND_S] = costs[..., : timeline.SEND_S]
        if communication == "none":
            slots[..., :2] = costs[..., [COST.forward_alone_s, COST.input_gradient_alone_s]]
            slots[..., timeline.LINK_USE_S : timeline.SEND_S] = 0
        if communication in ("pipeline", "all") and pipeline.pp > 1:
            self._add_sends(slots, rows)
        by_stage = (len(costs), pipeline.pp, pipeline.slots_per_stage)
        update_s = costs[..., COST.optimizer_s].reshape(by_stage).sum(axis=2)
        late_sync_s = np.zeros_like(update_s)
        if communication != "all":
            return StepDurations(slots, late_sync_s, update_s)

        reduce_s, gather_s = costs[..., COST.reduce_s], costs[..., COST.gather_s].reshape(by_stage)
        late_sync_s += self.overhead_s[rows, None]
        if pipeline.shares_vocabulary_across_stages:
            late_sync_s[:, [0, -1]] += self.links.vocabulary_sync_s[rows, None]
        if pipeline.schedule.copies > 1:
            reduce_s = reduce_s * pipeline.schedule.copies  # the two copies' gradients are summed as well
        if not self.workload.software.dp_overlap:
            return StepDurations(slots, late_sync_s + reduce_s.reshape(by_stage).sum(2), update_s + gather_s.sum(2))
        # The piece that backward reaches last is reduced with nothing left to hide it; likewise the first gather.
        last_reduce_s, first_gather_s = (
            self.pieces[rows][:, pipeline.first_pieces, column] for column in (COST.reduce_s, COST.gather_s)
        )
        slots[..., timeline.SYNC_S] = reduce_s
        slots[..., timeline.SYNC_TAIL_S] = np.minimum(last_reduce_s, reduce_s)
        slots[..., timeline.SYNC_LINK] = self.links.sync_link[rows, None]
        hideable_s = np.minimum(reduce_s + gather_s.reshape(reduce_s.shape), slots[..., : timeline.LINK_USE_S].sum(2))
        slots[..., timeline.CONTENTION_S] = (1 - constants.dp_overlap_efficiency) * hideable_s
        first_gather_s = np.minimum(first_gather_s.reshape(by_stage)[..., 0], gather_s[..., 0])
        slots[..., timeline.WEIGHTS_READY_S] = (gather_s.cumsum(2) - first_gather_s[..., None]).reshape(reduce_s.shape)
        update_s[:, 0] += first_gather_s[:, 0]
        return StepDurations(slots, late_sync_s, update_s)

    def simulate(
        self, index: int, communication: Communication = "all", record: bool = False
    ) -> tuple[float, Timeline, StepDurations]:
        """The step's time in seconds, with what it came from."""
        pipeline, micro_batches = self.pipeline, int(self.micro_batches[index])
        if micro_batches * len(pipeline.stage_layers) > MAX_TIMELINE_PASSES:
            raise InputError(
                f"{micro_batches:,} micro-batches through {len(pipeline.stage_layers):,} chunks is past the limit of "
                f"{MAX_TIMELINE_PASSES:,} passes a step",
                field="train.global_batch_size",
                fix="Use a smaller batch, or more dp, a larger micro_batch_size or fewer chunks.",
            )
        durations = self.durations(slice(index, index + 1), communication)
        round_size = self.workload.framework.round_size(SCALARS, micro_batches, pipeline.pp)
        result = timeline.simulate(pipeline, durations.slots[0], micro_batches, round_size, record)
        return float(self.finish(result.start_s[None], result.end_s[None], durations)[0]), result, durations

    def finish(self, start_s: np.ndarray, end_s: np.ndarray, durations: StepDurations) -> np.ndarray:
        """Step times, from when each stage's passes start and end. Clipping makes every stage wait for the last."""
        synced_s = end_s + durations.late_sync_s
        if self.staggered:
            return (synced_s - start_s + durations.update_s).max(axis=1)
        return synced_s.max(axis=1) + durations.update_s.max(axis=1)

    def _add_sends(self, slots: np.ndarray, rows: slice) -> None:
        pipeline, links = self.pipeline, _Links(*(column[rows, None, None] for column in self.links))
        own = np.arange(len(pipeline.neighbours))[:, None] // pipeline.slots_per_stage
        other = pipeline.neighbours // pipeline.slots_per_stage
        gpus = self.stage_gpus[rows, None, None]
        first_rank, last_rank = np.minimum(own, other) * gpus, (np.maximum(own, other) + 1) * gpus - 1
        crosses = first_rank // links.domain != last_rank // links.domain
        sends = (pipeline.neighbours != NO_SLOT) & (own != other)
        slots[..., timeline.SEND_S : timeline.SEND_LINK] = sends * np.where(
            crosses, links.send_scaleout_s, links.send_scaleup_s
        )
        slots[..., timeline.SEND_LINK : timeline.SYNC_S] = crosses
