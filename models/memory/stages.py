"""A pipeline stage's memory, as the largest of the few moments in a step at which it can peak."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from ..architecture.blocks import EMBEDDING, HEAD, Block
from ..base.arithmetic import SCALARS, Arithmetic, Truth, Value, ceil_div
from ..base.values import GIB, MIB
from ..frameworks.state import Holding, State
from ..graph.ops import Share, footprint_bytes, token_shares
from ..graph.retention import WEIGHT_FRACTION_UNIT, BackwardPoint, backward_points
from ..layout.axes import FULL_RECOMPUTE, NO_RECOMPUTE, RECOMPUTE_MODES, ZERO_STAGES, Axes
from ..pipeline.shape import Piece, Pipeline
from ..workload.workload import Workload, per_workload
from .autocast import autocast_bytes_per_token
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


class _StageBytes(NamedTuple):
    """What several of a stage's moments share."""

    weights: Value
    gradients: Value
    early_gradients: Value  # when backward begins
    unreduced: Value  # the gradients that are reduced only after the layers'
    unit: Value  # parameters: of the largest layer, of the embedding and head together, and of the head
    ends: Value
    head: Value
    always: Value  # workspaces and buckets
    prefetch: Value  # the next layer's weights
    reducing: Value  # the previous layer's gradient, on its way
    drained: Value  # saved activations, when one micro-batch's backward is over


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
            sum(count * getattr(self.pieces[piece], part) for piece, count in load.pieces.items())
            for part in ("weights", "gradients", "master", "moments")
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
        stage = self._stage_bytes(load, weights, gradients)
        moments = [self._at_loss(load, stage, piece) for piece in load.pieces if piece.block == HEAD][:1]
        moments += self._in_layers(load, stage)
        if Piece(EMBEDDING) in load.pieces:
            moments += self._at_embedding(stage)
        return moments or [Moment(weights, gradients, 0, 0, stage.always)]

    def _stage_bytes(self, load: StageLoad, weights: Value, gradients: Value) -> _StageBytes:
        size, rooted = self.workload.style.element_bytes, self.workload.framework.keeps_vocabulary_gathered
        layers = [self.pieces[piece].parameters for piece in load.pieces if piece.block.is_layer]
        ends = [piece for piece in load.pieces if not piece.block.is_layer]
        unit = self.math.maximum(0, *(parameters.gathered for parameters in layers))
        ends_size = sum(self.pieces[piece].parameters.gathered for piece in ends)
        head = next((piece for piece in ends if piece.block == HEAD), None)
        # Without a reduction after each layer, weight gradients pass through scratch of one layer's size.
        scratch = size * self.math.maximum(0, *(parameters.one_of_each for parameters in layers))
        always = self._by_state(lambda state: state.bucket_bytes + (0 if state.reduces_per_micro_batch else scratch))
        return _StageBytes(
            weights,
            gradients,
            early_gradients=gradients - self._not_yet(gradients),
            unreduced=sum(self.pieces[piece].gradients for piece in ends if rooted or piece.block == EMBEDDING),
            unit=unit,
            ends=ends_size,
            head=0 if head is None else ends_size if head.borrowed else self.pieces[head].parameters.dense,
            always=WORKSPACE_BYTES + always,
            prefetch=self._if_regathered(self.math.where(self.axes.shard_size > 1, size * unit, 0)),
            reducing=self._reducing(unit),
            drained=self._held(load, lambda piece: True),
        )

    def _at_loss(self, load: StageLoad, stage: _StageBytes, piece: Piece) -> Moment:
        saved, created, weight_gradient = self._peak(piece)
        gathered = stage.ends if self.workload.framework.keeps_vocabulary_gathered else stage.head
        buffers = self._if_regathered(self.workload.style.element_bytes * gathered) + stage.prefetch + weight_gradient
        held = self._held(load, lambda piece: False) - self.pieces[piece].kept
        return Moment(stage.weights, stage.early_gradients, held + saved, created, stage.always + buffers)

    def _in_layers(self, load: StageLoad, stage: _StageBytes) -> Iterator[Moment]:
        """Early in backward activations are at their most; with lazy gradients, late in it gradients are."""
        size, rooted = self.workload.style.element_bytes, self.workload.framework.keeps_vocabulary_gathered
        # The head's gradient waits for the root's reduction; Transformer Engine caches a stand-in of the same size.
        keeps_head_gradient = rooted or self.workload.style.accumulates_in_gemm
        beside = stage.always + stage.prefetch + stage.reducing + size * stage.head * keeps_head_gradient
        beside = beside + self._if_regathered(size * (stage.unit + stage.ends * rooted))
        past_loss, postponing = self._held(load, lambda piece: piece.block == HEAD), self._held_when_postponed(load)
        for piece in (piece for piece in load.pieces if piece.block.is_layer):
            saved, created, weight_gradient = self._peak(piece)
            own, buffers = self.pieces[piece], beside + weight_gradient
            held = past_loss - own.kept
            if self.pipeline.schedule.splits_backward:
                held = self.math.maximum(held, postponing - own.kept - own.recomputed)
            if not any(state.lazy_gradients for state in self.states.values()):
                yield Moment(stage.weights, stage.early_gradients, held + saved, created, buffers)
                continue
            # The last layer has no reduction beside it. The one before has, but the last one's tensors are gone.
            freed = own.kept + self._weights_left(0, size * own.parameters.gathered)
            spared = self._if_lazy(self.math.minimum(stage.reducing, freed)) if load.pieces[piece] > 1 else 0
            yield Moment(stage.weights, stage.early_gradients, held + saved, created, buffers - spared)
            # Likewise the first layer has nothing to prefetch, and the second has one gradient shard fewer.
            missing = self._not_yet(stage.unreduced + own.gradients + self.math.minimum(own.gradients, stage.prefetch))
            weights = self._weights_left(stage.weights, size * (stage.unit + stage.ends))
            yield Moment(weights, stage.gradients - missing, stage.drained + saved, created, buffers)

    def _at_embedding(self, stage: _StageBytes) -> Iterator[Moment]:
        size, table = self.workload.style.element_bytes, self.pieces[Piece(EMBEDDING)].parameters.dense
        if self.workload.framework.keeps_vocabulary_gathered:
            # Tied, the head's gradient and the embedding's are added into a third tensor.
            made = stage.ends + 2 * table * self.workload.model.tied_embeddings
            buffers = stage.always + stage.reducing + self._if_regathered(size * stage.ends) + size * made
            gradients, table = stage.gradients - self._not_yet(stage.unreduced), stage.ends
            yield Moment(self._weights_left(stage.weights, size * stage.ends), gradients, stage.drained, 0, buffers)
        # Its reduction: the gradient is copied into a buffer, and freed before its shard exists.
        shard = self._if_lazy(4 * ceil_div(table, self.axes.shard_size))
        buffers = stage.always + self._reducing(table) + self.math.maximum(size * table - shard, 0)
        yield Moment(self._weights_left(stage.weights, 0), stage.gradients, stage.drained, 0, buffers)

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
        kept = {mode: self._kept(piece.block, mode) for mode in modes}
        recomputed = 0
        if self.pipeline.schedule.splits_backward:
            everything = self._kept(piece.block, NO_RECOMPUTE)
            recomputed = self.math.maximum(everything - self.math.select(recompute, kept), 0)
        gradients = lasting(lambda state: state.gradients)
        if any(state.buckets_all_gradients for state in self.states.values()):
            buckets = self.math.where(self.axes.dp > 1, gradients, 0)
            gradients = gradients + self._if(lambda state: state.buckets_all_gradients, buckets)
        return _PieceBytes(
            parameters,
            lasting(lambda state: state.weights),
            gradients,
            lasting(lambda state: state.master),
            lasting(lambda state: state.moments),
            self.math.select(recompute, kept),
            recomputed,
        )

    def _kept(self, block: Block, recompute: int) -> Value:
        workload = self.workload
        kept = footprint_bytes(workload.retention(block, recompute).kept, self.shares)
        if not any(state.autocasts for state in self.states.values()):
            return kept
        more = autocast_bytes_per_token(workload.model, workload.style, block, recompute == FULL_RECOMPUTE)
        return kept + self._if(lambda state: state.autocasts, more * self.shares[Share.WHOLE])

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

    def _not_yet(self, gradients: Value) -> Value:
        """Lazy gradients do not exist until the first micro-batch's backward reaches them."""
        return self.math.where(self.accumulates, 0, self._if_lazy(gradients))

    def _weights_left(self, weights: Value, still_needed: Value) -> Value:
        """Weights that are gathered for one micro-batch go as backward passes them."""
        return self._by_state(lambda state: still_needed if state.gathers_per_micro_batch == 1 else weights)

    def _reducing(self, parameters: Value) -> Value:
        return self._by_state(lambda state: state.reduce_bytes * parameters if state.reduces_per_micro_batch else 0)

    def _if_lazy(self, value: Value) -> Value:
        return self._if(lambda state: state.lazy_gradients, value)

    def _if_regathered(self, value: Value) -> Value:
        return self._if(lambda state: state.gathers_per_micro_batch == 2, value)
