"""A model cut into chunks and dealt out to pipeline stages."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..architecture.blocks import Block, Blocks
from ..architecture.model import Architecture
from ..base.values import ScheduleName
from ..layout import schedules
from ..layout.schedules import CHUNK_LIMIT, SCHEDULES, Position, Schedule

UNLIMITED = 2**31  # in flight: every micro-batch there is
NO_SLOT = -1
DOWN, UP = 0, 1  # the two ways through the model: activations towards the loss, and their gradients back
LOSS_HALF_LAYERS = 3  # what the logits weigh, when choosing the moment at which a stage is fullest


class Piece(NamedTuple):
    """A block as one stage holds it."""

    block: Block
    recomputed: bool = False  # fully, whatever the layout's `recompute`
    borrowed: bool = False  # its vocabulary matrix is another piece's


class InFlight(NamedTuple):
    """A slot's micro-batches, when there are plenty to run."""

    held: int  # at its stage's fullest, until their weight gradients are done
    awaiting_backward: int  # at most, until their input gradients are done
    warmup: int  # forwards before its stage's first backward
    postponed: int  # at most: past their input gradients, but not their weight gradients
    held_when_postponed: int


def balanced_split(layers: int, chunks: int) -> tuple[int, ...]:
    """The layers left over go to the chunks just before the last: the ends carry the embedding and the loss."""
    each, left_over = divmod(layers, chunks)
    return tuple(each + (chunks - 1 - left_over <= chunk < chunks - 1) for chunk in range(chunks))


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A slot is one chunk on one stage, numbered `stage * slots_per_stage + index`."""

    blocks: Blocks
    mtp_layers: int
    schedule_name: ScheduleName
    pp: int
    vpp: int
    stage_layers: tuple[int, ...]
    recompute_layers: tuple[int, ...]

    @property
    def model(self) -> Architecture:
        return self.blocks.model

    @cached_property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.schedule_name]

    @cached_property
    def slots_per_stage(self) -> int:
        return self.vpp * self.schedule.copies

    def slots_of(self, stage: int) -> range:
        return range(stage * self.slots_per_stage, (stage + 1) * self.slots_per_stage)

    @cached_property
    def routes(self) -> list[list[int]]:
        """For each copy of the model, the slots that a micro-batch passes through."""
        width, down, up = self.slots_per_stage, range(self.pp), range(self.pp - 1, -1, -1)
        if not self.schedule.folded:
            return [[stage * width + index for index in range(width) for stage in down]]
        there, back = [stage * width for stage in down], [stage * width + 1 for stage in up]
        return [there, back] if self.schedule.copies == 2 else [there + back]

    @cached_property
    def chunk_of_slot(self) -> list[int]:
        chunks = {slot: chunk for route in self.routes for chunk, slot in enumerate(route)}
        return [chunks[slot] for slot in range(len(chunks))]

    @cached_property
    def neighbours(self) -> np.ndarray:
        """By way and slot: the slot that takes what this one's pass makes."""
        neighbours = np.full((2, len(self.chunk_of_slot)), NO_SLOT, dtype=np.int64)
        for route in self.routes:
            neighbours[DOWN, route[:-1]] = route[1:]
            neighbours[UP, route[1:]] = route[:-1]
        return neighbours

    def by_stage(self, by_slot: np.ndarray) -> np.ndarray:
        """Splits the last axis into the stage, and the slot within it."""
        return by_slot.reshape(*by_slot.shape[:-1], self.pp, self.slots_per_stage)

    def layers_of(self, stage: int) -> int:
        return sum(self.stage_layers[self.chunk_of_slot[slot]] for slot in self.slots_of(stage))

    @cached_property
    def contents(self) -> list[Counter[Piece]]:
        """The pieces in each slot. A stage recomputes the first layers of each chunk, as evenly as they go."""
        blocks = self.blocks.layers
        plain = {block: Piece(block) for block in set(blocks)}
        starts = [0, *accumulate(self.stage_layers)]
        contents = []
        for stage in range(self.pp):
            chunks = [self.chunk_of_slot[slot] for slot in self.slots_of(stage)]
            recomputed: Counter[int] = Counter()
            if count := self.recompute_layers[stage]:
                depths = sorted((depth, chunk) for chunk in chunks for depth in range(self.stage_layers[chunk]))
                recomputed.update(chunk for _, chunk in depths[:count])
            matrices: set[Block] = set()
            for chunk in chunks:
                if self.schedule.copies > 1:
                    matrices.clear()
                own, count = blocks[starts[chunk] : starts[chunk + 1]], recomputed[chunk]
                pieces = [Piece(block, True) for block in own[:count]] + [plain[block] for block in own[count:]]
                for block in self._ends_of(chunk):
                    matrix = self.blocks.embedding if self.model.tied_embeddings and block.role == "head" else block
                    # Where a schedule folds, a prediction module looks tokens up in its stage's first chunk.
                    beside_first = self.schedule.folded and chunk > 0 and block.role == "embedding"
                    pieces.append(Piece(block, borrowed=beside_first or (matrix in matrices and block.role != "mtp")))
                    matrices.add(matrix)
                contents.append(Counter(pieces))
        return contents

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(dict.fromkeys(piece for content in self.contents for piece in content))

    @cached_property
    def piece_counts(self) -> np.ndarray:
        """[slot, piece]."""
        return np.array([[content.get(piece, 0) for piece in self.pieces] for content in self.contents], dtype=float)

    @cached_property
    def first_pieces(self) -> list[int]:
        """For each slot, the index of the piece that its forward begins with."""
        embedding = Piece(self.blocks.embedding)
        first = [embedding if embedding in content else next(iter(content), None) for content in self.contents]
        return [self.pieces.index(piece) if piece else 0 for piece in first]

    @cached_property
    def shares_vocabulary_across_stages(self) -> bool:
        """Whether the first and last stages each hold the embedding, and must add up its gradients."""
        first, last = (self.routes[0][end] // self.slots_per_stage for end in (0, -1))
        return first != last and (self.model.tied_embeddings or self.mtp_layers > 0)

    @cached_property
    def in_flight(self) -> list[InFlight]:
        """By slot."""
        # In half layers. Every chunk weighs something, so that one with no layers still counts its embedding.
        weights = [2 * layers + 1 for layers in self.stage_layers]
        weights[-1] += LOSS_HALF_LAYERS
        return [
            counts
            for stage in range(self.pp)
            for counts in _in_flight(
                self.schedule_name,
                Position(stage, self.pp, self.vpp, 4 * self.pp, self.pp),
                tuple(weights[self.chunk_of_slot[slot]] for slot in self.slots_of(stage)),
            )
        ]

    def _ends_of(self, chunk: int) -> list[Block]:
        blocks = self.blocks
        ends = [blocks.embedding] if chunk == 0 else []
        if chunk == len(self.stage_layers) - 1:
            ends += [blocks.head, *[blocks.embedding, blocks.mtp, blocks.head] * self.mtp_layers]
        return ends


@lru_cache(maxsize=16384)
def _in_flight(schedule: ScheduleName, at: Position, weights: tuple[int, ...]) -> list[InFlight]:
    steps = np.frombuffer(SCHEDULES[schedule].order(at), dtype=np.int16)
    kind, own = steps - steps % CHUNK_LIMIT, (steps % CHUNK_LIMIT)[:, None] == np.arange(len(weights))

    def done(*kinds: int) -> np.ndarray:
        matches = np.logical_or.reduce([kind == one for one in kinds])
        return np.minimum(np.cumsum(own & matches[:, None], axis=0), at.micro_batches)

    def counts(row: np.ndarray) -> tuple[int, ...]:
        return tuple(UNLIMITED if count == at.micro_batches else count for count in row.tolist())

    forwards = done(schedules.FORWARD, schedules.PAIRED_FORWARD)
    backwards = done(schedules.BACKWARD, schedules.INPUT_GRADIENT)
    held = forwards - done(schedules.BACKWARD, schedules.WEIGHT_GRADIENT)
    postponed = held - (forwards - backwards)
    weight, postponed_weight = held @ np.array(weights), postponed @ np.array(weights)
    most_postponed = np.lexsort((weight, postponed_weight))[-1]
    by_chunk = map(
        InFlight,
        counts(np.maximum(held[np.argmax(weight)], 1)),
        counts((forwards - backwards).max(axis=0)),
        counts(forwards[np.argmax(backwards.any(axis=1))]),
        counts(postponed[most_postponed]),
        counts(held[most_postponed]),
    )
    return list(by_chunk)
