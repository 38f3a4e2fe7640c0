"""The few instants in a step at which a stage's memory can peak."""

from collections.abc import Iterator
from functools import cached_property
from typing import Generic, NamedTuple

from ..base.arithmetic import N, Value, ceil_div
from ..base.values import MIB
from ..pipeline.shape import Piece
from .lasting import Lasting, bytes_of
from .parameters import FROZEN_MATRICES, largest_matrix, largest_weight
from .pieces import PieceTerms
from .saved import Saved

WORKSPACE_BYTES = 64 * MIB  # cuBLAS keeps 32 MiB for the forward thread and 32 for the backward one
NEWTON_SCHULZ_BYTES = 12  # for each element of a matrix: its fp32 update, and four 16-bit products and sums


class Instant(NamedTuple, Generic[N]):
    """What is allocated then, beside the optimizer's state."""

    weights: Value[N]
    gradients: Value[N]
    activations: Value[N]
    activation_gradients: Value[N]
    buffers: Value[N]  # gathered layers, weight gradients on their way, buckets, workspaces
    on_other_streams: Value[N] = 0  # the part of `buffers` that collectives use

    @property
    def total(self) -> Value[N]:
        return self.weights + self.gradients + self.activations + self.activation_gradients + self.buffers


class StageBytes(Generic[N]):
    """What a stage's instants are made of, however its gradients are reduced."""

    def __init__(self, pieces: PieceTerms[N], saved: Saved[N], accumulates: Value[N]):
        self.pieces, self.saved, self.accumulates, self.math = pieces, saved, accumulates, pieces.math
        self.setup, self.size, self.counts = pieces.setup, pieces.setup.stack.style.element_bytes, saved.counts
        self.layers = [piece for piece in self.counts if piece.block.is_layer]
        self.ends = [piece for piece in self.counts if not piece.block.is_layer]
        self.head = next((piece for piece in self.ends if piece.block.role == "head"), None)
        self.embedding = embedding if (embedding := Piece(pieces.pipeline.blocks.embedding)) in self.counts else None
        self.lasting: Lasting[N] = Lasting._make(
            sum(count * pieces.of[piece].lasting[part] for piece, count in self.counts.items())
            for part in range(len(Lasting._fields))
        )
        if any(state.owns_whole_matrices for state in pieces.states.values()):
            self.lasting = self._on_fullest_owner(self.lasting)
        self.layer_bytes = self.math.maximum(0, *(pieces.of[piece].gathered for piece in self.layers))

    def pooled(self, instants: list[Instant[N]]) -> Value[N] | None:
        """The allocator has a pool for each stream. The sum of their peaks, beside the optimizer's state, if known."""
        return None

    @cached_property
    def dequantized(self) -> Value[N]:
        """An nf4 matrix is widened for each of its matmuls."""
        if not (self.setup.stack.lora and self.setup.stack.lora.base_dtype == "nf4"):
            return 0
        math, mesh = self.math, self.pieces.axes.mesh
        sizes = (largest_weight(math, self.setup, piece, mesh, FROZEN_MATRICES) for piece in self.layers)
        return self.size * math.maximum(0, *sizes)

    @cached_property
    def fetched(self) -> Value[N]:
        """Offloaded weights that no gather brings in still come back, a layer ahead of the one that computes."""
        if not self.setup.stack.offload.weights:
            return 0
        largest = self.math.maximum(0, *(self.pieces.of[piece].gathered for piece in self.counts))
        return self.pieces.if_state(lambda state: not state.gathers_per_micro_batch, largest + self.layer_bytes)

    @cached_property
    def orthogonalising(self) -> Value[N]:
        if self.setup.stack.optimizer.name != "muon":
            return 0
        return NEWTON_SCHULZ_BYTES * self.math.maximum(self._largest_matrix(False), self._largest_matrix(True))

    def _largest_matrix(self, routed: bool) -> Value[N]:
        math, mesh = self.math, self.pieces.axes.mesh
        return math.maximum(0, *(largest_matrix(math, self.setup, piece, mesh, routed) for piece in self.layers))

    def _on_fullest_owner(self, lasting: Lasting[N]) -> Lasting[N]:
        """Dealt out by size, whole matrices leave no rank more than its even share and the rest of the largest."""
        mesh, sharding = self.pieces.axes.mesh, self.pieces.axes.sharding
        excess: Value[N] = 0
        for routed, ranks in ((False, sharding.shard_size), (True, sharding.expert_shard_size(self.math, mesh))):
            largest = self._largest_matrix(routed)
            excess = excess + largest - largest // ranks

        def more(part: str) -> Value[N]:
            return self.pieces.by_state(
                lambda state: bytes_of(
                    excess, getattr(state.keeping("matrices"), part).sharded * state.owns_whole_matrices
                )
            )

        return lasting._replace(master=lasting.master + more("master"), moments=lasting.moments + more("moments"))


class Stage(StageBytes[N]):
    """One stage through a backward pass: at the loss, in its layers, at the embedding, and in the optimizer's step.

    The "ends" are the embedding and the head. Where they form the root unit, they are gathered and reduced together.
    """

    def __init__(self, pieces: PieceTerms[N], saved: Saved[N], accumulates: Value[N]):
        super().__init__(pieces, saved, accumulates)
        math, of, ends = self.math, pieces.of, self.ends
        self.has_root = self.setup.framework.keeps_vocabulary_gathered
        self.end_bytes: Value[N] = sum(of[piece].gathered for piece in ends)
        self.trained_ends: Value[N] = sum(of[piece].trained.gathered for piece in ends)
        self.head_bytes: Value[N] = 0
        self.head_gradient: Value[N] = 0
        if head := self.head:
            self.head_bytes = self.end_bytes if head.borrowed else self.size * of[head].parameters.dense
            self.head_gradient = self.size * (self.trained_ends if head.borrowed else of[head].trained.dense)

        # Without a reduction after each layer, weight gradients pass through scratch of one layer's size.
        scratch = self.size * math.maximum(0, *(of[piece].trained.one_of_each for piece in self.layers))
        self.standing_buffers = (
            WORKSPACE_BYTES + self.fetched + pieces.if_state(lambda state: not state.reduces_per_micro_batch, scratch)
        )
        self.early_gradients = self.lasting.gradients - self._not_yet_made(self.lasting.gradients)
        self.reduced_last: Value[N] = sum(
            of[piece].lasting.gradients for piece in ends if self.has_root or piece.block.role == "embedding"
        )
        # With nothing to gather from, a layer is prefetched only if it comes from the host.
        travels = self.setup.stack.offload.weights > 0 or pieces.axes.sharding.shard_size > 1
        self.prefetched_layer = self._if_regathered(math.where(travels, self.layer_bytes, 0))
        trained_layer = math.maximum(0, *(of[piece].trained.gathered for piece in self.layers))
        self.reducing_layer = self._reduction_buffer(trained_layer)
        self.saved_after_backward = saved.when_freed(lambda piece: True)

    def settled(self) -> Value[N]:
        """What is allocated once, beside the optimizer's state, and so leaves no fragments."""
        lasting = self.lasting
        return self.pieces.by_state(
            lambda state: (
                (lasting.weight_shards if state.copies_parameters else lasting.weights)
                + lasting.gradients * (not state.lazy_gradients)
            )
        )

    def pooled(self, instants: list[Instant[N]]) -> Value[N] | None:
        """Gathers, reductions and gradients' shards are on streams of their own, and reuse no activation's block."""
        if not any(state.copies_parameters for state in self.pieces.states.values()):
            return None
        math, of = self.math, self.pieces.of
        unit = self.trained_ends if self.has_root else math.maximum(0, *(of[end].trained.gathered for end in self.ends))
        gathered = self.end_bytes if self.has_root else math.maximum(0, *(of[end].gathered for end in self.ends))
        reductions = math.maximum(self.reducing_layer, self._reduction_buffer(unit))
        gathers = math.maximum(gathered, self.layer_bytes) + self.layer_bytes
        computing = math.maximum(*(each.total - each.gradients - each.on_other_streams for each in instants))
        pools = computing + self.lasting.gradients + reductions + gathers
        spread = self.pieces.axes.sharding.shard_size > 1
        return self.pieces.if_state(lambda state: state.copies_parameters, math.where(spread, pools, 0))

    def instants(self) -> list[Instant[N]]:
        instants = [self._at_loss(self.head)] if self.head else []
        instants += self._in_layers()
        if self.embedding:
            instants += self._at_embedding(self.embedding)
        lasting = self.lasting
        if self.setup.stack.optimizer.name == "muon" or any(
            state.stepping.total for state in self.pieces.states.values()
        ):
            cached = (
                self.standing_buffers + self.head_gradient if self.setup.stack.caches_head_gradient else WORKSPACE_BYTES
            )
            buffers = cached + lasting.stepping + self.orthogonalising
            instants.append(Instant(self._weights_left(0), lasting.gradients, 0, 0, buffers))
        return instants or [Instant(lasting.weights, lasting.gradients, 0, 0, self.standing_buffers)]

    def _at_loss(self, head: Piece) -> Instant[N]:
        peak = self.pieces.backward_peak(head)
        gathered = self._if_regathered(self.end_bytes if self.has_root else self.head_bytes)
        buffers = self.standing_buffers + gathered + self.prefetched_layer + peak.weight_gradients
        saved = self.saved.when_freed(lambda piece: False) - self.pieces.of[head].kept + peak.saved
        return Instant(
            self.lasting.weights, self.early_gradients, saved, peak.activation_gradients, buffers, self.prefetched_layer
        )

    def _in_layers(self) -> Iterator[Instant[N]]:
        """Early in backward activations are at their most; with lazy gradients, late in it gradients are."""
        math, weights = self.math, self.lasting.weights
        # The head's gradient waits for the root's reduction, or the kernel library caches a stand-in for it.
        keeps_head_gradient = self.has_root or self.setup.stack.caches_head_gradient
        travelling = self.prefetched_layer + self.reducing_layer
        beside = self.standing_buffers + travelling + self.dequantized
        beside = beside + self.head_gradient * keeps_head_gradient
        beside = beside + self._if_regathered(self.layer_bytes + self.end_bytes * self.has_root)
        for piece in self.layers:
            own, peak = self.pieces.of[piece], self.pieces.backward_peak(piece)
            saved, buffers = self.saved.beside(piece), beside + peak.weight_gradients
            early = Instant(
                weights, self.early_gradients, saved + peak.saved, peak.activation_gradients, buffers, travelling
            )
            if not any(state.lazy_gradients for state in self.pieces.states.values()):
                yield early
                continue
            # In the last layer's backward no reduction runs yet. In the next-to-last layer's one does, but the last
            # layer's saved tensors and gathered weights have been freed. The fuller of the two counts.
            freed = own.kept + self.pieces.if_state(lambda state: state.gathers_per_micro_batch == 1, own.gathered)
            spared = self._if_lazy(math.minimum(self.reducing_layer, freed)) if self.counts[piece] > 1 else 0
            yield early._replace(buffers=buffers - spared, on_other_streams=travelling - spared)
            # Likewise at the other end: the first layer prefetches nothing, and the second lacks one more gradient.
            gradient = own.lasting.gradients
            missing = self._not_yet_made(self.reduced_last + gradient + math.minimum(gradient, self.prefetched_layer))
            yield early._replace(
                weights=self._weights_left(self.layer_bytes + self.end_bytes),
                gradients=self.lasting.gradients - missing,
                activations=self.saved_after_backward + peak.saved,
            )

    def _at_embedding(self, embedding: Piece) -> Iterator[Instant[N]]:
        size, lasting, saved = self.size, self.lasting, self.saved_after_backward
        reduced = self.pieces.of[embedding].trained.dense
        if self.has_root:
            # Tied, the head's gradient and the embedding's are added into a third tensor.
            made = self.trained_ends + 2 * reduced * self.setup.model.tied_embeddings
            gathered, reduced = self.end_bytes, self.trained_ends
            buffers = self.standing_buffers + self.reducing_layer + self._if_regathered(gathered) + size * made
            gradients = lasting.gradients - self._not_yet_made(self.reduced_last)
            yield Instant(self._weights_left(gathered), gradients, saved, 0, buffers, self.reducing_layer)
        # The last reduction: the whole gradient is copied into a buffer, and freed before its shard is made.
        elements = ceil_div(reduced, self.pieces.axes.sharding.shard_size)
        shard = self.pieces.by_state(lambda state: bytes_of(elements, state.gradients.total * state.lazy_gradients))
        buffers = self.standing_buffers + self._reduction_buffer(reduced) + self.math.maximum(size * reduced - shard, 0)
        yield Instant(self._weights_left(0), lasting.gradients, saved, 0, buffers, self._reduction_buffer(reduced))

    def _not_yet_made(self, gradients: Value[N]) -> Value[N]:
        """Lazy gradients do not exist until the first micro-batch's backward reaches them. Their buckets do."""
        if any(state.buckets_all_gradients and state.lazy_gradients for state in self.pieces.states.values()):
            buckets = self.math.where(self.pieces.axes.mesh.dp > 1, gradients // 2, 0)
            gradients = gradients - self.pieces.if_state(lambda state: state.buckets_all_gradients, buckets)
        return self.math.where(self.accumulates, 0, self._if_lazy(gradients))

    def _weights_left(self, still_needed: Value[N]) -> Value[N]:
        """Weights that are gathered once for a micro-batch are freed as backward passes them."""
        weights, left = self.lasting.weights, self.lasting.weight_shards + still_needed
        return self.pieces.by_state(lambda state: left if state.gathers_per_micro_batch == 1 else weights)

    def _reduction_buffer(self, parameters: Value[N]) -> Value[N]:
        return self.pieces.by_state(
            lambda state: state.reduce_bytes * parameters if state.reduces_per_micro_batch else 0
        )

    def _if_lazy(self, value: Value[N]) -> Value[N]:
        return self.pieces.if_state(lambda state: state.lazy_gradients, value)

    def _if_regathered(self, value: Value[N]) -> Value[N]:
        return self.pieces.if_state(lambda state: state.gathers_per_micro_batch == 2, value)
