"""A dependency-exact simulation of the forward and backward passes of one step.

Each stage has three resources: compute, its scale-up link and its scale-out link. Pipeline sends queue on a link, and
delay the collectives inside the next pass. Gradient sync is background traffic, which gets a link's idle time.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import intp, njit, uintp

from ..base.values import ScheduleName
from ..layout.schedules import BACKWARD, CHUNK_LIMIT, FORWARD, PAIRED_FORWARD, SCHEDULES, WEIGHT_GRADIENT, Position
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

KIND_BITS = PAIRED_FORWARD - CHUNK_LIMIT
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


@njit(cache=True, nogil=True, error_model="numpy")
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

    One flat function on arrays made by the caller, since numba compiles that fastest; unsigned indices spare it the
    check for negative ones. For a slot, `state` counts the passes run (0, 1), the inputs that have arrived for them
    (2, 3) and the weight gradients done (4); after the slots, each stage's steps taken (0) and passes run (1).
    `times` is start, clock and sync backlog.
    """
    stages, slots = len(offsets) - 1, len(counts)
    width, used, remaining, recording = slots // stages, 0, len(steps), len(events) > 0
    while remaining > 0:
        before = remaining
        for stage in range(stages):
            own, first, last = uintp(slots + stage), offsets[stage], offsets[stage + 1]
            at, clock, backlog, unsent = first + state[own, 0], times[1, stage], times[2, stage], NO_SLOT
            while at < last:
                step = steps[uintp(at)]
                kind, slot = step & KIND_BITS, uintp(stage * width + (step & CHUNK_LIMIT - 1))
                back, passes = 0 if kind == FORWARD else 1, kind != WEIGHT_GRADIENT
                batch, start = state[slot, back if passes else 4], clock
                runs = batch < (counts[slot] if passes else state[slot, 1])
                if runs and passes and neighbours[slot, 1 - back] != NO_SLOT:
                    if state[slot, 2 + back] <= batch:
                        break
                    start = max(start, arrivals[slot, back, uintp(batch)])
                if step >= PAIRED_FORWARD:  # a pair needs both inputs to start, and sends both outputs at its end
                    other = stage * width + (steps[at + 1] & CHUNK_LIMIT - 1)
                    awaited = state[other, 1]
                    if awaited < counts[other] and neighbours[other, 0] != NO_SLOT:
                        if state[other, 3] <= awaited:
                            break
                        start = max(start, arrivals[other, 1, awaited])
                at += 1
                remaining -= 1
                if runs:
                    end, busy, syncs = start, 0.0, False
                    if passes:
                        end += durations[slot, PASS_S + back]
                        for link in range(2):
                            use = durations[slot, LINK_USE_S + 2 * back + link]
                            if use > 0:
                                end = max(end, link_free[stage, link] + use)
                            if durations[slot, SYNC_LINK] == link:
                                busy = use
                        if back + batch == 0:
                            end = max(end, durations[slot, WEIGHTS_READY_S])
                        state[slot, back] = batch + 1
                    if kind & BACKWARD:  # the weight gradient, alone or with the input's
                        state[slot, 4] += 1
                        syncs = state[slot, 4] == counts[slot]
                        end += durations[slot, WEIGHT_GRADIENT_S] + syncs * durations[slot, CONTENTION_S]
                    if syncs or backlog > 0:
                        backlog = max(backlog - (start - clock), 0.0) - max(end - start - busy, 0.0)
                        backlog = max(backlog + syncs * durations[slot, SYNC_S], syncs * durations[slot, SYNC_TAIL_S])
                    if state[own, 1] == 0:
                        state[own, 1], times[0, stage] = 1, start
                    if recording:
                        events[used, 0], events[used, 1], events[used, 2] = kind, slot, batch
                        events[used, 3], events[used, 4], events[used, 5] = start, end, 0
                        used += 1
                    clock = end
                if step >= PAIRED_FORWARD:
                    unsent = intp(slot) if runs else NO_SLOT
                    continue
                finished = clock
                for way in range(0 if unsent != NO_SLOT else back, back + (runs and passes)):
                    sender = uintp(unsent) if way < back else slot
                    target, batch, arrival = neighbours[sender, way], state[sender, way] - 1, finished
                    if target == NO_SLOT:
                        continue
                    if durations[sender, SEND_S + way] > 0:
                        link = 1 if durations[sender, SEND_LINK + way] else 0
                        sent = max(finished, link_free[stage, link])
                        arrival = link_free[stage, link] = sent + durations[sender, SEND_S + way]
                        if blocking_sends:
                            clock = arrival
                        if recording:
                            events[used, 0], events[used, 1], events[used, 2] = SEND, sender, batch
                            events[used, 3], events[used, 4], events[used, 5] = sent, arrival, link
                            used += 1
                    arrivals[uintp(target), way, uintp(batch)] = arrival
                    state[uintp(target), 2 + way] = batch + 1
                unsent = NO_SLOT
            state[own, 0], times[1, stage], times[2, stage] = at - first, clock, backlog
        if remaining == before:
            return -1
    return used
