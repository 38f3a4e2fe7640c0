"""A stage's instants under an engine that reduces gradients through flat buckets, as DeepSpeed's ZeRO does."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from ..base.arithmetic import N, Value
from ..frameworks.state import State
from ..pipeline.shape import Piece
from .instants import WORKSPACE_BYTES, Instant, StageBytes
from .lasting import bytes_of
from .parameters import TRAINED, largest_weight


class _Phase(NamedTuple, Generic[N]):
    gradients: Value[N]
    buffers: Value[N]


class _Phases(NamedTuple, Generic[N]):
    """What the engine holds as a step's last micro-batch goes backward, and afterwards."""

    at_loss: _Phase[N]
    early: _Phase[N]
    late: _Phase[N]
    stepping: _Phase[N]


class BucketedStage(StageBytes[N]):
    """The fullest rank's. That is the one whose shard holds the last layers, as it is the first to get gradients."""

    def settled(self) -> Value[N]:
        standing = self.pieces.if_state(
            lambda state: bool(state.buckets and state.buckets.standing), self.lasting.gradients
        )
        return self.lasting.weights + standing

    def instants(self) -> list[Instant[N]]:
        pieces, math = self.pieces, self.math
        largest = math.maximum(0, *(self._largest(piece) for piece in self.counts))
        by_state = {state: self._phases(state, largest) for state in pieces.states.values()}

        def chosen(phase: int) -> _Phase[N]:
            gradients = pieces.by_state(lambda state: by_state[state][phase].gradients)
            return _Phase(gradients, WORKSPACE_BYTES + pieces.by_state(lambda state: by_state[state][phase].buffers))

        phases: _Phases[N] = _Phases._make(map(chosen, range(len(_Phases._fields))))
        return [*self._in_backward(phases), self._instant(phases.stepping, 0, 0, self.orthogonalising)]

    def _in_backward(self, phases: _Phases[N]) -> Iterator[Instant[N]]:
        pieces, tied = self.pieces, self.setup.model.tied_embeddings
        waiting: Value[N] = 0  # a tied head's gradient, until the embedding's is added to it
        if head := self.head:
            peak, gradient = pieces.backward_peak(head), self.size * self._largest(Piece(head.block))
            saved = self.saved.when_freed(lambda piece: False) - pieces.of[head].kept
            yield self._instant(phases.at_loss, saved + peak.saved, peak.activation_gradients, peak.weight_gradients)
            yield self._instant(phases.early, saved, 0, gradient)
            waiting = gradient * tied
        left = self.saved.when_freed(lambda piece: True)
        for piece in self.layers:
            peak, buffers = pieces.backward_peak(piece), waiting + self.size * self._largest(piece) + self.dequantized
            yield self._instant(phases.early, self.saved.beside(piece) + peak.saved, peak.activation_gradients, buffers)
            yield self._instant(phases.late, left + peak.saved, peak.activation_gradients, buffers)
        if self.embedding:  # tied, the two gradients are added into a third tensor
            yield self._instant(phases.late, left, 0, self.size * self._largest(self.embedding) + 2 * waiting)

    def _phases(self, state: State, largest: Value[N]) -> _Phases[N]:
        assert state.buckets
        math, of, buckets, offload = self.math, self.pieces.of, state.buckets, self.setup.stack.offload
        trained: Value[N] = sum(count * of[piece].trained.whole for piece, count in self.counts.items())
        shard: Value[N] = sum(count * of[piece].trained.shard for piece, count in self.counts.items())
        size, staying = state.reduce_bytes, 1 - offload.optimizer
        spread = self.pieces.axes.sharding.shard_size > 1
        held = size * buckets.elements * buckets.at_once
        # A bucket that several ranks own parts of is flattened once more for its collective.
        flattened = math.where(spread, size * math.minimum(trained, buckets.elements), 0) * buckets.filled_in_backward
        stepped = shard if state.stepping.sharded else trained
        stepped = math.minimum(stepped, buckets.step_elements) if buckets.step_elements else stepped
        stepping = bytes_of(stepped, state.stepping.total * staying)

        if buckets.standing:
            shards, gathers = bytes_of(shard, size * staying), offload.weights > 0 or spread
            weights: Value[N] = sum(count * of[piece].gathered for piece, count in self.counts.items())
            in_use = math.maximum(0, *(of[piece].gathered for piece in self.counts))
            late = math.minimum(weights, in_use + self.size * buckets.prefetch_elements)
            early = math.minimum(weights, math.maximum(late, self.size * buckets.live_elements))
            early, late = math.where(gathers, early, 0), math.where(gathers, late, 0)
            buffers = early, early + flattened, late, stepping
            return _Phases._make(_Phase(shards, held + each) for each in buffers)

        # A partition takes whole tensors. Offloaded, it has only a buffer through which the largest is accumulated.
        partition = bytes_of(math.maximum(shard, largest), size * staying) if buckets.at_once else size * trained
        passage = size * largest if offload.optimizer else 0
        carried = math.where(self.accumulates, size * trained if state.gradients.whole else partition, 0)
        step = _Phase(partition, passage + stepping)
        if not buckets.filled_in_backward:
            return _Phases(
                _Phase(carried, passage), _Phase(carried, passage), _Phase(size * trained, passage + held), step
            )
        # Each backward pass fills a partition of its own. Whole gradients are freed as they are copied into it.
        late = math.maximum(carried, partition) if state.gradients.whole else carried + partition
        # Where only the last micro-batch reduces, the buckets that the first made are not freed until then.
        left_over = math.where(self.accumulates, held, 0) if state.gradients.whole else 0
        return _Phases(
            _Phase(carried, passage + left_over),
            _Phase(carried + partition, passage + held + flattened),
            _Phase(late, passage + held),
            step,
        )

    def _largest(self, piece: Piece) -> Value[N]:
        return largest_weight(self.math, self.setup, piece, self.pieces.axes.mesh, TRAINED)

    def _instant(self, phase: _Phase[N], saved: Value[N], made: Value[N], buffers: Value[N]) -> Instant[N]:
        """A second partition, and the ends of tensors that overhang one, count as buffers."""
        gradients = self.math.minimum(phase.gradients, self.lasting.gradients)
        buffers = buffers + phase.buffers + self.fetched + phase.gradients - gradients
        return Instant(self.lasting.weights, gradients, saved, made, buffers)
