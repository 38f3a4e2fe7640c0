"""Every kernel and collective that a stage runs in a step, for reports on traffic and on what the costs rest on."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..hardware.kernels import Kernel
from ..layout.axes import Axes, axes_of
from ..layout.layout import Layout
from ..layout.placement import place
from ..pipeline import timeline
from ..pipeline.shape import Piece, Pipeline
from ..workload.workload import Workload
from . import work
from .pieces import Pricer, replay_phase, sync_of, work_of
from .step import LayoutPrices, StepCosts, send_collective, vocabulary_collective

PieceCalls = tuple[list[tuple[Kernel, float]], list[Kernel]]  # in each micro-batch, with counts; and once a step


def piece_calls(workload: Workload, pipeline: Pipeline, axes: Axes, piece: Piece) -> PieceCalls:
    placement = place(axes, pipeline.pp, workload.gpu.gpus_per_node)
    runs = Counter((work.FORWARD, work.INPUT_GRADIENT, work.WEIGHT_GRADIENT, replay_phase(piece, axes.recompute)))
    calls = work_of(workload, pipeline, piece, axes, placement).calls
    each = [(kernel, count * runs[phase]) for phase, _, kernel, count in calls if phase in runs]
    sync = sync_of(workload, piece, axes, placement, pipeline.pp > 1)
    each += [(copy, 1.0) for copy in sync.copies if copy.bytes]
    each += [(transfer.collective, 1.0) for transfer in sync.transfers if transfer.when in ("forward", "backward")]
    once: list[Kernel] = [transfer.collective for transfer in sync.transfers if transfer.when in ("reduce", "gather")]
    return each, [*once, sync.optimizer] if sync.optimizer.bytes else once


def pipeline_calls(
    pricer: Pricer, pipeline: Pipeline, axes: Axes, slots: np.ndarray
) -> Iterator[tuple[Kernel, np.ndarray]]:
    """Transfers between stages, each with how many of it every stage sends in a step."""
    if pipeline.pp == 1:
        return
    counts = timeline.micro_batches_by_slot(pipeline, axes.micro_batches(pricer.workload.train.global_batch_size))
    for link in range(2):
        sends = (slots[:, timeline.SEND_S : timeline.SEND_LINK] > 0) & (
            slots[:, timeline.SEND_LINK : timeline.SYNC_S] == link
        )
        if sends.any():
            yield send_collective(pricer, axes, link + 1), (sends.sum(axis=1) * counts).reshape(pipeline.pp, -1).sum(1)
    if pipeline.shares_vocabulary_across_stages:
        placement = place(axes, pipeline.pp, pricer.workload.gpu.gpus_per_node)
        ends = np.zeros(pipeline.pp)
        ends[[0, -1]] = 1
        yield vocabulary_collective(pricer, axes, pipeline.pp, placement), ends


def job_kernels(workload: Workload, layout: Layout) -> list[Kernel]:
    """The distinct kernels and collectives that an estimate of this layout prices."""
    pipeline, axes, pricer = workload.pipeline_of(layout), axes_of(layout), Pricer(workload)
    kernels: list[Kernel] = []
    for piece in pipeline.pieces:
        each, once = piece_calls(workload, pipeline, axes, piece)
        kernels += [*(kernel for kernel, _ in each), *once]
    slots = StepCosts(LayoutPrices(pricer), pipeline, [axes]).durations(slice(1)).slots[0]
    kernels += [kernel for kernel, _ in pipeline_calls(pricer, pipeline, axes, slots)]
    return list(dict.fromkeys(kernels))
