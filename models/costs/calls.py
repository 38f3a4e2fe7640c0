"""Every kernel and collective that each stage runs in a step, for reports on traffic and on what the costs rest on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..hardware.kernels import Kernel
from ..layout.layout import Layout
from ..layout.placement import place
from ..pipeline.timeline import SlotTimes, micro_batches_by_slot
from ..workload.workload import Workload, situations
from .step import StepCosts, layout_costs, send_collectives, vocabulary_collective
from .sync import sync_of, sync_work
from .work import section_calls, sections_of


class Calls(NamedTuple):
    kernels: list[tuple[Kernel, float]]  # each with its repeats
    runs: np.ndarray  # by stage: how often that list runs in a step


def step_calls(costs: StepCosts, slots: SlotTimes) -> Iterator[Calls]:
    """Of the first of the costs' layouts, whose durations `slots` are."""
    setup, pipeline, axes = costs.workload.setup, costs.pipeline, costs.layouts[0]
    (situation,) = situations(costs.workload, pipeline, [axes])
    placement = place(axes.mesh, axes.sharding, pipeline.pp, setup.gpu.gpus_per_node)
    micro_batches = micro_batches_by_slot(pipeline, costs.micro_batches[0])
    for piece, counts in zip(pipeline.pieces, pipeline.piece_counts.T, strict=True):
        replayed = setup.retention(piece.block, setup.policy(piece, axes.micro.recompute)).replayed
        each = [
            (call.kernel, call.repeats * (2 if call.phase == "forward" and index in replayed else 1))
            for section in sections_of(piece.block, situation, setup.features(situation))
            for index, calls in section_calls(setup, section).items()
            for call in calls
        ]
        sync = sync_work(setup, sync_of(piece, axes.mesh, axes.sharding, placement, pipeline.pp > 1))
        each += [(copy, 1.0) for copy in sync.copies if copy.bytes]
        once: list[tuple[Kernel, float]] = []
        for when, collective, _ in sync.transfers:
            (each if when in ("forward", "backward") else once).append((collective, 1.0))
        once += [(sync.optimizer, 1.0)] * bool(sync.optimizer.bytes)
        yield Calls(each, pipeline.by_stage(counts * micro_batches).sum(axis=-1))
        yield Calls(once, pipeline.by_stage(counts).sum(axis=-1))
    if pipeline.pp == 1:
        return
    for link, send in enumerate(send_collectives(setup, axes.mesh, axes.micro)):
        if (sends := (slots.send_s > 0) & (slots.send_link == link)).any():
            yield Calls([(send, 1.0)], pipeline.by_stage(sends.sum(axis=0) * micro_batches).sum(axis=-1))
    if pipeline.shares_vocabulary_across_stages:
        ends = np.isin(np.arange(pipeline.pp), (0, pipeline.pp - 1))
        yield Calls([(vocabulary_collective(setup, axes.mesh, axes.sharding, pipeline.pp), 1.0)], ends)


def job_kernels(workload: Workload, layout: Layout) -> list[Kernel]:
    """The distinct kernels and collectives that an estimate of this layout prices."""
    costs = layout_costs(workload, layout)
    calls = step_calls(costs, costs.durations(slice(1)).slots.of_layout(0))
    return list(dict.fromkeys(kernel for kernels, _ in calls for kernel, _ in kernels))
