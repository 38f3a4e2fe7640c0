"""What data parallelism and the optimizer do with one piece's parameters, timed as in a benchmark."""

from typing import Literal, NamedTuple

from ..base.arithmetic import SCALARS
from ..hardware.kernels import Collective, CollectiveOp, Stream
from ..layout.axes import Mesh, Sharding
from ..layout.placement import Group, Placement, SyncGroups
from ..memory.parameters import piece_parameters
from ..pipeline.shape import Piece
from ..workload.setup import Setup, per_setup

When = Literal["forward", "backward", "reduce", "gather"]  # the first two in each micro-batch, the others once a step
_GATHERS: dict[int, list[When]] = {
    0: ["gather"],
    1: ["forward"],
    2: ["forward", "backward"],
}  # by gathers a micro-batch


class Sync(NamedTuple):
    """All that a piece's sync depends on."""

    piece: Piece
    mesh: Mesh[int]
    sharding: Sharding[int]
    dense: SyncGroups
    experts: SyncGroups
    pipelined: bool


def sync_of(piece: Piece, mesh: Mesh[int], sharding: Sharding[int], placement: Placement, pipelined: bool) -> Sync:
    """What does not matter to the piece is left out, so that more layouts share the result."""
    plain = Piece(piece.block, borrowed=piece.borrowed)
    if piece.block.routes:
        return Sync(plain, mesh, sharding, placement.dense, placement.experts, pipelined)
    return Sync(plain, Mesh(mesh.dp, mesh.tp, mesh.cp), sharding, placement.dense, SyncGroups(), pipelined)


class Transfer(NamedTuple):
    when: When
    collective: Collective
    time_s: float


class SyncWork(NamedTuple):
    transfers: list[Transfer]
    copies: tuple[Stream, Stream]  # in each micro-batch's forward and backward
    optimizer: Stream


@per_setup
def sync_work(setup: Setup, sync: Sync) -> SyncWork:
    stack, state = setup.stack, setup.state(sync.sharding.zero, sync.pipelined)
    size, parameters = stack.style.element_bytes, piece_parameters(SCALARS, setup, sync.piece, sync.mesh, sync.sharding)
    transfers = []

    def add(when: When, group: Group, op: CollectiveOp, size_bytes: float) -> None:
        if group.ranks > 1 and size_bytes:
            if group.nodes > 1 and not stack.shares_nics:
                group = Group(group.ranks, group.ranks)
            collective = group.collective(op, size_bytes)
            transfers.append(Transfer(when, collective, setup.benchmark_s(collective)))

    owned = 0
    for whole, shard, groups in (
        (parameters.dense, parameters.dense_shard, sync.dense),
        (parameters.expert, parameters.expert_shard, sync.experts),
    ):
        shard = shard if sync.sharding.zero else whole
        owned += shard
        for when in _GATHERS[state.gathers_per_micro_batch]:
            add(when, groups.shards, "all_gather", size * shard * groups.shards.ranks)
        reduce_when: When = "backward" if state.reduces_per_micro_batch else "reduce"
        add(reduce_when, groups.shards, "reduce_scatter", state.reduce_bytes * shard * groups.shards.ranks)
        add("reduce", groups.replicas, "all_reduce", state.reduce_bytes * shard)

    forward_bytes = backward_bytes = 0
    if state.copies_parameters:
        # A shard is cast on its way in, and the gathered buffer is copied out; gradients are cast into one buffer.
        forward_bytes = (4 + size) * owned + 2 * size * parameters.gathered * (sync.dense.shards.ranks > 1)
        backward_bytes = forward_bytes * (state.gathers_per_micro_batch - 1)
        backward_bytes += (size + state.reduce_bytes) * parameters.gathered + 2 * state.reduce_bytes * owned
    elif state.autocasts:
        # Each weight is cast down for forward. Its gradient is cast up, and added to the lasting one.
        forward_bytes = (4 + size) * parameters.whole
        backward_bytes = (size + 4 + 3 * 4) * parameters.whole
    elif not stack.accumulates_in_gemm:
        backward_bytes = (size + 2 * state.reduce_bytes) * parameters.whole
    # Gradient buffers are zeroed, and fp8 copies are made again, over all of the piece.
    optimizer_bytes = stack.optimizer.traffic_bytes * owned + state.gradients.whole * parameters.whole
    optimizer_bytes += 2 * max(state.weights.whole - size, 0) * parameters.whole
    copies = Stream("copy", forward_bytes), Stream("copy", backward_bytes)
    return SyncWork(transfers, copies, Stream("adamw", optimizer_bytes))
