"""The saved activations of all the micro-batches that a stage has in flight, on its GPUs and on their hosts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Generic, NamedTuple

from ..base.arithmetic import N, Value
from ..pipeline.shape import UNLIMITED, Piece
from .in_flight import StagePieces
from .pieces import PieceBytes, PieceTerms

TRAVELLING_LAYERS = 2  # the one that computes, and one on its way to or from the host
# Kwai's interleaved pipeline offloads whole chunks: one is made, one leaves, one is used and one arrives.
TRAVELLING_CHUNKS = 4


class Rounds(NamedTuple, Generic[N]):
    micro_batches: Value[N]  # between two flushes, through one copy of the model
    size: Value[N]


class Saved(Generic[N]):
    def __init__(self, pieces: PieceTerms[N], held: StagePieces, rounds: Rounds[N]):
        self.pieces, self.held, self.rounds, self.math = pieces, held, rounds, pieces.math
        self.counts: Counter[Piece] = Counter()
        for (piece, _), count in held.items():
            self.counts[piece] += count
        self.on_host: Value[N] = 0
        self._travelling: Value[N] = 0
        if pieces.setup.stack.offload.activations:
            self.on_host = self._in_flight_bytes(lambda piece: False, lambda own: own.offloaded)
            self._travelling = self.math.minimum(self.on_host, self._most_travelling())

    def when_freed(self, one_freed: Callable[[Piece], bool]) -> Value[N]:
        """When backward has freed one micro-batch of the chosen pieces."""
        return self._in_flight_bytes(one_freed, lambda own: own.kept) + self._travelling

    def beside(self, layer: Piece) -> Value[N]:
        """Early in backward, all but what this layer's own backward works on."""
        own = self.pieces.of[layer]
        saved = self._past_loss - own.kept - own.offloaded
        if not self.pieces.pipeline.schedule.splits_backward:
            return saved
        return self.math.maximum(saved, self._when_postponed - own.kept - own.recomputed)

    @cached_property
    def _past_loss(self) -> Value[N]:
        return self.when_freed(lambda piece: piece.block.role == "head")

    @cached_property
    def _when_postponed(self) -> Value[N]:
        """A weight gradient needs its matmuls' inputs and output gradients: as much as a layer saves in all."""
        return sum(
            count * self.math.minimum(micro_batches, self.rounds.micro_batches) * size
            for (piece, held), count in self.held.items()
            for micro_batches, size in (
                (held.when_postponed, self.pieces.of[piece].kept),
                (held.postponed, self.pieces.of[piece].recomputed),
            )
            if micro_batches
        )

    def _most_travelling(self) -> Value[N]:
        of, pipeline = self.pieces.of, self.pieces.pipeline
        by_module = isinstance(self.pieces.setup.stack.offload.activations, tuple)
        if by_module or pipeline.schedule.vpp:
            return TRAVELLING_LAYERS * self.math.maximum(0, *(of[piece].offloaded for piece in self.counts))
        one_of_each = sum(count * of[piece].offloaded for piece, count in self.counts.items())
        return TRAVELLING_CHUNKS * one_of_each // pipeline.slots_per_stage

    def _in_flight_bytes(
        self, one_freed: Callable[[Piece], bool], size: Callable[[PieceBytes[N]], Value[N]]
    ) -> Value[N]:
        by_count: dict[tuple[int, int, int], Value[N]] = {}
        for (piece, held), count in self.held.items():
            if held.limit + held.paired > (freed := one_freed(piece)):
                key = held.at_fullest - freed, held.limit - freed, held.paired
                by_count[key] = by_count.get(key, 0) + count * size(self.pieces.of[piece])
        return sum(self._in_flight(*key) * each for key, each in by_count.items())

    def _in_flight(self, held: int, limit: int, paired: int) -> Value[N]:
        """Rounds of more than pp micro-batches add to an interleaved chunk's count, up to `limit`."""
        math = self.math
        if paired:
            more = self._in_flight(min(held + 1, UNLIMITED), limit, 0)
            return math.where(self.pieces.axes.mesh.ep > 1, more, self._in_flight(held, limit, 0))
        longer = self.rounds.size - max(held, self.pieces.pipeline.pp)
        count = math.minimum(held + math.maximum(longer, 0), limit) if limit > held else held
        return math.minimum(count, self.rounds.micro_batches)
