"""A pipeline stage's memory: the largest of the few instants in a step at which it can peak."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, NamedTuple

from ..base.arithmetic import Arithmetic, N, Value, ceil_div
from ..base.values import GIB, MIB
from ..layout.axes import Axes
from ..pipeline.shape import Piece, Pipeline
from ..workload.workload import Workload
from .in_flight import StagePieces
from .pieces import Lasting, PieceTerms

WORKSPACE_BYTES = 64 * MIB  # cuBLAS keeps 32 MiB for the forward thread and 32 for the backward one


class Instant(NamedTuple, Generic[N]):
    """What is allocated then, beside the optimizer's state."""

    weights: Value[N]
    gradients: Value[N]
    activations: Value[N]
    activation_gradients: Value[N]
    buffers: Value[N]  # gathered layers, weight gradients on their way, buckets, workspaces

    @property
    def total(self) -> Value[N]:
        return self.weights + self.gradients + self.activations + self.activation_gradients + self.buffers


class StageMemory(NamedTuple, Generic[N]):
    pieces: Counter[Piece]
    lasting: Lasting[N]
    instants: list[Instant[N]]
    allocated: Value[N]
    peak: Value[N]  # with what the allocator does not count


class MemoryTerms(Generic[N]):
    """The terms of one pipeline over `axes`.

    Every term grows with the micro-batch size and shrinks with more recompute, except through `accumulates` and
    `round_size`. The solver passes the least that those two can be, and so gets a true lower bound.
    """

    def __init__(
        self,
        math: Arithmetic[N],
        workload: Workload,
        pipeline: Pipeline,
        axes: Axes[N],
        accumulates: Value[N] | None = None,
        round_size: Value[N] | None = None,
    ):
        self.math, self.workload, self.pipeline, self.axes = math, workload, pipeline, axes
        candidate = workload.candidate(math, pipeline, axes)
        micro_batches = candidate.micro_batches
        self.micro_batches = ceil_div(micro_batches, pipeline.schedule.copies)
        self.accumulates = candidate.step_micro_batches > 1 if accumulates is None else accumulates
        if round_size is None and pipeline.schedule.vpp is None:
            round_size = workload.framework.round_size(math, micro_batches, pipeline.pp)
        self.round_size = pipeline.pp if round_size is None else round_size
        self.pieces = PieceTerms(math, workload, pipeline, axes)

    def stage(self, held: StagePieces) -> StageMemory[N]:
        stage, stack, constants = _Stage(self, held), self.workload.stack, self.workload.constants
        lasting, instants = stage.lasting, stage.instants()
        optimizer = lasting.master + lasting.moments
        allocated = optimizer + self.math.maximum(*(instant.total for instant in instants))
        settled = optimizer + self.pieces.if_state(
            lambda state: not state.lazy_gradients, lasting.weights + lasting.gradients
        )
        share = constants.fragmentation if stack.expandable_segments else constants.early_fragmentation
        fragments = (allocated - settled) // 1024 * round(1024 * share)
        if stage.head and not stack.expandable_segments:
            # A segment made for the logits is split up for smaller tensors, so the next logits need another.
            ops = self.workload.setup.graph(stage.head.block).ops
            scratch = (tensor for op in ops if op.module == "loss" for tensor in op.scratch)
            logits = max(scratch, key=lambda tensor: tensor.bytes_per_token)
            fragments = fragments + logits.bytes_per_token * self.pieces.tokens[logits.share]
        return StageMemory(stage.counts, lasting, instants, allocated, allocated + fragments + self._outside_allocator)

    def in_flight(self, held: int, limit: int) -> Value[N]:
        """Rounds of more than pp micro-batches add to an interleaved chunk's count, up to `limit`."""
        math, longer = self.math, self.round_size - max(held, self.pipeline.pp)
        count = math.minimum(held + math.maximum(longer, 0), limit) if limit > held else held
        return math.minimum(count, self.micro_batches)

    @cached_property
    def _outside_allocator(self) -> Value[N]:
        mesh, constants = self.axes.mesh, self.workload.constants
        groups = sum(self.math.where(size > 1, 1, 0) for size in (mesh.dp, mesh.tp, mesh.cp, mesh.ep, self.pipeline.pp))
        return round(constants.context_gib * GIB) + groups * round(constants.communicator_gib * GIB)


class _Stage(Generic[N]):
    """One stage through a backward pass: at the loss, in its layers, and at the embedding.

    The "ends" are the embedding and the head. Where they form the root unit, they are gathered and reduced together.
    """

    def __init__(self, terms: MemoryTerms[N], held: StagePieces):
        self.terms, self.held, self.math, self.pieces = terms, held, terms.math, terms.pieces
        self.size = terms.workload.stack.style.element_bytes
        self.has_root = terms.workload.framework.keeps_vocabulary_gathered
        self.counts: Counter[Piece] = Counter()
        for (piece, _), count in held.items():
            self.counts[piece] += count
        math, of, counts = self.math, self.pieces.of, self.counts
        self.lasting: Lasting[N] = Lasting._make(
            sum(count * getattr(of[piece].lasting, part) for piece, count in counts.items()) for part in Lasting._fields
        )
        self.layers = [piece for piece in counts if piece.block.is_layer]
        ends = [piece for piece in counts if not piece.block.is_layer]
        self.head = next((piece for piece in ends if piece.block.role == "head"), None)

        self.layer_parameters = math.maximum(0, *(of[piece].parameters.gathered for piece in self.layers))
        self.end_parameters: Value[N] = sum(of[piece].parameters.gathered for piece in ends)
        self.head_parameters: Value[N] = 0
        if self.head:
            self.head_parameters = self.end_parameters if self.head.borrowed else of[self.head].parameters.dense

        # Without a reduction after each layer, weight gradients pass through scratch of one layer's size.
        scratch = self.size * math.maximum(0, *(of[piece].parameters.one_of_each for piece in self.layers))
        self.standing_buffers = WORKSPACE_BYTES + self.pieces.by_state(
            lambda state: state.bucket_bytes + (0 if state.reduces_per_micro_batch else scratch)
        )
        self.early_gradients = self.lasting.gradients - self._not_yet_made(self.lasting.gradients)
        self.reduced_last: Value[N] = sum(
            of[piece].lasting.gradients for piece in ends if self.has_root or piece.block.role == "embedding"
        )
        next_layer = math.where(terms.axes.sharding.shard_size > 1, self.size * self.layer_parameters, 0)
        self.prefetched_layer = self._if_regathered(next_layer)
        self.reducing_layer = self._reduction_buffer(self.layer_parameters)
        self.saved_after_backward = self._saved(lambda piece: True)

    def instants(self) -> list[Instant[N]]:
        instants = [self._at_loss(self.head)] if self.head else []
        instants += self._in_layers()
        if (embedding := Piece(self.terms.pipeline.blocks.embedding)) in self.counts:
            instants += self._at_embedding(embedding)
        return instants or [Instant(self.lasting.weights, self.lasting.gradients, 0, 0, self.standing_buffers)]

    def _at_loss(self, head: Piece) -> Instant[N]:
        peak = self.pieces.backward_peak(head)
        gathered = self._if_regathered(self.size * (self.end_parameters if self.has_root else self.head_parameters))
        buffers = self.standing_buffers + gathered + self.prefetched_layer + peak.weight_gradients
        saved = self._saved(lambda piece: False) - self.pieces.of[head].kept + peak.saved
        return Instant(self.lasting.weights, self.early_gradients, saved, peak.activation_gradients, buffers)

    def _in_layers(self) -> Iterator[Instant[N]]:
        """Early in backward activations are at their most; with lazy gradients, late in it gradients are."""
        math, size, weights = self.math, self.size, self.lasting.weights
        # The head's gradient waits for the root's reduction, or the kernel library caches a stand-in for it.
        keeps_head_gradient = self.has_root or self.terms.workload.stack.caches_head_gradient
        beside = self.standing_buffers + self.prefetched_layer + self.reducing_layer
        beside = beside + size * self.head_parameters * keeps_head_gradient
        beside = beside + self._if_regathered(size * (self.layer_parameters + self.end_parameters * self.has_root))
        past_loss, postponing = self._saved(lambda piece: piece.block.role == "head"), self._saved_when_postponed()
        for piece in self.layers:
            own, peak = self.pieces.of[piece], self.pieces.backward_peak(piece)
            saved, buffers = past_loss - own.kept, beside + peak.weight_gradients
            if self.terms.pipeline.schedule.splits_backward:
                saved = math.maximum(saved, postponing - own.kept - own.recomputed)
            early = Instant(weights, self.early_gradients, saved + peak.saved, peak.activation_gradients, buffers)
            if not any(state.lazy_gradients for state in self.pieces.states.values()):
                yield early
                continue
            # In the last layer's backward no reduction runs yet. In the next-to-last layer's one does, but the last
            # layer's saved tensors and gathered weights have been freed. The fuller of the two counts.
            freed = own.kept + self._weights_left(0, size * own.parameters.gathered)
            spared = self._if_lazy(math.minimum(self.reducing_layer, freed)) if self.counts[piece] > 1 else 0
            yield early._replace(buffers=buffers - spared)
            # Likewise at the other end: the first layer prefetches nothing, and the second lacks one more gradient.
            gradient = own.lasting.gradients
            missing = self._not_yet_made(self.reduced_last + gradient + math.minimum(gradient, self.prefetched_layer))
            yield early._replace(
                weights=self._weights_left(weights, size * (self.layer_parameters + self.end_parameters)),
                gradients=self.lasting.gradients - missing,
                activations=self.saved_after_backward + peak.saved,
            )

    def _at_embedding(self, embedding: Piece) -> Iterator[Instant[N]]:
        size, lasting, saved = self.size, self.lasting, self.saved_after_backward
        reduced = self.pieces.of[embedding].parameters.dense
        if self.has_root:
            # Tied, the head's gradient and the embedding's are added into a third tensor.
            made = self.end_parameters + 2 * reduced * self.terms.workload.model.tied_embeddings
            gathered, reduced = size * self.end_parameters, self.end_parameters
            buffers = self.standing_buffers + self.reducing_layer + self._if_regathered(gathered) + size * made
            gradients = lasting.gradients - self._not_yet_made(self.reduced_last)
            yield Instant(self._weights_left(lasting.weights, gathered), gradients, saved, 0, buffers)
        # The last reduction: the whole gradient is copied into a buffer, and freed before its fp32 shard is made.
        shard = self._if_lazy(4 * ceil_div(reduced, self.terms.axes.sharding.shard_size))
        buffers = self.standing_buffers + self._reduction_buffer(reduced) + self.math.maximum(size * reduced - shard, 0)
        yield Instant(self._weights_left(lasting.weights, 0), lasting.gradients, saved, 0, buffers)

    def _saved(self, one_freed: Callable[[Piece], bool]) -> Value[N]:
        """Saved activations, when backward has freed one micro-batch of the chosen pieces."""
        by_count: dict[tuple[int, int], Value[N]] = {}
        for (piece, held), count in self.held.items():
            if held.limit > (freed := one_freed(piece)):
                key = held.at_fullest - freed, held.limit - freed
                by_count[key] = by_count.get(key, 0) + count * self.pieces.of[piece].kept
        return sum(self.terms.in_flight(*key) * kept for key, kept in by_count.items())

    def _saved_when_postponed(self) -> Value[N]:
        """A weight gradient needs its matmuls' inputs and output gradients: as much as a layer saves in all."""
        return sum(
            count * self.math.minimum(micro_batches, self.terms.micro_batches) * size
            for (piece, held), count in self.held.items()
            for micro_batches, size in (
                (held.when_postponed, self.pieces.of[piece].kept),
                (held.postponed, self.pieces.of[piece].recomputed),
            )
            if micro_batches
        )

    def _not_yet_made(self, gradients: Value[N]) -> Value[N]:
        """Lazy gradients do not exist until the first micro-batch's backward reaches them."""
        return self.math.where(self.terms.accumulates, 0, self._if_lazy(gradients))

    def _weights_left(self, weights: Value[N], still_needed: Value[N]) -> Value[N]:
        """Weights that are gathered once for a micro-batch are freed as backward passes them."""
        return self.pieces.by_state(lambda state: still_needed if state.gathers_per_micro_batch == 1 else weights)

    def _reduction_buffer(self, parameters: Value[N]) -> Value[N]:
        return self.pieces.by_state(
            lambda state: state.reduce_bytes * parameters if state.reduces_per_micro_batch else 0
        )

    def _if_lazy(self, value: Value[N]) -> Value[N]:
        return self.pieces.if_state(lambda state: state.lazy_gradients, value)

    def _if_regathered(self, value: Value[N]) -> Value[N]:
        return self.pieces.if_state(lambda state: state.gathers_per_micro_batch == 2, value)
