"""A dependency-exact simulation of the forward and backward passes of one step.

Each stage has three resources: compute, its scale-up link and its scale-out link. Pipeline sends queue on a link, and
delay the collectives inside the next pass. Gradient sync is background traffic, which gets a link's idle time.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import njit

from ..values import ScheduleName
from .schedules import (
    BACKWARD,
    CHUNK_LIMIT,
    FORWARD,
    INPUT_GRADIENT,
    PAIRED_FORWARD,
    SCHEDULES,
    WEIGHT_GRADIENT,
    Position,
)
from .shape import NO_SLOT, Pipeline

# The columns of a slot's durations, in seconds. Pairs are (forward, backward); links are (scale-up, scale-out).
PASS_S = 0  # a pair; the backward is the input gradient
WEIGHT_GRADIENT_S = 2
LINK_USE_S = 3  # two pairs, by pass and then link
SEND_S = 7  # a pair
SEND_LINK = 9  # a pair
SYNC_S = 11  # gradient sync that may overlap the slot's last backward
SYNC_TAIL_S = 12  # its part that cannot begin before that backward ends
SYNC_LINK = 13
CONTENTION_S = 14  # what overlapped sync takes from compute
WEIGHTS_READY_S = 15  # when the slot's updated weights have been gathered
COLUMNS = 16

SEND = -1  # an event's kind, beside the steps'
_NO_EVENTS = np.empty((0, 6))


class Timeline(NamedTuple):
    start_s: np.ndarray  # by stage: of its first pass
    compute_end_s: np.ndarray
    end_s: np.ndarray  # when its overlapped gradient sync has drained
    events: np.ndarray  # rows of kind, slot, micro-batch, start, end, link


def micro_batches_by_slot(pipeline: Pipeline, micro_batches: int | np.ndarray) -> np.ndarray:
    """The last axis is the slot. Of an odd number, the first copy of the model takes one more."""
    copies = pipeline.schedule.copies
    copy_of_slot = np.arange(len(pipeline.chunk_of_slot)) % copies
    return (np.asarray(micro_batches)[..., None] + copies - 1 - copy_of_slot) // copies


def simulate(
    pipeline: Pipeline, durations: np.ndarray, micro_batches: int, round_size: int, record: bool = False
) -> Timeline:
    counts = micro_batches_by_slot(pipeline, micro_batches)
    steps, offsets = _orders(pipeline.schedule_name, pipeline.pp, pipeline.vpp, int(counts[0]), round_size)
    times = np.zeros((3, pipeline.pp))
    events = np.empty((2 * len(steps), 6)) if record else _NO_EVENTS
    arrivals = np.empty((len(counts), 2, counts[0]))
    state = np.zeros((len(counts) + pipeline.pp, 6), dtype=np.int64)
    links = np.zeros((pipeline.pp, 2))
    blocking = pipeline.schedule.blocking_sends
    used = _run(steps, offsets, pipeline.neighbours, counts, durations, blocking, arrivals, state, links, times, events)
    if used < 0:
        raise RuntimeError(f"the {pipeline.schedule_name} schedule deadlocked with {micro_batches} micro-batches")
    return Timeline(times[0], times[1], times[1] + times[2], events[:used])


@lru_cache(maxsize=32)
def _orders(schedule: ScheduleName, pp: int, vpp: int, count: int, round_size: int) -> tuple[np.ndarray, np.ndarray]:
    orders = [SCHEDULES[schedule].order(Position(stage, pp, vpp, count, round_size)) for stage in range(pp)]
    return np.frombuffer(b"".join(orders), dtype=np.int16), np.cumsum([0, *map(len, orders)])


@njit(cache=True, nogil=True)
def _run(
    steps: np.ndarray,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    counts: np.ndarray,
    durations: np.ndarray,
    blocking_sends: bool,
    arrivals: np.ndarray,
    state: np.ndarray,
    link_free: np.ndarray,
    times: np.ndarray,
    events: np.ndarray,
) -> int:
    """Advance each stage until it needs an input that has not been sent; repeat. Returns the events, -1 on deadlock.

    One flat function on arrays made by the caller, since numba compiles that fastest. For a slot, `state` counts the
    passes run (0, 1), the inputs that have arrived for them (2, 3) and the weight gradients done (4); after the slots,
    each stage's steps taken (0) and passes run (1). `times` is start, clock and sync backlog.
    """
    stages, slots = len(offsets) - 1, len(counts)
    width, used, remaining = slots // stages, 0, len(steps)
    while remaining > 0:
        before = remaining
        for stage in range(stages):
            at, clock = offsets[stage] + state[slots + stage, 0], times[1, stage]
            while at < offsets[stage + 1]:
                # A unit is one step, or a pair that needs both inputs to start and sends both outputs at its end.
                size = 2 if steps[at] >= PAIRED_FORWARD else 1
                start, blocked = clock, False
                for index in range(at, at + size):
                    kind, slot = steps[index] & -CHUNK_LIMIT, stage * width + (steps[index] & CHUNK_LIMIT - 1)
                    back = 1 if kind == BACKWARD or kind == INPUT_GRADIENT else 0  # noqa: SIM109
                    batch = state[slot, back]
                    if kind != WEIGHT_GRADIENT and batch < counts[slot] and neighbours[slot, 1 - back] != NO_SLOT:
                        if state[slot, 2 + back] <= batch:
                            blocked = True
                        elif arrivals[slot, back, batch] > start:
                            start = arrivals[slot, back, batch]
                if blocked:
                    break
                for index in range(at, at + size):
                    kind, slot = steps[index] & -CHUNK_LIMIT, stage * width + (steps[index] & CHUNK_LIMIT - 1)
                    back = 0 if kind == FORWARD or kind == PAIRED_FORWARD else 1  # noqa: SIM109
                    batch = state[slot, 4 if kind == WEIGHT_GRADIENT else back]
                    if batch >= (state[slot, 1] if kind == WEIGHT_GRADIENT else counts[slot]):
                        continue
                    end, busy = start, 0.0
                    if kind != WEIGHT_GRADIENT:
                        end += durations[slot, PASS_S + back]
                        for link in range(2):
                            use = durations[slot, LINK_USE_S + 2 * back + link]
                            if use > 0 and link_free[stage, link] + use > end:
                                end = link_free[stage, link] + use
                        busy = durations[slot, LINK_USE_S + 2 * back + int(durations[slot, SYNC_LINK])]
                        if back == 0 and batch == 0 and durations[slot, WEIGHTS_READY_S] > end:
                            end = durations[slot, WEIGHTS_READY_S]
                    syncs = False
                    if kind == BACKWARD or kind == WEIGHT_GRADIENT:  # noqa: SIM109
                        state[slot, 4] += 1
                        syncs = state[slot, 4] == counts[slot]
                        end += durations[slot, WEIGHT_GRADIENT_S] + (durations[slot, CONTENTION_S] if syncs else 0.0)
                    if syncs or times[2, stage] > 0:
                        backlog = max(times[2, stage] - (start - clock), 0.0)
                        backlog += (durations[slot, SYNC_S] if syncs else 0.0) - max(end - start - busy, 0.0)
                        times[2, stage] = max(backlog, durations[slot, SYNC_TAIL_S] if syncs else 0.0)
                    if state[slots + stage, 1] == 0:
                        times[0, stage] = start
                    state[slots + stage, 1] += 1
                    if len(events) > 0:
                        events[used, 0], events[used, 1], events[used, 2] = kind % PAIRED_FORWARD, slot, batch
                        events[used, 3], events[used, 4], events[used, 5] = start, end, 0
                        used += 1
                    start = clock = end
                finished = clock
                for index in range(at, at + size):
                    kind, slot = steps[index] & -CHUNK_LIMIT, stage * width + (steps[index] & CHUNK_LIMIT - 1)
                    back = 1 if kind == BACKWARD or kind == INPUT_GRADIENT else 0  # noqa: SIM109
                    batch, target = state[slot, back], neighbours[slot, back]
                    if kind == WEIGHT_GRADIENT or batch >= counts[slot]:
                        continue
                    state[slot, back] += 1
                    if target == NO_SLOT:
                        continue
                    arrival = finished
                    if durations[slot, SEND_S + back] > 0:
                        link = int(durations[slot, SEND_LINK + back])
                        sent = max(finished, link_free[stage, link])
                        arrival = link_free[stage, link] = sent + durations[slot, SEND_S + back]
                        if blocking_sends:
                            clock = arrival
                        if len(events) > 0:
                            events[used, 0], events[used, 1], events[used, 2] = SEND, slot, batch
                            events[used, 3], events[used, 4], events[used, 5] = sent, arrival, link
                            used += 1
                    arrivals[target, back, batch] = arrival
                    state[target, 2 + back] += 1
                at += size
                remaining -= size
            state[slots + stage, 0], times[1, stage] = at - offsets[stage], clock
        if remaining == before:
            return -1
    return used
