"""A block's forward and backward pass inside a training step: its benchmark times, slowed and overlapped."""

from collections import defaultdict
from functools import reduce
from typing import Generic, NamedTuple, TypeVar, get_args

import numpy as np

from ..base.values import CudaGraphs, Dispatcher
from ..graph.mixing import Mixing
from ..graph.policy import KEEP_ALL, REPLAY_ALL, Policy
from ..hardware.kernels import outermost_link
from ..workload.routing import expert_load
from .lister import Axis
from .rows import greater, lesser, ratio
from .slowdowns import DISPATCH, Slowdowns
from .work import Section, Tally, replay_tally, section_tallies

Seconds = TypeVar("Seconds", float, np.ndarray)

_AXES: tuple[str, ...] = get_args(Axis)
_FOLLOWS_EXPERT_LOAD = frozenset({"expert_matmul", "fp8_expert_matmul", "routing", "ep", "etp"})


class Pass(NamedTuple):
    """All that a block's pass times depend on."""

    sections: tuple[Section, ...]
    policy: Policy
    tp_overlap: bool
    ep_overlap: bool
    cuda_graphs: CudaGraphs
    dispatcher: Dispatcher


class PassTime(NamedTuple, Generic[Seconds]):
    compute_s: Seconds
    host_s: Seconds
    tp_s: Seconds  # exposed, as are the next two
    cp_s: Seconds
    ep_s: Seconds
    memory_bound_s: Seconds  # part of compute_s, as is the next
    weight_gradient_s: Seconds


def pass_times(slowdowns: Slowdowns, of: Pass) -> tuple[list[PassTime[float]], list[list[float]]]:
    """By way: the pass's time, and how long it keeps each link busy."""
    setup, constants, (block, _, split) = slowdowns.workload.setup, slowdowns.workload.constants, of.sections[-1]
    work = [section_tallies(setup, section) for section in of.sections]
    load = expert_load(slowdowns.workload, split.groups.ep.ranks)  # every rank waits for the one with the most rows
    fully_replayed = of.policy == REPLAY_ALL
    routes_again = (of.policy.checkpoints and of.policy.spares != "regions") or "moe" in of.policy.regions
    graphs = "none" if fully_replayed and of.cuda_graphs == "partial" else of.cuda_graphs
    host_share = slowdowns.host_share(graphs, block.is_layer)
    # Recurrent and sparse mixers wait for their collectives, whatever dense attention does.
    mixes = any(isinstance(op.work, Mixing) for op in setup.graph(block).ops)
    rings = of.sections[0].split.cp_kind == "ring" and not mixes
    ep_hides = of.ep_overlap and slowdowns.ep_overlap_efficiency(of.dispatcher)
    forward_stall_s, backward_stall_s = slowdowns.moe_stalls_s(block.routes, split.groups.ep.ranks)

    def slowed_s(tallies: list[Tally]) -> dict[str, float]:
        kernel_s: dict[str, float] = defaultdict(float)
        for tally in tallies:
            for kind, time_s in tally.kernel_s.items():
                kernel_s[kind] += time_s * slowdowns.kernels[kind] * (load if kind in _FOLLOWS_EXPERT_LOAD else 1)
        return kernel_s

    def priced(tallies: list[Tally], stall_s: float, weight_gradient_s: float) -> tuple[PassTime[float], list[float]]:
        kernel_s, axis_s = slowed_s(tallies), dict.fromkeys(_AXES, 0.0)
        link_s, ep_link_s, launches, collectives = [0.0] * len(slowdowns.fabric), [0.0] * len(slowdowns.fabric), 0, 0.0
        for tally in tallies:
            launches, collectives = launches + tally.launches, collectives + tally.collectives
            for (axis, nodes, rails), time_s in tally.collective_s.items():
                time_s *= slowdowns.link(nodes, rails) * (load if axis in _FOLLOWS_EXPERT_LOAD else 1)
                time_s /= DISPATCH[of.dispatcher].of_nccl_rate if axis == "ep" else 1
                axis_s[axis] += time_s
                link_s[outermost_link(nodes)] += time_s
                ep_link_s[outermost_link(nodes)] += time_s * (axis == "ep")
        if split.deduplicates_dispatch:  # the hop within a node is pipelined with the one between nodes
            axis_s["ep"] = reduce(greater, ep_link_s)
        skew = 1 + ratio(constants.rank_skew_s * collectives, sum(link_s))
        compute_s, matmul_s = sum(kernel_s.values()), kernel_s["matmul"] + kernel_s["fp8_matmul"]
        tp_s = exposed_s(skew * axis_s["tp"], matmul_s, slowdowns.tp_overlap_efficiency * of.tp_overlap)
        steps = sum(tally.tp_steps for tally in tallies) if of.tp_overlap else 0  # each a GEMM and a transfer
        time = PassTime(
            compute_s + host_share * stall_s,
            host_share * slowdowns.host_s(launches, collectives, 2 * steps),
            tp_s + exposed_s(skew * axis_s["hidden_tp"], matmul_s / 2, constants.dp_overlap_efficiency),
            exposed_s(skew * axis_s["cp"], kernel_s["attention"], constants.cp_overlap_efficiency * rings),
            exposed_s(skew * (axis_s["ep"] + axis_s["etp"]), compute_s, ep_hides),
            kernel_s["stream"] + kernel_s["timed_stream"] + kernel_s["routing"],
            weight_gradient_s,
        )
        return time, link_s

    weight_gradient = [tallies["weight_gradient"] for tallies in work]
    replay = [replay_tally(setup, section, of.policy) for section in of.sections if of.policy != KEEP_ALL]
    forward, forward_links = priced([tallies["forward"] for tallies in work], forward_stall_s, 0.0)
    backward, backward_links = priced(
        [*replay, *(tallies["input_gradient"] for tallies in work), *weight_gradient],
        backward_stall_s + forward_stall_s * routes_again,
        sum(slowed_s(weight_gradient).values()),
    )
    return [forward, backward], [forward_links, backward_links]


def exposed_s(transfer_s: Seconds, cover_s: Seconds, efficiency: float) -> Seconds:
    """What overlap fails to hide includes the processors and bandwidth that the transfer takes from compute."""
    return transfer_s - efficiency * lesser(transfer_s, cover_s)
