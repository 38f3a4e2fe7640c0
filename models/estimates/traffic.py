"""A step's traffic, HBM bytes and the basis of its costs, summed over the kernels that it runs."""

from typing import NamedTuple, get_args

import numpy as np

from ..costs.calls import step_calls
from ..costs.step import StepCosts
from ..hardware.collectives import link_bytes
from ..hardware.fabric import HOST_LINK, fabric_of
from ..hardware.kernels import Basis, Collective
from ..hardware.rooflines import hbm_bytes
from ..jobs.results import Traffic
from ..pipeline.timeline import SlotTimes

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")


class StepTotals(NamedTuple):
    traffic: Traffic
    hbm_bytes: float
    cost_basis: dict[str, float]


def step_totals(costs: StepCosts, slots: SlotTimes) -> StepTotals:
    gpu, timing = costs.workload.gpu, costs.workload.setup.table.timing
    links = [level.name for level in fabric_of(gpu)]
    names, rows, runs = (*_OPS, *links, *get_args(Basis), "hbm", HOST_LINK), [], []
    for calls in step_calls(costs, slots):
        sums = dict.fromkeys(names, 0.0) | {HOST_LINK: calls.to_host_bytes}
        for kernel, repeats in calls.kernels:
            time_s, basis = timing(gpu, kernel)
            sums[basis] += repeats * time_s
            if isinstance(kernel, Collective):
                for link, size in zip(links, link_bytes(kernel), strict=True):
                    sums[link] += repeats * size
                    sums[kernel.op] += repeats * size
            else:
                sums["hbm"] += repeats * hbm_bytes(kernel)
        rows.append(list(sums.values()))
        runs.append(calls.runs)
    by_stage = dict(zip(names, np.array(rows).T @ np.array(runs), strict=True))
    busiest = int(np.argmax(sum(by_stage[op] for op in _OPS)))
    times_s = {basis: float(by_stage[basis].sum()) for basis in get_args(Basis)}
    to_host = {HOST_LINK: by_stage[HOST_LINK].max()} if by_stage[HOST_LINK].any() else {}
    return StepTotals(
        Traffic(
            by_collective={op: by_stage[op][busiest] for op in _OPS},
            by_link={link: by_stage[link][busiest] for link in links} | to_host,
        ),
        float(by_stage["hbm"].sum() * costs.stage_gpus[0]),
        {basis: time_s / sum(times_s.values()) for basis, time_s in times_s.items()},
    )
