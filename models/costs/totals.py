"""A step's traffic, HBM bytes and the basis of its costs, summed over the kernels that it runs."""

from typing import NamedTuple, get_args

import numpy as np

from ..hardware.kernels import Basis, Collective, Kernel
from ..hardware.rooflines import hbm_bytes, link_bytes
from ..jobs.results import Traffic
from ..layout.axes import Axes
from ..layout.placement import LINK_NAMES
from ..pipeline.shape import Pipeline
from ..pipeline.timeline import micro_batches_by_slot
from .pieces import Pricer
from .shapes import piece_calls, pipeline_calls

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
_COLUMNS = {name: column for column, name in enumerate((*_OPS, *LINK_NAMES, *get_args(Basis), "hbm"))}


class StepTotals(NamedTuple):
    traffic: Traffic
    hbm_bytes: float
    cost_basis: dict[str, float]


def step_totals(pricer: Pricer, pipeline: Pipeline, axes: Axes, slots: np.ndarray) -> StepTotals:
    workload = pricer.workload
    timing, gpu = workload.table.timing, workload.gpu

    def sums(calls: list[tuple[Kernel, float]]) -> list[float]:
        row = [0.0] * len(_COLUMNS)
        for kernel, count in calls:
            time_s, basis = timing(gpu, kernel)
            row[_COLUMNS[basis]] += count * time_s
            if isinstance(kernel, Collective):
                for link, size in zip(LINK_NAMES, link_bytes(kernel), strict=True):
                    row[_COLUMNS[link]] += count * size
                    row[_COLUMNS[kernel.op]] += count * size
            else:
                row[-1] += count * hbm_bytes(kernel)
        return row

    calls = [piece_calls(workload, pipeline, axes, piece) for piece in pipeline.pieces]
    each = pipeline.piece_counts @ np.array([sums(repeated) for repeated, _ in calls])
    once = pipeline.piece_counts @ np.array([sums([(kernel, 1.0) for kernel in single]) for _, single in calls])
    counts = micro_batches_by_slot(pipeline, axes.micro_batches(workload.train.global_batch_size))
    stages = (counts[:, None] * each + once).reshape(pipeline.pp, -1, len(_COLUMNS)).sum(axis=1)
    for kernel, sent in pipeline_calls(pricer, pipeline, axes, slots):
        stages += np.outer(sent, sums([(kernel, 1.0)]))

    busiest = stages[stages[:, : len(_OPS)].sum(axis=1).argmax()].tolist()
    total = stages.sum(axis=0).tolist()
    times_s = {basis: total[_COLUMNS[basis]] for basis in get_args(Basis)}
    return StepTotals(
        Traffic(
            by_collective={op: busiest[_COLUMNS[op]] for op in _OPS},
            by_link={link: busiest[_COLUMNS[link]] for link in LINK_NAMES},
        ),
        total[-1] * axes.stage_gpus,
        {basis: time_s / sum(times_s.values()) for basis, time_s in times_s.items()},
    )
