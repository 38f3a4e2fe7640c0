"""The pieces on each pipeline stage, and the micro-batches that each holds, whatever the layout's other axes."""

from collections import Counter
from operator import le
from typing import NamedTuple

from ..pipeline.shape import UNLIMITED, Piece, Pipeline
from ..workload.setup import Setup


class Held(NamedTuple):
    """Micro-batches whose saved tensors a piece holds, when there are plenty to run. Memory grows with each field."""

    at_fullest: int  # when its stage is fullest
    limit: int  # of `at_fullest`, however long an interleaved schedule's rounds are
    when_postponed: int  # when the most weight gradients are postponed
    postponed: int
    paired: int  # one more, where there is an all-to-all between experts to hide


StagePieces = Counter[tuple[Piece, Held]]


def holds_a_pair(setup: Setup, pipeline: Pipeline) -> bool:
    """To pair a forward with a backward, a schedule that is not built for it keeps one more chunk in flight."""
    return pipeline.pp > 1 and not pipeline.schedule.pairs_passes and setup.overlaps_experts(pipeline, False)


def stage_pieces(setup: Setup, pipeline: Pipeline, stage: int) -> StagePieces:
    pieces, schedule, paired = StagePieces(), pipeline.schedule, holds_a_pair(setup, pipeline)
    for index, slot in enumerate(pipeline.slots_of(stage)):
        counts = pipeline.in_flight[slot]
        # Longer rounds fill every interleaved chunk but the last, which holds only what the warm-up leaves for it.
        limit = 0 if schedule.vpp else UNLIMITED if index < pipeline.vpp - 1 else 2 * (pipeline.pp - stage) - 1
        for piece, count in pipeline.contents[slot].items():
            held, late, postponed = counts.held, counts.held_when_postponed, counts.postponed
            if piece.block.role == "head":  # the logits are freed with the input gradient
                held, late, postponed = counts.awaiting_backward, late - postponed, 0
            late *= schedule.splits_backward
            pieces[piece, Held(held, max(held, limit), late, postponed, paired and index == 0)] += count
    return pieces


def heaviest_stages(setup: Setup, pipeline: Pipeline) -> list[StagePieces]:
    """The stages that can be the fullest: those that no other matches or exceeds in every piece."""

    def covers(larger: dict[Piece, list[int]], smaller: dict[Piece, list[int]]) -> bool:
        return all(
            len(counts) <= len(larger.get(piece, ())) and all(map(le, counts, larger[piece]))
            for piece, counts in smaller.items()
        )

    kept: list[tuple[dict[Piece, list[int]], StagePieces]] = []
    for stage in range(pipeline.pp):
        pieces = stage_pieces(setup, pipeline, stage)
        counts: dict[Piece, list[int]] = {}
        for (piece, held), count in sorted(pieces.items(), key=lambda item: item[0][1], reverse=True):
            counts.setdefault(piece, []).extend(held * count)
        if not any(covers(other, counts) for other, _ in kept):
            kept = [*(entry for entry in kept if not covers(counts, entry[0])), (counts, pieces)]
    return [pieces for _, pieces in kept]
