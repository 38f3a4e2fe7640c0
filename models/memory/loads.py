"""What each pipeline stage holds, whatever the layout's other axes."""

from collections import Counter
from operator import le
from typing import NamedTuple

from ..architecture.blocks import HEAD
from ..pipeline.shape import UNLIMITED, Piece, Pipeline
from ..workload.workload import Workload


class Flight(NamedTuple):
    """Micro-batches that a piece holds, when there are plenty to run. Memory grows with each field."""

    held: int  # when its stage is fullest
    limit: int  # of `held`, however long an interleaved schedule's rounds are
    held_when_postponed: int  # when the most weight gradients are postponed
    postponed: int


class StageLoad(NamedTuple):
    pieces: Counter[Piece]
    in_flight: Counter[tuple[Piece, Flight]]


def stage_load(workload: Workload, pipeline: Pipeline, stage: int) -> StageLoad:
    load = StageLoad(Counter(), Counter())
    counts, schedule = pipeline.in_flight[stage], pipeline.schedule
    # To pair a forward with a backward, a schedule that is not built for it keeps one more chunk in flight.
    paired = pipeline.pp > 1 and not schedule.pairs_passes and workload.overlaps_experts(pipeline, False)
    for index, slot in enumerate(pipeline.slots_of(stage)):
        # Longer rounds fill every interleaved chunk but the last, which holds only what the warm-up leaves for it.
        limit = 0 if schedule.vpp else UNLIMITED if index < pipeline.vpp - 1 else 2 * (pipeline.pp - stage) - 1
        for piece, count in pipeline.contents[slot].items():
            held, late, postponed = counts.held[index], counts.held_when_postponed[index], counts.postponed[index]
            if piece.block == HEAD:  # the logits go with the input gradient
                held, late, postponed = counts.awaiting_backward[index], late - postponed, 0
            held = min(held + (paired and index == 0), UNLIMITED)
            load.pieces[piece] += count
            load.in_flight[piece, Flight(held, max(held, limit), late * schedule.splits_backward, postponed)] += count
    return load


def heaviest_loads(workload: Workload, pipeline: Pipeline) -> list[StageLoad]:
    """The stages that can be the fullest: those that no other matches or exceeds in every piece."""

    def covers(larger: dict[Piece, list[int]], smaller: dict[Piece, list[int]]) -> bool:
        return all(
            len(counts) <= len(larger.get(piece, ())) and all(map(le, counts, larger[piece]))
            for piece, counts in smaller.items()
        )

    kept: list[tuple[dict[Piece, list[int]], StageLoad]] = []
    for stage in range(pipeline.pp):
        load = stage_load(workload, pipeline, stage)
        counts: dict[Piece, list[int]] = {}
        for (piece, flight), count in sorted(load.in_flight.items(), key=lambda item: item[0][1], reverse=True):
            counts.setdefault(piece, []).extend(flight * count)
        if not any(covers(other, counts) for other, _ in kept):
            kept = [*(entry for entry in kept if not covers(counts, entry[0])), (counts, load)]
    return [load for _, load in kept]
