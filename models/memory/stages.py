"""A pipeline stage's memory, as the largest of the few moments in a step at which it can peak."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ..arithmetic import SCALARS, Arithmetic, Truth, Value, ceil_div
from ..axes import FULL_RECOMPUTE, NO_RECOMPUTE, RECOMPUTE_MODES, ZERO_STAGES, Axes
from ..frameworks.base import Holding, State
from ..graph.blocks import EMBEDDING, HEAD, Block
from ..graph.ops import footprint_bytes, token_shares
from ..graph.retention import WEIGHT_FRACTION_UNIT, BackwardPoint, backward_points
from ..pipeline.shape import Piece, Pipeline
from ..values import GIB, MIB
from ..workload import Workload, per_workload
from .loads import StageLoad, heaviest_loads, stage_load
from .parameters import Parameters, piece_parameters

__all__ = ["MemoryTerms", "StageMemory", "heaviest_loads", "stage_load"]

WORKSPACE_BYTES = 64 * MIB  # cuBLAS keeps 32 MiB for the forward thread and 32 for the backward one


class Moment(NamedTuple):
    weights: Value
    gradients: Value
    activations: Value
    activation_gradients: Value
    buffers: Value  # gathered layers, weight gradients on their way, buckets, workspaces

    @property
    def total(self) -> Value:
        return self.weights + self.gradients + self.activations + self.activation_gradients + self.buffers


class StageMemory(NamedTuple):
    moments: list[Moment]
    master: Value
    optimizer: Value  # with the master weights
    allocated: Value
    peak: Value  # with what the allocator does not count


@per_workload
def _backward_points(workload: Workload, block: Block) -> list[BackwardPoint]:
    return backward_points(workload.graph(block), workload.model.experts.count if workload.model.experts else 1)


class _PieceBytes(NamedTuple):
    parameters: Parameters
    weights: Value
    gradients: Value
    master: Value
    moments: Value
    kept: Value  # of one micro-batch
    recomputed: Value  # what backward makes again, and a postponed weight gradient holds on to


class MemoryTerms:
    """The terms of one pipeline over `axes`.

    Every term grows with the micro-batch size and shrinks with more recompute, except through `accumulates` and
    `round_size`. The solver passes the least that those two can be, and so gets a true lower bound.
    """

    def __init__(
        self,
        math: Arithmetic,
        workload: Workload,
        pipeline: Pipeline,
        axes: Axes,
        accumulates: Truth | None = None,
        round_size: Value | None = None,
    ):
        self.math, self.workload, self.pipeline, self.axes = math, workload, pipeline, axes
        micro_batches = workload.candidate(math, pipeline, axes).micro_batches
        self.micro_batches = ceil_div(micro_batches, pipeline.schedule.copies)
        self.accumulates = micro_batches > 1 if accumulates is None else accumulates
        if round_size is None and pipeline.schedule.vpp is None:
            round_size = workload.framework.round_size(math, micro_batches, pipeline.pp)
        self.round_size = pipeline.pp if round_size is None else round_size
        load_percent = workload.expert_load_percent(math, axes.ep)
        self.shares = token_shares(math, workload.model, workload.train.seq_len, axes, load_percent)
        stages = (axes.zero,) if isinstance(axes.zero, int) else ZERO_STAGES
        self.states = {zero: workload.state(zero, pipeline.pp > 1) for zero in stages}
        self.pieces = {piece: self._piece_bytes(piece) for piece in pipeline.pieces}
        self._peaks: dict[Block, tuple[Value, Value, Value]] = {}

    def stage(self, load: StageLoad) -> StageMemory:
        weights, gradients, master, adam = (
            sum(count * self.pieces[piece][column] for piece, count in load.pieces.items()) for column in range(1, 5)
        )
        moments = self._moments(load, weights, gradients)
        allocated = master + adam + self.math.maximum(*(moment.total for moment in moments))
        lasting = master + adam + self._if(lambda state: not state.lazy_gradients, weights + gradients)
        fragments = (allocated - lasting) // 1024 * round(1024 * self.workload.fragmentation)
        if not self.workload.expandable_segments and any(piece.block == HEAD for piece in load.pieces):
            # A segment made for the logits is split up for smaller tensors, so the next logits need another.
            logits = max(tensor for op in self.workload.graph(HEAD).ops if op.module == "loss" for tensor in op.scratch)
            fragments = fragments + logits.bytes_per_token * self.shares[logits.share]
        return StageMemory(moments, master, master + adam, allocated, allocated + fragments + self._outside_allocator)

    def _moments(self, load: StageLoad, weights: Value, gradients: Value) -> list[Moment]:
        size = self.workload.style.element_bytes
        layers = [piece for piece in load.pieces if piece.block.role in ("layer", "mtp")]
        heads = [piece for piece in load.pieces if piece.block == HEAD]
        unit = self.math.maximum(0, *(self.pieces[piece].parameters.gathered for piece in layers))
        ends = sum(self.pieces[piece].parameters.gathered for piece in load.pieces if piece not in layers)
        head = self.pieces[heads[0]].parameters.dense if heads else 0
        if heads and heads[0].borrowed:
            head = ends
        rooted = self.workload.framework.keeps_vocabulary_gathered

        always = WORKSPACE_BYTES + self._by_state(lambda state: state.bucket_bytes)
        # Without a reduction after each layer, weight gradients pass through scratch of one layer's size.
        scratch = self.math.maximum(0, *(self.pieces[piece].parameters.one_of_each for piece in layers))
        always = always + self._if(lambda state: not state.reduces_per_micro_batch, size * scratch)
        prefetch = self._if_regathered(self.math.where(self.axes.shard_size > 1, size * unit, 0))
        root = self._if_regathered(size * ends) if rooted else 0
        reducing = self._by_state(lambda state: state.reduce_bytes * unit if state.reduces_per_micro_batch else 0)
        beside_layer = always + root + prefetch + self._if_regathered(size * unit) + reducing
        if rooted:
            beside_layer = beside_layer + size * head
        # In the first micro-batch, lazy gradients do not exist yet; by the end, gathered weights are gone again.
        lazy_gradients = self._if_lazy(gradients)
        early_gradients = gradients - lazy_gradients + self.math.where(self.accumulates, lazy_gradients, 0)
        late_weights = self._if(lambda state: state.gathers_per_micro_batch != 1, weights)
        late_weights = late_weights + self._if(lambda state: state.gathers_per_micro_batch == 1, size * (unit + ends))

        moments = []
        if heads:
            saved, created, weight_gradient = self._peak(heads[0])
            buffers = always + prefetch + weight_gradient + (root if rooted else self._if_regathered(size * head))
            held = self._held(load, lambda piece: False) - self.pieces[heads[0]].kept
            moments.append(Moment(weights, early_gradients, held + saved, created, buffers))
        past_loss = self._held(load, lambda piece: piece.block == HEAD)
        drained = self._held(load, lambda piece: True)
        postponing = self._held_when_postponed(load)
        unreduced = [piece for piece in load.pieces if piece.block == EMBEDDING or (rooted and piece.block == HEAD)]
        for piece in layers:
            saved, created, weight_gradient = self._peak(piece)
            own, buffers = self.pieces[piece], beside_layer + weight_gradient
            held = past_loss - own.kept
            if self.pipeline.schedule.splits_backward:
                held = self.math.maximum(held, postponing - own.kept - own.recomputed)
            if not any(state.lazy_gradients for state in self.states.values()):
                moments.append(Moment(weights, early_gradients, held + saved, created, buffers))
                continue
            # The last layer has no reduction beside it. The one before has, but the last one's tensors are gone.
            freed = own.kept + self._if(
                lambda state: state.gathers_per_micro_batch == 1, size * own.parameters.gathered
            )
            spared = self._if_lazy(self.math.minimum(reducing, freed)) if load.pieces[piece] > 1 else 0
            moments.append(Moment(weights, early_gradients, held + saved, created, buffers - spared))
            # Likewise the first layer has nothing to prefetch, and the second has one gradient shard fewer.
            missing = sum(self.pieces[other].gradients for other in (piece, *unreduced))
            missing = self._if_lazy(missing + self.math.minimum(own.gradients, prefetch))
            late_gradients = gradients - self.math.where(self.accumulates, 0, missing)
            moments.append(Moment(late_weights, late_gradients, drained + saved, created, buffers))
        if Piece(EMBEDDING) in load.pieces:
            table = ends if rooted else self.pieces[Piece(EMBEDDING)].parameters.dense
            shard = self._if_lazy(4 * ceil_div(table, self.axes.shard_size))
            reduced = self._by_state(lambda state: state.reduce_bytes * table if state.reduces_per_micro_batch else 0)
            buffers = always + reduced + self.math.maximum(size * table - shard, 0)
            last_weights = self._if(lambda state: state.gathers_per_micro_batch != 1, weights)
            moments.append(Moment(last_weights, gradients, drained, 0, buffers))
        return moments or [Moment(weights, gradients, 0, 0, always)]

    def _held(self, load: StageLoad, one_freed: Callable[[Piece], bool]) -> Value:
        """Saved activations, when backward has freed one micro-batch of the chosen pieces."""
        by_count: dict[tuple[int, int], Value] = {}
        for (piece, flight), count in load.in_flight.items():
            freed = one_freed(piece)
            if flight.limit > freed:
                key = flight.held - freed, flight.limit - freed
                by_count[key] = by_count.get(key, 0) + count * self.pieces[piece].kept
        return sum(self._in_flight(held, limit) * kept for (held, limit), kept in by_count.items())

    def _in_flight(self, held: int, limit: int) -> Value:
        """Rounds of more than pp micro-batches add to an interleaved chunk's count."""
        if limit > held:
            held = self.math.minimum(held + self.math.maximum(self.round_size - max(held, self.pipeline.pp), 0), limit)
        return self.math.minimum(held, self.micro_batches)

    def _held_when_postponed(self, load: StageLoad) -> Value:
        """A weight gradient needs its matmuls' inputs and output gradients: as much as a layer saves in all."""
        return sum(
            count * self.math.minimum(micro_batches, self.micro_batches) * size
            for (piece, flight), count in load.in_flight.items()
            for micro_batches, size in (
                (flight.held_when_postponed, self.pieces[piece].kept),
                (flight.postponed, self.pieces[piece].recomputed),
            )
            if micro_batches
        )

    def _peak(self, piece: Piece) -> tuple[Value, Value, Value]:
        """Saved tensors, activation gradients and weight gradients at the top of one piece's backward."""
        if piece.block not in self._peaks:
            owner = self.pieces[piece].parameters.whole
            if piece.block == HEAD:
                owner = piece_parameters(self.math, self.workload, Piece(HEAD), self.axes).whole
            whole = self.workload.style.element_bytes * (owner // WEIGHT_FRACTION_UNIT)
            if piece.block != HEAD:
                whole = self._if(lambda state: state.reduces_per_micro_batch, whole)
            points = [
                (footprint_bytes(saved, self.shares), footprint_bytes(created, self.shares), whole * made)
                for saved, created, made in _backward_points(self.workload, piece.block)
            ]
            # Only an estimate shows the parts; elsewhere their sum is all that counts.
            if self.math is SCALARS:
                self._peaks[piece.block] = max(points, key=sum)
            else:
                self._peaks[piece.block] = (self.math.maximum(*(sum(point) for point in points)), 0, 0)
        return self._peaks[piece.block]

    def _piece_bytes(self, piece: Piece) -> _PieceBytes:
        parameters = piece_parameters(self.math, self.workload, piece, self.axes)

        def lasting(holding: Callable[[State], Holding]) -> Value:
            def size(state: State) -> Value:
                whole = parameters.gathered if state.gathers_per_micro_batch else parameters.whole
                return holding(state).whole * whole + holding(state).sharded * parameters.shard

            return self._by_state(size)

        recompute = FULL_RECOMPUTE if piece.recomputed else self.axes.recompute
        modes = (recompute,) if isinstance(recompute, int) else range(len(RECOMPUTE_MODES))
        kept = {mode: footprint_bytes(self.workload.retention(piece.block, mode).kept, self.shares) for mode in modes}
        recomputed = 0
        if self.pipeline.schedule.splits_backward:
            everything = footprint_bytes(self.workload.retention(piece.block, NO_RECOMPUTE).kept, self.shares)
            recomputed = self.math.maximum(everything - self.math.select(recompute, kept), 0)
        return _PieceBytes(
            parameters,
            lasting(lambda state: state.weights),
            lasting(lambda state: state.gradients),
            lasting(lambda state: state.master),
            lasting(lambda state: state.moments),
            self.math.select(recompute, kept),
            recomputed,
        )

    @cached_property
    def _outside_allocator(self) -> Value:
        axes, constants = self.axes, self.workload.constants
        groups = sum(self.math.where(size > 1, 1, 0) for size in (axes.dp, axes.tp, axes.cp, axes.ep, self.pipeline.pp))
        return round(constants.context_gib * GIB) + groups * round(constants.communicator_gib * GIB)

    def _by_state(self, value: Callable[[State], Value]) -> Value:
        if isinstance(self.axes.zero, int):
            return value(self.states[self.axes.zero])
        return self.math.select(self.axes.zero, {zero: value(state) for zero, state in self.states.items()})

    def _if(self, condition: Callable[[State], bool], value: Value) -> Value:
        return self._by_state(lambda state: value if condition(state) else 0)

    def _if_lazy(self, value: Value) -> Value:
        return self._if(lambda state: state.lazy_gradients, value)

    def _if_regathered(self, value: Value) -> Value:
        return self._if(lambda state: state.gathers_per_micro_batch == 2, value)
