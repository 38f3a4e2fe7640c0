"""A pipeline stage's memory, as the largest of the few moments in a step at which it can peak."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ..arithmetic import SCALARS, Arithmetic, Truth, Value, ceil_div
from ..axes import FULL_RECOMPUTE, RECOMPUTE_MODES, ZERO_STAGES, Axes
from ..frameworks.base import Holding, State
from ..graph.blocks import EMBEDDING, HEAD, Block
from ..graph.ops import footprint_bytes, token_shares
from ..graph.retention import WEIGHT_FRACTION_UNIT, BackwardPoint, backward_points
from ..pipeline.shape import UNLIMITED, Piece, Pipeline
from ..values import GIB, MIB
from ..workload import Workload, per_workload
from .parameters import Parameters, piece_parameters

WORKSPACE_BYTES = 64 * MIB  # cuBLAS keeps 32 MiB for the forward thread and 32 for the backward one


class StageLoad(NamedTuple):
    """What a stage holds, whatever the axes."""

    pieces: Counter[Piece]
    in_flight: Counter[tuple[Piece, int]]  # how many such pieces hold that many micro-batches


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


def stage_load(workload: Workload, pipeline: Pipeline, stage: int) -> StageLoad:
    load = StageLoad(Counter(), Counter())
    flight = pipeline.in_flight[stage]
    # To pair a forward with a backward, a schedule that is not built for it keeps one more chunk in flight.
    paired = workload.overlaps_experts(pipeline, False) and not pipeline.schedule.pairs_passes
    for index, slot in enumerate(pipeline.slots_of(stage)):
        for piece, count in pipeline.contents[slot].items():
            held = flight.awaiting_backward[index] if piece.block == HEAD else flight.held[index]
            load.pieces[piece] += count
            load.in_flight[piece, min(held + (paired and index == 0 and pipeline.pp > 1), UNLIMITED)] += count
    return load


def heaviest_loads(workload: Workload, pipeline: Pipeline) -> list[StageLoad]:
    """The stages that can be the fullest: those that no other matches or exceeds in every piece."""

    def covers(larger: dict[Piece, list[int]], smaller: dict[Piece, list[int]]) -> bool:
        return all(
            len(counts) <= len(larger.get(piece, ())) and all(map(int.__le__, counts, larger[piece]))
            for piece, counts in smaller.items()
        )

    kept: list[tuple[dict[Piece, list[int]], StageLoad]] = []
    for stage in range(pipeline.pp):
        load = stage_load(workload, pipeline, stage)
        counts: dict[Piece, list[int]] = {}
        for piece, held in sorted(load.in_flight.elements(), key=lambda item: -item[1]):
            counts.setdefault(piece, []).append(held)
        if not any(covers(other, counts) for other, _ in kept):
            kept = [*(entry for entry in kept if not covers(counts, entry[0])), (counts, load)]
    return [load for _, load in kept]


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


class MemoryTerms:
    """The terms of one pipeline over `axes`.

    Every term grows with the micro-batch size and shrinks with more recompute, except through `accumulates` and
    `extra_in_flight`. The solver passes the least that those two can be, and so gets a true lower bound.
    """

    def __init__(
        self,
        math: Arithmetic,
        workload: Workload,
        pipeline: Pipeline,
        axes: Axes,
        accumulates: Truth | None = None,
        extra_in_flight: Value | None = None,
    ):
        self.math, self.workload, self.pipeline, self.axes = math, workload, pipeline, axes
        micro_batches = workload.candidate(math, pipeline, axes).micro_batches
        self.micro_batches = ceil_div(micro_batches, pipeline.schedule.copies)
        self.accumulates = micro_batches > 1 if accumulates is None else accumulates
        if extra_in_flight is None and pipeline.schedule.vpp is None:
            extra_in_flight = workload.framework.round_size(math, micro_batches, pipeline.pp) - pipeline.pp
        self.extra_in_flight = 0 if extra_in_flight is None else extra_in_flight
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
        lazy_gradients = self._if(lambda state: state.lazy_gradients, gradients)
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
        for piece in layers:
            saved, created, weight_gradient = self._peak(piece)
            held, buffers = past_loss - self.pieces[piece].kept, beside_layer + weight_gradient
            moments.append(Moment(weights, early_gradients, held + saved, created, buffers))
            if any(state.lazy_gradients for state in self.states.values()):
                moments.append(Moment(late_weights, gradients, drained + saved, created, buffers))
        if Piece(EMBEDDING) in load.pieces:
            table = ends if rooted else self.pieces[Piece(EMBEDDING)].parameters.dense
            shard = self._if(lambda state: state.lazy_gradients, 4 * ceil_div(table, self.axes.shard_size))
            reduced = self._by_state(lambda state: state.reduce_bytes * table if state.reduces_per_micro_batch else 0)
            buffers = always + reduced + self.math.maximum(size * table - shard, 0)
            last_weights = self._if(lambda state: state.gathers_per_micro_batch != 1, weights)
            moments.append(Moment(last_weights, gradients, drained, 0, buffers))
        return moments or [Moment(weights, gradients, 0, 0, always)]

    def _held(self, load: StageLoad, one_freed: Callable[[Piece], bool]) -> Value:
        """Saved activations, when backward has freed one micro-batch of the chosen pieces."""
        by_count: dict[int, Value] = {}
        for (piece, held), count in load.in_flight.items():
            if held := held - one_freed(piece):
                by_count[held] = by_count.get(held, 0) + count * self.pieces[piece].kept
        return sum(
            self.math.minimum(held + self.extra_in_flight, self.micro_batches) * kept for held, kept in by_count.items()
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
        return _PieceBytes(
            parameters,
            lasting(lambda state: state.weights),
            lasting(lambda state: state.gradients),
            lasting(lambda state: state.master),
            lasting(lambda state: state.moments),
            self.math.select(recompute, kept),
        )

    @cached_property
    def _outside_allocator(self) -> Value:
        axes, constants = self.axes, self.workload.constants
        groups = sum(self.math.where(size > 1, 1, 0) for size in (axes.dp, axes.tp, axes.cp, axes.ep, self.pipeline.pp))
        return round(constants.context_gib * GIB) + groups * round(constants.communicator_gib * GIB)

    def _by_state(self, value: Callable[[State], Value]) -> Value:
        return self.math.select(self.axes.zero, {zero: value(state) for zero, state in self.states.items()})

    def _if(self, condition: Callable[[State], bool], value: Value) -> Value:
        return self._by_state(lambda state: value if condition(state) else 0)

    def _if_regathered(self, value: Value) -> Value:
        return self._if(lambda state: state.gathers_per_micro_batch == 2, value)
