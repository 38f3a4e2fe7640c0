"""Every kernel and collective that each stage runs in a step, for reports on traffic and on what the costs rest on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..hardware.kernels import Kernel
from ..layout.layout import Layout
from ..layout.placement import place
from ..pipeline.timeline import SlotTimes
from ..workload.workload import Workload, situations
from .pieces import offloaded_bytes
from .step import StepCosts, layout_costs, send_collectives, vocabulary_collective
from .sync import sync_of, sync_work
from .work import section_calls, sections_of


class Calls(NamedTuple):
    kernels: list[tuple[Kernel, float]]  # each with its repeats
    runs: np.ndarray  # by stage: how often that list runs in a step
    to_host_bytes: float = 0  # that go with it


def step_calls(costs: StepCosts, slots: SlotTimes) -> Iterator[Calls]:
    """Of the first of the costs' layouts, whose durations `slots` are."""
    setup, pipeline, axes = costs.workload.setup, costs.pipeline, costs.layouts[0]
    (situation,) = situations(costs.workload, pipeline, [axes])
    placement = place(axes.mesh, axes.sharding, pipeline.pp, costs.workload.seating)
    micro_batches = costs.slot_runs(0)
    for piece, counts in zip(pipeline.pieces, pipeline.piece_counts.T, strict=True):
        policy = setup.policy(piece, axes.micro.recompute)
        replayed = setup.retention(piece.block, policy).replayed
        each = [
            (call.kernel, call.repeats * (2 if call.phase == "forward" and index in replayed else 1))
            for section in sections_of(piece.block, situation, setup.features(situation))
            for index, calls in section_calls(setup, section).items()
            for call in calls
        ]
        sync = sync_work(setup, sync_of(setup, piece, axes.mesh, axes.sharding, placement, pipeline.pp))
        each += [(copy, 1.0) for copy in sync.copies if copy.bytes]
        once: list[tuple[Kernel, float]] = []
        for when, collective, repeats, *_ in sync.transfers:
            (each if when in ("forward", "backward") else once).append((collective, repeats))
        once += [(sync.optimizer, 1.0)] * bool(sync.optimizer.bytes)
        for calls, count, exchanges in sync.matrices:
            once += [*((kernel, count * repeats) for kernel, repeats in calls), *exchanges]
        to_host_bytes = offloaded_bytes(setup, piece, policy, situation) + sync.host.outward_bytes
        yield Calls(each, pipeline.by_stage(counts * micro_batches).sum(axis=-1), to_host_bytes)
        yield Calls(once, pipeline.by_stage(counts).sum(axis=-1), sync.host.update_bytes[0])
    if pipeline.pp == 1:
        return
    for link, send in enumerate(send_collectives(setup, axes.mesh, axes.micro)):
        if (sends := (slots.send_s > 0) & (slots.send_link == link)).any():
            yield Calls([(send, 1.0)], pipeline.by_stage(sends.sum(axis=0) * micro_batches).sum(axis=-1))
    if pipeline.shares_vocabulary_across_stages:
        ends = np.isin(np.arange(pipeline.pp), (0, pipeline.pp - 1))
        yield Calls([(vocabulary_collective(setup, axes.mesh, axes.sharding, placement.ends), 1.0)], ends)


def job_kernels(workload: Workload, layout: Layout) -> list[Kernel]:
    """The distinct kernels and collectives that an estimate of this layout prices."""
    costs = layout_costs(workload, layout)
    calls = step_calls(costs, costs.durations(slice(1)).slots.of_layout(0))
    return list(dict.fromkeys(kernel for some in calls for kernel, _ in some.kernels))
