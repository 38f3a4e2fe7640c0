"""What each piece costs in any number of layouts: its passes and its sync together, limited by the host."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Generic, NamedTuple

import numpy as np

from ..base.arithmetic import SCALARS
from ..frameworks.stack import Situation
from ..graph.policy import Policy
from ..graph.tensors import Tokens
from ..hardware.fabric import host_copy_s
from ..hardware.kernels import Collective, Stream, outermost_link
from ..layout.axes import Axes, Mesh, Sharding
from ..layout.placement import place
from ..pipeline.shape import DOWN, UP, Piece, Pipeline
from ..workload.setup import Setup
from ..workload.workload import Workload, situations
from .muon import LAUNCHES_PER_MATRIX
from .passes import Pass, PassTime, Seconds, exposed_s, pass_times
from .rows import Rows, greater, ratio
from .slowdowns import Slowdowns
from .sync import Sync, SyncWork, sync_of, sync_work
from .work import sections_of

HOST_LIMIT_SHARPNESS = 4  # the host's launches are uneven, so they begin to show before their mean rate falls behind
AWAITED_UPDATE_S = 350e-6  # the device idles while bitsandbytes prepares the next tensor: set from one run
EXPOSED_CAUSES = ("tp", "cp", "ep", "dp", "stragglers")


class PieceCosts(NamedTuple):
    """The last two axes of each array are the piece and the layout. Up to `reduce_s`, for one micro-batch."""

    pass_s: np.ndarray  # by way; UP is the input gradient, with any recompute
    weight_gradient_s: np.ndarray
    link_use_s: np.ndarray  # by way and link
    alone_s: np.ndarray  # by way: the pass, if communication took no time
    exposed_by_cause_s: np.ndarray  # by EXPOSED_CAUSES, in both passes
    exposed_by_link_s: np.ndarray
    memory_bound_s: np.ndarray
    offload_s: np.ndarray  # by way: how long the host's link takes over the activations
    reduce_s: np.ndarray
    gather_s: np.ndarray
    optimizer_s: np.ndarray  # with the next two
    cpu_adam_s: np.ndarray  # if the rank had its host to itself
    matrices_s: np.ndarray  # Muon's iterations, on the mean rank
    longest_matrix_s: np.ndarray
    awaited_sync_s: np.ndarray  # once a step, with nothing beside it: Muon's exchanges among them


class _StepSync(NamedTuple):
    reduce_s: float
    gather_s: float
    optimizer_s: float
    cpu_adam_s: float
    matrices_s: float
    longest_matrix_s: float
    awaited_sync_s: float


class _PassSync(NamedTuple, Generic[Seconds]):
    """What the parameters add to one pass."""

    copy_s: Seconds
    hooks_s: Seconds  # on the host
    host_link_s: Seconds  # in its busier direction
    inward_s: Seconds


class Pricer:
    """Applies a workload's constants and site factors, and remembers the results across pipelines."""

    def __init__(self, workload: Workload, sites: Mapping[str, np.ndarray] | None = None):
        self.workload, self.slowdowns = workload, Slowdowns(workload, sites)
        self.sites = len(next(iter(sites.values()))) if sites else 0
        self._pass_times, self._sync_times = cache(partial(pass_times, self.slowdowns)), cache(self._time_sync)
        self._pass_rows = cache(lambda pieces: Rows[Situation](partial(self._pass_row, pieces), self.sites))
        self._sync_rows = cache(
            lambda pieces, pp: Rows[tuple[Mesh[int], Sharding[int]]](partial(self._sync_row, pieces, pp), self.sites)
        )
        self._lent: dict[Hashable, Any] = {}  # rows that the borrowers share, by all that those depend on

    def borrow_from(self, other: "Pricer") -> None:
        """Shares the prices that switches, recomputed modules and offload leave alone. `other` is of the same job."""
        own, theirs = self.workload.stack, other.workload.stack
        if own.style._replace(loss=theirs.style.loss) != theirs.style:
            return
        # Where the optimizer lies changes no pass, and a switch no sync.
        by_passes = own._replace(offload=own.offload.model_copy(update={"optimizer": 0.0}), searched=frozenset())
        self._pass_rows = other._lent.setdefault(by_passes, self._pass_rows)
        by_sync = own.style, own.offload.optimizer, own.offload.weights, own.dp_overlap
        self._sync_rows = other._lent.setdefault(by_sync, self._sync_rows)
        of_loss, shared = self._pass_times, other._pass_times
        self._pass_times = shared
        if own.style != theirs.style:
            self._pass_times = cache(lambda of: (of_loss if of.sections[0].block.role == "head" else shared)(of))

    def collective_s(self, collective: Collective) -> float:
        return self.workload.setup.benchmark_s(collective) * self.slowdowns.link(collective.nodes, collective.rails)

    def piece_costs(self, pipeline: Pipeline, layouts: Sequence[Axes[int]]) -> PieceCosts:
        """Until the end, arrays are by way, piece and layout; some by link or axis before that."""
        constants, stack = self.workload.constants, self.workload.stack
        times, link_s, replays, offload_s = self._pass_rows(pipeline.pieces).gather(
            situations(self.workload, pipeline, layouts)
        )
        sharded = ((axes.mesh, axes.sharding) for axes in layouts)
        added, sharded_s, once_s, (num_gpus, tp, cp, job_link) = self._sync_rows(pipeline.pieces, pipeline.pp).gather(
            sharded
        )
        passes, (copy_s, hooks_s, host_link_s, inward_s) = PassTime(*times), added

        host_s = passes.host_s + hooks_s
        host_s[UP] += replays * hooks_s[DOWN]  # a replayed module runs its forward hooks again
        compute_s = passes.compute_s + copy_s
        if stack.offload.weights or stack.offload.optimizer:  # these move layer by layer, one ahead of the compute
            compute_s += exposed_s(host_link_s, compute_s, constants.dp_overlap_efficiency * stack.dp_overlap)
        straggling_s = constants.straggling_per_doubling * np.log2(num_gpus) * compute_s
        lockstep_s = constants.lockstep_per_doubling * np.log2(tp * cp) * compute_s
        collectives_s, all_sharded_s = passes.tp_s + passes.cp_s + passes.ep_s, sharded_s.sum(axis=0)
        hides = constants.dp_overlap_efficiency * stack.dp_overlap
        fsdp_s = exposed_s(all_sharded_s, compute_s + collectives_s, hides)
        tp_s, cp_s = passes.tp_s + lockstep_s * (tp > 1), passes.cp_s + lockstep_s * (tp == 1)
        by_cause_s = np.array([tp_s, cp_s, passes.ep_s, fsdp_s, straggling_s])
        by_link_s = link_s * ratio(collectives_s, link_s.sum(axis=0)) + sharded_s * ratio(fsdp_s, all_sharded_s)
        by_link_s += straggling_s * (np.arange(len(link_s))[:, None, None, None] == job_link)

        wait_s = by_cause_s.sum(axis=0)
        alone_s, total_s = (_host_limited(busy_s, host_s) for busy_s in (compute_s, compute_s + wait_s))
        showing = ratio(total_s - alone_s, wait_s)  # a host that lags hides part of every wait
        return PieceCosts(
            pass_s=total_s - passes.weight_gradient_s,
            weight_gradient_s=passes.weight_gradient_s[UP].copy(),
            link_use_s=(link_s + sharded_s).swapaxes(0, 1),
            alone_s=alone_s - passes.weight_gradient_s,
            exposed_by_cause_s=(by_cause_s * showing).sum(axis=1),
            exposed_by_link_s=(by_link_s * showing).sum(axis=1),
            memory_bound_s=(passes.memory_bound_s + copy_s).sum(axis=0),
            offload_s=np.array([offload_s, offload_s + inward_s[UP] * (offload_s > 0)]),  # weights come in as well
            **dict(zip(_StepSync._fields, once_s, strict=True)),
        )

    def _pass_row(self, pieces: tuple[Piece, ...], situation: Situation) -> list[Any]:
        setup = self.workload.setup
        features, by_piece = setup.features(situation), []
        for piece in pieces:
            sections = sections_of(piece.block, situation, features)
            policy = setup.policy(piece, situation.micro.recompute)
            routed = piece.block.routes is not None
            ep_overlap, dispatcher = features.ep_overlap and routed, features.dispatcher if routed else "alltoall"
            times = self._pass_times(
                Pass(sections, policy, features.tp_overlap, ep_overlap, features.cuda_graphs, dispatcher)
            )
            offload_s = host_copy_s(setup.gpu, offloaded_bytes(setup, piece, policy, situation))
            by_piece.append((*times, float(policy.checkpoints), offload_s))
        return list(zip(*by_piece, strict=True))

    def _sync_row(self, pieces: tuple[Piece, ...], pp: int, key: tuple[Mesh[int], Sharding[int]]) -> list[Any]:
        mesh, sharding = key
        placement = place(mesh, sharding, pp, self.workload.seating)
        by_piece = [
            self._sync_times(sync_of(self.workload.setup, piece, mesh, sharding, placement, pp)) for piece in pieces
        ]
        return [*zip(*by_piece, strict=True), (placement.job.ranks, mesh.tp, mesh.cp, placement.job.link)]

    def _time_sync(self, sync: Sync) -> tuple[list[_PassSync[float]], list[list[float]], _StepSync]:
        """In each micro-batch, work by way and transfers by way and link; then what happens once a step."""
        work, once_s = sync_work(self.workload.setup, sync), {"reduce": 0.0, "gather": 0.0, "awaited": 0.0}
        sharded_s = [[0.0] * len(self.slowdowns.fabric) for _ in (DOWN, UP)]
        for when, collective, _, time_s, copies in work.transfers:
            time_s = time_s * self.slowdowns.link(collective.nodes, collective.rails)
            time_s = time_s + self.slowdowns.host_s(0, 0, 2 * copies)
            if when in once_s:
                once_s[when] += time_s
            else:
                sharded_s[DOWN if when == "forward" else UP][outermost_link(collective.nodes)] += time_s
        return self._pass_sync(work), sharded_s, self._step_sync(work, *once_s.values())

    def _pass_sync(self, work: SyncWork) -> list[_PassSync[float]]:
        gpu, constants, slowdowns, passes = self.workload.gpu, self.workload.constants, self.slowdowns, []
        for way, copy, inward_bytes in zip((DOWN, UP), work.copies, work.host.inward_bytes, strict=True):
            own = [each for each in work.transfers if each.when == ("forward" if way == DOWN else "backward")]
            copy_s = self._stream_s(copy) * constants.parameter_copy_slowdown
            hooks_s = slowdowns.hooks_s(work.hooked_modules, work.hooked_gradients * (way == UP))
            passes.append(
                _PassSync(
                    copy_s,
                    hooks_s + slowdowns.host_s(0, sum(each.calls for each in own)),
                    host_copy_s(gpu, max(inward_bytes, work.host.outward_bytes * (way == UP))),
                    host_copy_s(gpu, inward_bytes),
                )
            )
        return passes

    def _step_sync(self, work: SyncWork, reduce_s: float, gather_s: float, awaited_s: float) -> _StepSync:
        setup, slowdowns = self.workload.setup, self.slowdowns
        cpu_adam_s = self.workload.constants.cpu_adam_s_per_billion * work.host.parameters / 1e9
        cpu_adam_s *= setup.framework.habits.cpu_step_slowdown
        matrices_s = longest_s = exchange_s = 0.0
        for calls, count, exchanges in work.matrices:
            device_s = slowdowns.kernels["matmul"] * sum(repeats * setup.benchmark_s(call) for call, repeats in calls)
            each_s = greater(device_s, slowdowns.eager_host_s(LAUNCHES_PER_MATRIX))
            matrices_s, longest_s = matrices_s + count * each_s, greater(longest_s, each_s)
            exchange_s += sum(repeats * self.collective_s(exchange) for exchange, repeats in exchanges)
        optimizer_s = self._stream_s(work.optimizer) + host_copy_s(setup.gpu, sum(work.host.update_bytes))
        optimizer_s += cpu_adam_s + matrices_s + slowdowns.host * AWAITED_UPDATE_S * work.awaited_updates
        return _StepSync(reduce_s, gather_s, optimizer_s, cpu_adam_s, matrices_s, longest_s, awaited_s + exchange_s)

    def _stream_s(self, stream: Stream) -> float:
        return self.workload.setup.benchmark_s(stream) * self.slowdowns.memory_bound if stream.bytes else 0.0


def offloaded_bytes(setup: Setup, piece: Piece, policy: Policy, situation: Situation) -> int:
    """Of one micro-batch's activations."""
    if not setup.stack.offload.activations:
        return 0
    mesh: Mesh[int] = Mesh(**{axis: group.ranks for axis, group in situation.groups._asdict().items()})
    tokens = Tokens(SCALARS, setup.seq_len, Axes(mesh, Sharding(), situation.micro))
    return tokens.bytes_of(setup.retention(piece.block, policy).offloaded)


def _host_limited(device_s: np.ndarray, host_s: np.ndarray) -> np.ndarray:
    return (device_s**HOST_LIMIT_SHARPNESS + host_s**HOST_LIMIT_SHARPNESS) ** (1 / HOST_LIMIT_SHARPNESS)
