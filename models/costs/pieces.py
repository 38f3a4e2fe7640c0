"""What each piece costs in any number of layouts: its passes and its sync together, limited by the host."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..frameworks.stack import Situation
from ..hardware.kernels import Collective, Stream, outermost_link
from ..layout.axes import Axes, Mesh, Sharding
from ..layout.placement import place
from ..pipeline.shape import DOWN, UP, Piece, Pipeline
from ..workload.workload import Workload, situations
from .passes import Pass, PassTime, exposed_s, pass_times
from .rows import Rows
from .slowdowns import Slowdowns
from .sync import Sync, sync_of, sync_work
from .work import sections_of

HOST_LIMIT_SHARPNESS = 4  # the host's launches are uneven, so they begin to show before their mean rate falls behind
EXPOSED_AXES = ("tp", "cp", "ep", "dp")


class PieceCosts(NamedTuple):
    """The last two axes of each array are the piece and the layout. Up to `reduce_s`, for one micro-batch."""

    pass_s: np.ndarray  # by way; UP is the input gradient, with any recompute
    weight_gradient_s: np.ndarray
    link_use_s: np.ndarray  # by way and link
    alone_s: np.ndarray  # by way: the pass, if communication took no time
    exposed_by_axis_s: np.ndarray  # by EXPOSED_AXES, in both passes
    exposed_by_link_s: np.ndarray
    memory_bound_s: np.ndarray
    reduce_s: np.ndarray
    gather_s: np.ndarray
    optimizer_s: np.ndarray


class _StepSync(NamedTuple):
    reduce_s: float
    gather_s: float
    optimizer_s: float


class Pricer:
    """Applies a workload's constants and site factors, and remembers the results across pipelines."""

    def __init__(self, workload: Workload):
        self.workload, self.slowdowns = workload, Slowdowns(workload)
        self._pass_times, self._sync_times = cache(partial(pass_times, self.slowdowns)), cache(self._time_sync)
        self._pass_rows = cache(lambda pieces: Rows[Situation](partial(self._pass_row, pieces)))
        self._sync_rows = cache(
            lambda pieces, pp: Rows[tuple[Mesh[int], Sharding[int]]](partial(self._sync_row, pieces, pp))
        )

    def collective_s(self, collective: Collective) -> float:
        return self.workload.setup.benchmark_s(collective) * self.slowdowns.link(collective.nodes)

    def piece_costs(self, pipeline: Pipeline, layouts: Sequence[Axes[int]]) -> PieceCosts:
        """Until the end, arrays are by way, piece and layout; some by link or axis before that."""
        constants = self.workload.constants
        times, link_s = self._pass_rows(pipeline.pieces).gather(situations(self.workload, pipeline, layouts))
        sharded = ((axes.mesh, axes.sharding) for axes in layouts)
        copy_s, sharded_s, once_s, (num_gpus, tp, cp, job_link) = self._sync_rows(pipeline.pieces, pipeline.pp).gather(
            sharded
        )
        passes = PassTime(*times)

        compute_s = passes.compute_s + copy_s
        straggling_s = constants.straggling_per_doubling * np.log2(num_gpus) * compute_s
        lockstep_s = constants.lockstep_per_doubling * np.log2(tp * cp) * compute_s
        collectives_s, all_sharded_s = passes.tp_s + passes.cp_s + passes.ep_s, sharded_s.sum(axis=0)
        hides = constants.dp_overlap_efficiency * self.workload.stack.dp_overlap
        fsdp_s = exposed_s(all_sharded_s, compute_s + collectives_s, hides)
        tp_s, cp_s = passes.tp_s + lockstep_s * (tp > 1), passes.cp_s + lockstep_s * (tp == 1)
        by_axis_s = np.array([tp_s, cp_s, passes.ep_s, fsdp_s + straggling_s])
        by_link_s = link_s * _ratio(collectives_s, link_s.sum(axis=0)) + sharded_s * _ratio(fsdp_s, all_sharded_s)
        by_link_s += straggling_s * (np.arange(len(link_s))[:, None, None, None] == job_link)

        wait_s = by_axis_s.sum(axis=0)
        alone_s, total_s = (_host_limited(busy_s, passes.host_s) for busy_s in (compute_s, compute_s + wait_s))
        showing = _ratio(total_s - alone_s, wait_s)  # a host that lags hides part of every wait
        return PieceCosts(
            pass_s=total_s - passes.weight_gradient_s,
            weight_gradient_s=passes.weight_gradient_s[UP].copy(),
            link_use_s=(link_s + sharded_s).swapaxes(0, 1),
            alone_s=alone_s - passes.weight_gradient_s,
            exposed_by_axis_s=(by_axis_s * showing).sum(axis=1),
            exposed_by_link_s=(by_link_s * showing).sum(axis=1),
            memory_bound_s=(passes.memory_bound_s + copy_s).sum(axis=0),
            **dict(zip(_StepSync._fields, once_s, strict=True)),
        )

    def _pass_row(self, pieces: tuple[Piece, ...], situation: Situation) -> list[Any]:
        setup = self.workload.setup
        features, by_piece = setup.features(situation), []
        for piece in pieces:
            sections = sections_of(piece.block, situation, features)
            policy = setup.policy(piece, situation.micro.recompute)
            ep_overlap = features.ep_overlap and piece.block.routes is not None
            by_piece.append(
                self._pass_times(Pass(sections, policy, features.tp_overlap, ep_overlap, features.cuda_graphs))
            )
        return list(zip(*by_piece, strict=True))

    def _sync_row(self, pieces: tuple[Piece, ...], pp: int, key: tuple[Mesh[int], Sharding[int]]) -> list[Any]:
        mesh, sharding = key
        placement = place(mesh, sharding, pp, self.workload.gpu.gpus_per_node)
        by_piece = [self._sync_times(sync_of(piece, mesh, sharding, placement, pp > 1)) for piece in pieces]
        return [*zip(*by_piece, strict=True), (placement.job.ranks, mesh.tp, mesh.cp, placement.job.link)]

    def _time_sync(self, sync: Sync) -> tuple[list[float], list[list[float]], _StepSync]:
        """In each micro-batch, copies by way and transfers by way and link; then what happens once a step."""
        work, once_s = sync_work(self.workload.setup, sync), {"reduce": 0.0, "gather": 0.0}
        sharded_s = [[0.0] * len(self.slowdowns.fabric) for _ in (DOWN, UP)]
        for when, collective, time_s in work.transfers:
            time_s *= self.slowdowns.link(collective.nodes)
            if when in once_s:
                once_s[when] += time_s
            else:
                sharded_s[DOWN if when == "forward" else UP][outermost_link(collective.nodes)] += time_s
        copy_s = [self._stream_s(copy) * self.workload.constants.parameter_copy_slowdown for copy in work.copies]
        return copy_s, sharded_s, _StepSync(once_s["reduce"], once_s["gather"], self._stream_s(work.optimizer))

    def _stream_s(self, stream: Stream) -> float:
        return self.workload.setup.benchmark_s(stream) * self.slowdowns.memory_bound if stream.bytes else 0.0


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / (whole + (whole == 0))


def _host_limited(device_s: np.ndarray, host_s: np.ndarray) -> np.ndarray:
    return (device_s**HOST_LIMIT_SHARPNESS + host_s**HOST_LIMIT_SHARPNESS) ** (1 / HOST_LIMIT_SHARPNESS)
