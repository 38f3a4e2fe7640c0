"""What data parallelism and the optimizer do with one piece's parameters, timed as in a benchmark."""

from typing import Literal, NamedTuple

from ..base.arithmetic import SCALARS
from ..hardware.kernels import Collective, CollectiveOp, Stream
from ..layout.axes import Axes
from ..layout.placement import Group, Placement
from ..memory.parameters import piece_parameters
from ..pipeline.shape import Piece
from ..workload.workload import Workload, per_workload

When = Literal["forward", "backward", "reduce", "gather"]  # the first two in each micro-batch, the others once a step
_GATHERS: tuple[list[When], ...] = ["gather"], ["forward"], ["forward", "backward"]  # by gathers per micro-batch


class Transfer(NamedTuple):
    when: When
    collective: Collective
    time_s: float


class SyncWork(NamedTuple):
    transfers: list[Transfer]
    copies: tuple[Stream, Stream]  # in each micro-batch's forward and backward
    optimizer: Stream


@per_workload
def sync_work(workload: Workload, piece: Piece, axes: Axes, placement: Placement, pipelined: bool) -> SyncWork:
    """`axes` should have its micro-batch size and recompute blanked, so that more layouts share the result."""
    state, size = workload.state(axes.zero, pipelined), workload.style.element_bytes
    parameters = piece_parameters(SCALARS, workload, piece, axes)
    transfers = []

    def add(when: When, group: Group, op: CollectiveOp, size_bytes: float) -> None:
        if group.ranks > 1 and size_bytes:
            if group.nodes > 1 and not workload.framework.shares_nics(workload.software.year):
                group = Group(group.ranks, group.ranks)
            collective = group.collective(op, size_bytes)
            transfers.append(Transfer(when, collective, workload.table.timing(workload.gpu, collective).time_s))

    owned = 0
    for whole, shard, shards, replicas in (
        (parameters.dense, parameters.dense_shard, placement.shards, placement.replicas),
        (parameters.expert, parameters.expert_shard, placement.expert_shards, placement.expert_replicas),
    ):
        shard = shard if axes.zero else whole
        owned += shard
        for when in _GATHERS[state.gathers_per_micro_batch]:
            add(when, shards, "all_gather", size * shard * shards.ranks)
        reduce_when: When = "backward" if state.reduces_per_micro_batch else "reduce"
        add(reduce_when, shards, "reduce_scatter", state.reduce_bytes * shard * shards.ranks)
        add("reduce", replicas, "all_reduce", state.reduce_bytes * shard)

    forward_bytes = backward_bytes = 0
    if state.copies_parameters:
        # A shard is cast on its way in, and the gathered buffer is copied out; gradients are cast into one buffer.
        forward_bytes = (4 + size) * owned + 2 * size * parameters.gathered * (placement.shards.ranks > 1)
        backward_bytes = forward_bytes * (state.gathers_per_micro_batch - 1)
        backward_bytes += (size + state.reduce_bytes) * parameters.gathered + 2 * state.reduce_bytes * owned
    elif state.autocasts:
        # Each weight is cast down for forward. Its gradient is cast up, and added to the lasting one.
        forward_bytes = (4 + size) * parameters.whole
        backward_bytes = (size + 4 + 3 * 4) * parameters.whole
    elif not workload.style.accumulates_in_gemm:
        backward_bytes = (size + 2 * state.reduce_bytes) * parameters.whole
    # Gradient buffers are zeroed, and fp8 copies are made again, over all of the piece.
    optimizer_bytes = workload.framework.optimizer_traffic_bytes * owned + state.gradients.whole * parameters.whole
    optimizer_bytes += 2 * max(state.weights.whole - size, 0) * parameters.whole
    copies = Stream("copy", forward_bytes), Stream("copy", backward_bytes)
    return SyncWork(transfers, copies, Stream("adamw", optimizer_bytes))
