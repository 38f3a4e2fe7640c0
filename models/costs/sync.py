"""What data parallelism and the optimizer do with one piece's parameters, timed as in a benchmark."""

from typing import Literal, NamedTuple

from ..base.arithmetic import SCALARS, ceil_div
from ..frameworks.distributed_optimizer import gathers_quantized
from ..frameworks.state import Keeping, State
from ..hardware.kernels import Collective, CollectiveOp, Stream
from ..layout.axes import Mesh, Sharding
from ..layout.placement import Group, Placement, SyncGroups
from ..memory.parameters import TRAINED, Kinds, Parameters, kinds_of, piece_parameters
from ..pipeline.shape import Piece
from ..workload.setup import Setup, per_setup
from .muon import Matrices, Spread, piece_matrices, spreads_of

HOST_GRADIENT_BYTES = 4
# bitsandbytes searches a code book for each 8-bit moment. On an H100, that takes as long as moving this much more.
REQUANTIZE_BYTES = 64
_UNSHARED = SyncGroups()

# The first two in each micro-batch. The others once a step, and nothing runs beside those that are awaited.
When = Literal["forward", "backward", "reduce", "gather", "awaited"]
_GATHERS: tuple[list[When], ...] = (["gather"], ["forward"], ["forward", "backward"])  # by gathers a micro-batch


class Sync(NamedTuple):
    """All that a piece's sync depends on."""

    piece: Piece
    mesh: Mesh[int]
    sharding: Sharding[int]
    dense: SyncGroups
    experts: SyncGroups
    pp: int
    spreads: tuple[Spread, Spread] | None  # only under Muon


def sync_of(
    setup: Setup, piece: Piece, mesh: Mesh[int], sharding: Sharding[int], placement: Placement, pp: int
) -> Sync:
    """What does not matter to the piece is left out, so that more layouts share the result."""
    plain = Piece(piece.block, borrowed=piece.borrowed)
    spreads = spreads_of(placement) if setup.stack.optimizer.name == "muon" else None
    if piece.block.routes:
        return Sync(plain, mesh, sharding, placement.dense, placement.experts, pp, spreads)
    return Sync(plain, Mesh(mesh.dp, mesh.tp, mesh.cp), sharding, placement.dense, _UNSHARED, pp, spreads)


class Transfer(NamedTuple):
    when: When
    collective: Collective
    calls: float  # less than 1 where pieces share a bucket
    time_s: float  # of them all
    copies: float  # that the host makes for them, each a view and a launch


class HostWork(NamedTuple):
    """What offloaded weights and an offloaded optimizer ask of the host."""

    inward_bytes: tuple[float, float]  # in each micro-batch's forward and backward
    outward_bytes: float  # in each backward
    update_bytes: tuple[float, float]  # out before the host's optimizer runs, and in afterwards
    parameters: float  # that it updates


_NO_HOST_WORK = HostWork((0, 0), 0, (0, 0), 0)


class SyncWork(NamedTuple):
    transfers: list[Transfer]
    copies: tuple[Stream, Stream]  # in each micro-batch's forward and backward
    optimizer: Stream
    matrices: list[Matrices]  # that Muon orthogonalizes
    host: HostWork
    hooked_modules: int  # whose weights a hook fetches in every pass
    hooked_gradients: int
    awaited_updates: int  # tensors that the optimizer steps one by one, waiting for the device after each


class _Handling(NamedTuple):
    """How some of a piece's parameters are kept and moved."""

    keeping: Keeping
    trained: bool
    all_reduced: bool  # their shards are uneven, so no reduce-scatter can make them
    stored_bytes: float  # of each, in what a gather or a cast reads
    gathered_bytes: float  # of each, on the wire; 0 if they are not sharded


class _Held(NamedTuple):
    how: _Handling
    parameters: Parameters[int]
    owned: int  # those that this rank stores and, if they are trained, updates


@per_setup
def sync_work(setup: Setup, sync: Sync) -> SyncWork:
    state, held = setup.state(sync.sharding.zero, sync.pp > 1), _held(setup, sync)
    hooks = setup.framework.habits.hooks_modules
    awaits = setup.stack.optimizer.state_dtype == "int8" and not sync.piece.borrowed
    weights = [weight for op in setup.graph(sync.piece.block).ops for weight in op.weights] if hooks or awaits else []
    trained = sum(not weight.frozen for weight in weights)
    return SyncWork(
        _transfers(setup, sync, state, held),
        _copies(setup, sync, state, held),
        Stream("adamw", round(sum(_optimizer_bytes(setup, kind) for kind in held if kind.how.trained))),
        piece_matrices(setup, sync.piece, sync.mesh, sync.spreads) if sync.spreads else [],
        _host_work(setup, state, held),
        hooked_modules=sum(not weight.name.endswith(".bias") for weight in weights)
        * (hooks and sync.sharding.zero >= 3),
        hooked_gradients=trained * (hooks and state.reduces_per_micro_batch),
        # ZeRO's hooks come with flat partitions, which its optimizer steps whole.
        awaited_updates=trained * (awaits and not hooks),
    )


@per_setup
def _handlings(setup: Setup, piece: Piece, zero: int, pipelined: bool) -> dict[_Handling, Kinds]:
    """Kinds that are handled alike are counted together."""
    stack, style, state = setup.stack, setup.stack.style, setup.state(zero, pipelined)
    quantized = setup.framework.habits.may_gather_quantized and gathers_quantized(stack, zero) and not stack.lora
    # MXFP8's blocks differ between forward and backward, so it gathers the weights in 16 bits.
    quantized = quantized and (style.precision == "fp4" or style.fp8_recipe != "mxfp8")
    handlings: dict[_Handling, Kinds] = {}
    for kind in sorted(kinds_of(setup, piece)):
        keeping, trained = state.keeping(kind), kind in TRAINED
        sharded = zero > 0 if trained else keeping.weights.sharded > 0
        stored = (keeping.master.total * state.master_is_weights) or keeping.weights.sharded or keeping.weights.whole
        gathered = style.element_bytes if trained else min(stored, style.element_bytes)
        gathered = style.matmul_input_bytes if quantized and kind == "matrices" else gathered
        how = _Handling(keeping, trained, kind == "matrices" and state.owns_whole_matrices, stored, gathered * sharded)
        handlings[how] = handlings.get(how, frozenset()) | {kind}
    return handlings


def _held(setup: Setup, sync: Sync) -> list[_Held]:
    held = []
    for how, kinds in _handlings(setup, sync.piece, sync.sharding.zero, sync.pp > 1).items():
        parameters = piece_parameters(SCALARS, setup, sync.piece, sync.mesh, sync.sharding, kinds)
        held.append(_Held(how, parameters, parameters.shard if how.gathered_bytes else parameters.whole))
    return held


def _transfers(setup: Setup, sync: Sync, state: State, held: list[_Held]) -> list[Transfer]:
    batching = setup.framework.habits.batching(setup.stack, state, sync.mesh.dp * sync.mesh.cp)
    alike = max(setup.model.num_layers / sync.pp, 1) if sync.piece.block.role == "layer" else 1
    gathers: list[When] = ["awaited"] if batching.gathers_in_step else _GATHERS[state.gathers_per_micro_batch]
    last_reduction: When = "awaited" if batching.reduces_after_backward else "reduce"
    reduction: When = "backward" if state.reduces_per_micro_batch else last_reduction
    transfers = []

    def calls(elements: float, bucket: float | None, matrices: int) -> float:
        """A bucket may hold many layers, up to all of the stage's."""
        return 1.0 if bucket is None else min(max(elements / bucket, 1 / alike), max(matrices, 1))

    def add(when: When, group: Group, op: CollectiveOp, size_bytes: float, calls: float) -> None:
        if group.ranks > 1 and size_bytes:
            collective, copies = group.collective(op, size_bytes / calls), calls * group.ranks * batching.lists_ranks
            transfers.append(Transfer(when, collective, calls, calls * setup.benchmark_s(collective), copies))

    for routed, groups in enumerate((sync.dense, sync.experts)):
        if groups == _UNSHARED:
            continue
        ranks = groups.shards.ranks
        gathered = gathered_bytes = reduced = summed = 0.0
        for kind in held:
            dense, expert, dense_shard, expert_shard, *_ = kind.parameters
            elements = ranks * (dense_shard, expert_shard)[routed] if sync.sharding.zero else (dense, expert)[routed]
            gathered += elements * (kind.how.gathered_bytes > 0)
            gathered_bytes += elements * kind.how.gathered_bytes
            reduced += elements * kind.how.trained
            summed += elements * (kind.how.all_reduced or (kind.how.trained and batching.all_reduces))
        matrices = ceil_div(_matrices(setup, sync.piece)[routed], sync.mesh.ep if routed else 1)
        for when in gathers:
            add(
                when, groups.shards, "all_gather", gathered_bytes, calls(gathered, batching.gathered_elements, matrices)
            )
        size, reductions = state.reduce_bytes, calls(reduced, batching.reduced_elements, matrices)
        add(reduction, groups.shards, "reduce_scatter", size * (reduced - summed), reductions)
        add(reduction, groups.shards, "all_reduce", size * summed, reductions)
        add(last_reduction, groups.replicas, "all_reduce", size * reduced / ranks, reductions)
    return transfers


@per_setup
def _matrices(setup: Setup, piece: Piece) -> tuple[int, int]:
    """Outside the experts, and of all the experts."""
    weights = [weight for op in setup.graph(piece.block).ops for weight in op.weights if weight.matmul]
    return sum(not each.routed for each in weights), sum(each.shape[0] for each in weights if each.routed)


def _copies(setup: Setup, sync: Sync, state: State, held: list[_Held]) -> tuple[Stream, Stream]:
    size, reduced = setup.stack.style.element_bytes, state.reduce_bytes
    hooks, forward_bytes, backward_bytes = setup.framework.habits.hooks_modules, 0.0, 0.0
    for (_, trained, _, stored, gathered), parameters, owned in held:
        copied_out = 2 * gathered * parameters.gathered * (sync.dense.shards.ranks > 1)  # of the gather's buffer
        fetched = gradient = 0.0
        if state.copies_parameters:  # a shard is cast on its way in, and gradients are cast into one buffer
            fetched = (stored + gathered) * owned + copied_out
            gradient = (size + reduced) * parameters.gathered + 2 * reduced * owned
        elif state.autocasts:
            # Each weight is cast down for forward. Its gradient is cast up, and added to the lasting one.
            fetched = (stored + size) * parameters.whole * (stored > size)
            gradient = (size + stored + 3 * stored if stored > size else 3 * size) * parameters.whole
        elif not setup.stack.accumulates_in_gemm:
            gradient = (size + 2 * reduced) * parameters.whole
            if hooks and state.reduces_per_micro_batch:  # a rank's part leaves the bucket, and is added to the rest
                fetched = copied_out * bool(state.gathers_per_micro_batch)
                gradient += 5 * reduced * owned
        forward_bytes += fetched
        backward_bytes += fetched * (state.gathers_per_micro_batch > 1) + gradient * trained
    return Stream("copy", round(forward_bytes)), Stream("copy", round(backward_bytes))


def _optimizer_bytes(setup: Setup, kind: _Held) -> float:
    habits, size, keeping = setup.framework.habits, setup.stack.style.element_bytes, kind.how.keeping
    master, gradient = keeping.master.total, keeping.gradients.sharded or keeping.gradients.whole
    each = habits.gradient_passes * gradient + habits.scratch_bytes + 2 * (keeping.moments.total + (master or size))
    each += (master + size) * (habits.casts_master and master > 0)
    each += REQUANTIZE_BYTES * (setup.stack.optimizer.state_dtype == "int8")
    # Gradient buffers are zeroed, and quantized copies are made again, over all of the piece.
    whole = keeping.gradients.whole + 2 * max(keeping.weights.whole - size, 0)
    return each * kind.owned * (1 - setup.stack.offload.optimizer) + whole * kind.parameters.whole


def _host_work(setup: Setup, state: State, held: list[_Held]) -> HostWork:
    offload, size = setup.stack.offload, setup.stack.style.element_bytes
    if not (offload.weights or offload.optimizer):
        return _NO_HOST_WORK
    fetched = offload.weights * sum(kind.how.stored_bytes * kind.owned for kind in held)
    updated = offload.optimizer * sum(kind.owned for kind in held if kind.how.trained)
    # Each micro-batch's gradients leave as they are reduced. Only FSDP adds them up on the host: else the sum comes in.
    gradients = state.reduce_bytes * updated * (state.offloads_gradients and state.reduces_per_micro_batch)
    already_there = gradients > 0 and state.master_is_weights
    return HostWork(
        (fetched, fetched * (state.gathers_per_micro_batch != 1) + gradients * (not already_there)),
        gradients,
        (HOST_GRADIENT_BYTES * updated * (not already_there), size * updated * (1 - offload.weights)),
        updated,
    )
