"""What one piece costs inside a training step: its benchmark times, slowed, overlapped and limited by the host."""

from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from ..base.arithmetic import Value
from ..frameworks.features import Features, Situation
from ..hardware.kernels import Collective, Stream
from ..layout.axes import FULL_RECOMPUTE, NO_RECOMPUTE, SELECTIVE_RECOMPUTE, Axes
from ..layout.placement import Group, Placement
from ..pipeline.shape import Piece, Pipeline
from ..workload.workload import Workload
from . import work
from .rows import RowCache
from .slowdowns import Slowdowns
from .sync import SyncWork, sync_work
from .work import COLLECTIVES, CP, EP, ETP, HIDDEN_TP, LAUNCHES, TP, BlockWork, Split, block_work

HOST_LIMIT_SHARPNESS = 4  # the host's launches are uneven, so they begin to show before their mean rate falls behind

_ALONE = Group(1, 1)


class PieceCost(NamedTuple):
    """Seconds. Up to the last three fields, for one micro-batch."""

    forward_s: float
    input_gradient_s: float  # with any recompute
    weight_gradient_s: float
    forward_scaleup_s: float  # that the link is busy
    forward_scaleout_s: float
    backward_scaleup_s: float
    backward_scaleout_s: float
    forward_alone_s: float  # if communication took no time
    input_gradient_alone_s: float
    tp_s: float  # exposed, in both passes
    cp_s: float
    ep_s: float
    dp_s: float
    scaleout_s: float  # the part of those four that waits on the scale-out link
    memory_bound_s: float
    reduce_s: float
    gather_s: float
    optimizer_s: float


class _Pass(NamedTuple):
    compute_s: float
    host_s: float
    tp_s: float  # exposed
    cp_s: float
    ep_s: float
    scaleup_s: float  # that the link is busy
    scaleout_s: float
    memory_bound_s: float
    weight_gradient_s: float


def replay_phase(piece: Piece, recompute: int) -> int | None:
    """The phase that a piece runs again before its backward."""
    if not piece.block.is_layer:
        return None
    mode = FULL_RECOMPUTE if piece.recomputed else recompute
    return {NO_RECOMPUTE: None, SELECTIVE_RECOMPUTE: work.SELECTIVE_REPLAY, FULL_RECOMPUTE: work.FORWARD}[mode]


def work_of(workload: Workload, pipeline: Pipeline, piece: Piece, axes: Axes, placement: Placement) -> BlockWork:
    (situation,) = workload.situations(pipeline, [axes], [placement])
    split = _split(piece, situation, workload.features(situation), axes.micro_batch_size)
    return block_work(workload, piece.block, split)


def sync_of(workload: Workload, piece: Piece, axes: Axes, placement: Placement, pipelined: bool) -> SyncWork:
    sharding = Axes.sharding(axes[:7])
    if not piece.block.moe:
        sharding = Axes(*axes[:3], 1, 1, *sharding[5:])
        placement = Placement(0, _ALONE, _ALONE, _ALONE, _ALONE, placement.shards, placement.replicas, _ALONE, _ALONE)
    return sync_work(workload, Piece(piece.block, borrowed=piece.borrowed), sharding, placement, pipelined)


def _split(piece: Piece, situation: Situation, features: Features, micro_batch_size: int) -> Split:
    """Only experts see ep, etp and the dispatcher, so more layouts share other blocks."""
    moe = piece.block.moe
    tp, cp, ep, etp = situation[:4] if moe else (*situation[:2], _ALONE, _ALONE)
    deduplicates, cp_kind = moe and features.dispatcher != "alltoall", features.cp_kind(piece.block)
    return Split(tp, cp, ep, etp, situation.sequence_parallel, micro_batch_size, deduplicates, cp_kind)


class Pricer:
    """Applies a workload's constants and site factors, and remembers the results."""

    def __init__(self, workload: Workload):
        self.workload = workload
        self.slowdowns = Slowdowns(workload)
        self._passes: dict[tuple[object, ...], tuple[_Pass, _Pass]] = {}
        self._syncs: dict[int, list[float]] = {}
        self._pass_rows, self._sync_rows = RowCache(), RowCache()

    def collective_s(self, collective: Collective) -> float:
        return self.workload.table.timing(self.workload.gpu, collective).time_s * self.slowdowns.link(collective.nodes)

    def piece_costs(
        self,
        pieces: tuple[Piece, ...],
        pp: int,
        layouts: Sequence[Axes],
        placed: list[Placement],
        situations: list[Situation],
    ) -> np.ndarray:
        """By layout, piece and PieceCost's field."""
        workload, constants = self.workload, self.workload.constants
        passes = self._pass_rows.gather(
            pieces,
            [(situation, *axes[8:]) for axes, situation in zip(layouts, situations, strict=True)],
            lambda *key: [self._known_passes(piece, *key) for piece in pieces],
        )
        syncs = self._sync_rows.gather(
            (pieces, pp),
            [(axes[:7], at) for axes, at in zip(layouts, placed, strict=True)],
            lambda axes, at: [self._sync(sync_of(workload, one, Axes.sharding(axes), at, pp > 1)) for one in pieces],
        ).T
        # From here on, arrays are by pass, piece and layout.
        compute_s, host_s, tp_s, cp_s, ep_s, scaleup_s, scaleout_s, memory_bound_s, weight_gradient_s = passes.T
        copy_s, sharded_up_s, sharded_out_s, once_s = syncs[:2], syncs[2:6:2], syncs[3:6:2], syncs[6:]
        dp, tp, cp, domain = np.array([(*axes[:3], at.domain) for axes, at in zip(layouts, placed, strict=True)]).T
        num_gpus = dp * tp * cp * pp
        hides = constants.dp_overlap_efficiency if workload.software.dp_overlap else 0.0

        compute_s = compute_s + copy_s
        straggling_s = constants.straggling_per_doubling * np.log2(num_gpus) * compute_s
        lockstep_s = constants.lockstep_per_doubling * np.log2(tp * cp) * compute_s
        collectives_s = tp_s + cp_s + ep_s
        fsdp_s = _exposed(sharded_up_s + sharded_out_s, compute_s + collectives_s, hides)
        on_scaleout_s = collectives_s * _ratio(scaleout_s, scaleup_s + scaleout_s) + straggling_s * (num_gpus > domain)
        on_scaleout_s += fsdp_s * _ratio(sharded_out_s, sharded_up_s + sharded_out_s)
        waits_s = tp_s + lockstep_s * (tp > 1), cp_s + lockstep_s * (tp == 1), ep_s, fsdp_s + straggling_s
        wait_s = sum(waits_s)
        alone_s, total_s = _host_limited(compute_s, host_s), _host_limited(compute_s + wait_s, host_s)
        exposed_s = np.array([*waits_s, on_scaleout_s]) * _ratio(total_s - alone_s, wait_s)
        up_s, out_s = scaleup_s + sharded_up_s, scaleout_s + sharded_out_s
        fields = (
            *(total_s - weight_gradient_s),
            weight_gradient_s[1],
            *(up_s[0], out_s[0], up_s[1], out_s[1]),
            *(alone_s - weight_gradient_s),
            *exposed_s.sum(axis=1),
            (memory_bound_s + copy_s).sum(axis=0),
            *once_s,
        )
        return np.ascontiguousarray(np.array(fields).T)

    def _known_passes(self, piece: Piece, situation: Situation, size: int, recompute: int) -> tuple[_Pass, _Pass]:
        features = self.workload.features(situation)
        split, replay = _split(piece, situation, features, size), replay_phase(piece, recompute)
        key = (
            piece.block,
            split,
            replay,
            features.tp_overlap,
            features.ep_overlap and piece.block.moe,
            features.cuda_graphs,
        )
        if key not in self._passes:
            self._passes[key] = self._price_passes(piece, split, replay, features)
        return self._passes[key]

    def _price_passes(self, piece: Piece, split: Split, replay: int | None, features: Features) -> tuple[_Pass, _Pass]:
        seconds = block_work(self.workload, piece.block, split).seconds
        slowdowns = self.slowdowns.by_category(split)
        phases = [seconds[work.INPUT_GRADIENT], seconds[work.WEIGHT_GRADIENT]]
        backward = map(sum, zip(*phases, *([] if replay is None else [seconds[replay]]), strict=True))
        weight_gradient_s = sum(map(mul, seconds[work.WEIGHT_GRADIENT], slowdowns))
        fully_recomputed = replay == work.FORWARD
        host_share = self.slowdowns.host_share(graphed=features.cuda_graphs and not fully_recomputed)
        stalls_s = self.slowdowns.moe_stalls_s(split.ep.ranks) if piece.block.moe else (0.0, 0.0)

        def priced(benchmark_s: Iterable[float], stall_s: float, weight_gradient_s: float) -> _Pass:
            slowed_s = list(map(mul, benchmark_s, slowdowns))
            compute_s = sum(slowed_s[:TP]) + host_share * stall_s
            host_s = host_share * self.slowdowns.host_s(slowed_s[LAUNCHES], slowed_s[COLLECTIVES])
            waits_s = self._waits_s(slowed_s, split, features)
            return _Pass._make((compute_s, host_s, *waits_s, sum(slowed_s[work.STREAM : TP]), weight_gradient_s))

        return (
            priced(seconds[work.FORWARD], stalls_s[0], 0.0),
            priced(backward, stalls_s[1] + stalls_s[0] * fully_recomputed, weight_gradient_s),
        )

    def _waits_s(self, seconds: list[float], split: Split, features: Features) -> tuple[float, ...]:
        """The exposed time of tp, cp and ep, and then how long each link is busy."""
        constants = self.workload.constants
        compute_s, matmul_s = sum(seconds[:TP]), seconds[work.MATMUL] + seconds[work.FP8_MATMUL]
        link_s = sum(seconds[TP:LAUNCHES:2]), sum(seconds[TP + 1 : LAUNCHES : 2])
        tp_s, hidden_tp_s, cp_s, ep_s, etp_s = (sum(seconds[at : at + 2]) for at in (TP, HIDDEN_TP, CP, EP, ETP))
        if split.deduplicates_dispatch:  # the hop within a node is pipelined with the one between nodes
            ep_s = max(seconds[EP : EP + 2])
        if tp_s + hidden_tp_s + cp_s + ep_s + etp_s:
            skew = 1 + constants.rank_skew_s * seconds[COLLECTIVES] / sum(link_s)
            tp_s, hidden_tp_s, cp_s, ep_s, etp_s = (skew * time for time in (tp_s, hidden_tp_s, cp_s, ep_s, etp_s))
        if features.tp_overlap:
            tp_s = _exposed(tp_s, matmul_s, constants.tp_overlap_efficiency)
        return (
            tp_s + _exposed(hidden_tp_s, matmul_s / 2, constants.dp_overlap_efficiency),
            _exposed(
                cp_s, seconds[work.ATTENTION], constants.cp_overlap_efficiency if split.cp_kind == "ring" else 0.0
            ),
            _exposed(ep_s + etp_s, compute_s, constants.ep_overlap_efficiency if features.ep_overlap else 0.0),
            *link_s,
        )

    def _sync(self, sync: SyncWork) -> list[float]:
        """Copies by pass; sharded traffic by pass and link; and once a step, reduce, gather and optimizer."""
        if id(sync) not in self._syncs:  # the workload keeps each one alive
            constants = self.workload.constants
            sharded_s, once_s = [0.0] * 4, {"reduce": 0.0, "gather": 0.0}
            for when, collective, time_s in sync.transfers:
                time_s *= self.slowdowns.link(collective.nodes)
                if when in once_s:
                    once_s[when] += time_s
                else:
                    sharded_s[2 * (when == "backward") + (collective.nodes > 1)] += time_s
            copy_s = [self._stream_s(copy) * constants.parameter_copy_slowdown for copy in sync.copies]
            optimizer_s = self._stream_s(sync.optimizer)
            self._syncs[id(sync)] = [*copy_s, *sharded_s, *once_s.values(), optimizer_s]
        return self._syncs[id(sync)]

    def _stream_s(self, stream: Stream) -> float:
        time_s = self.workload.table.timing(self.workload.gpu, stream).time_s if stream.bytes else 0.0
        return time_s * self.slowdowns.memory_bound


def _exposed(transfer_s: Value, cover_s: Value, efficiency: float) -> Value:
    """What overlap fails to hide includes the processors and bandwidth that the transfer takes from compute."""
    least = np.minimum if isinstance(transfer_s, np.ndarray) else min
    return transfer_s - efficiency * least(transfer_s, cover_s)


def _ratio(part: Value, whole: Value) -> np.ndarray:
    return part / (whole + (whole == 0))


def _host_limited(device_s: np.ndarray, host_s: np.ndarray) -> np.ndarray:
    return (device_s**HOST_LIMIT_SHARPNESS + host_s**HOST_LIMIT_SHARPNESS) ** (1 / HOST_LIMIT_SHARPNESS)
