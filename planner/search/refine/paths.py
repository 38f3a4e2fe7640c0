"""The timeline's skeleton: each slot's first and last passes, and what must lie between them under any split."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....models.layout.schedules import CHUNK_LIMIT, FORWARD, Position
from ....models.pipeline.shape import DOWN, NO_SLOT, UP, Pipeline


class Pass(NamedTuple):
    way: int
    slot: int
    micro_batch: int


class Path(NamedTuple):
    """From the end of one pass to the end of another."""

    after: Pass | None  # None: the step's start
    to: Pass
    passes: np.ndarray  # by way and slot: how many it runs
    sends: np.ndarray  # likewise, of their results
    copies: np.ndarray | None = None  # likewise, of their activations over the host's link


def skeleton(pipeline: Pipeline, micro_batches: int, round_size: int) -> Iterator[Path]:
    """Of a schedule that keeps each backward pass whole."""
    slots, width = len(pipeline.chunk_of_slot), pipeline.slots_per_stage

    def once(one: Pass | None) -> np.ndarray:
        counts = np.zeros((2, slots), dtype=np.int64)
        if one:
            counts[one.way, one.slot] = 1
        return counts

    for stage in range(pipeline.pp):
        order = pipeline.schedule.order(Position(stage, pipeline.pp, pipeline.vpp, micro_batches, round_size))
        steps = np.frombuffer(order, dtype=np.int16)
        places = {
            (way, slot): np.flatnonzero((steps % CHUNK_LIMIT == slot % width) & is_way)[:micro_batches]
            for way, is_way in ((DOWN, steps < FORWARD + CHUNK_LIMIT), (UP, steps >= FORWARD + CHUNK_LIMIT))
            for slot in pipeline.slots_of(stage)
        }
        marked = [Pass(*key, batch) for key in places for batch in {0, micro_batches - 1}]
        earlier, done = None, once(None)
        for mark in sorted(marked, key=lambda one: places[one.way, one.slot][one.micro_batch]):
            now = once(None)
            for key, at in places.items():
                now[key] = at.searchsorted(places[mark.way, mark.slot][mark.micro_batch], side="right")
            stalls = (now - done - once(mark) + once(earlier)) * pipeline.schedule.blocking_sends
            yield Path(earlier, mark, now - done, stalls)
            if (sender := int(pipeline.neighbours[1 - mark.way, mark.slot])) != NO_SLOT:
                source = mark._replace(slot=sender)
                yield Path(source, mark, once(mark), once(source))
            earlier, done = mark, now

        # A forward waits for the copies of those before it, and a backward's copy for the pass before it to start.
        first, last = Pass(DOWN, stage * width, 0), Pass(UP, stage * width, micro_batches - 1)
        for turn in (places[UP, (stage + 1) * width - 1][0] - 1, places[DOWN, (stage + 1) * width - 1][-1]):
            copies = once(None)
            for (way, slot), at in places.items():
                copies[way, slot] = np.count_nonzero(at > turn) if way == UP else np.count_nonzero(at <= turn)
            forwards = {slot: at[at <= turn].max(initial=-1) for (way, slot), at in places.items() if way == DOWN}
            copies[DOWN, max(forwards, key=forwards.__getitem__)] -= 1
            yield Path(first, last, -once(first), once(None), copies)
