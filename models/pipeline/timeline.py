"""A dependency-exact simulation of the forward and backward passes of one step.

Each stage has its compute, and one resource for each link. Pipeline sends queue on a link, and delay the collectives
inside the next pass. Gradient sync is background traffic, which gets a link's idle time.

The host's link has a queue in each direction. Offloaded activations start to leave with their forward pass, which waits
for the one before to have left. They return from one pass before their backward, which cannot end until they have.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import intp, uintp

from ..base.values import ScheduleName
from ..layout.schedules import BACKWARD, CHUNK_LIMIT, FORWARD, PAIRED_FORWARD, SCHEDULES, WEIGHT_GRADIENT, Position
from .compiled import compiled
from .shape import DOWN, NO_SLOT, UP, Pipeline

KIND_BITS = PAIRED_FORWARD - CHUNK_LIMIT
SEND, OFFLOAD, RELOAD = -1, -2, -3  # kinds of event, beside the steps'
EVENTS_PER_STEP = 3  # at most: a pass, its copy over the host's link, and its send


class SlotTimes(NamedTuple):
    """The last axis of each array is the slot; for several layouts, the one before is the layout.

    A way is DOWN, the forward pass, or UP, the pass that makes the input's gradient.
    """

    pass_s: np.ndarray  # by way
    weight_gradient_s: np.ndarray
    link_use_s: np.ndarray  # by way and link: how long the pass's own collectives keep it busy
    send_s: np.ndarray  # by way: of the pass's result, to the neighbour
    send_link: np.ndarray  # by way
    sync_s: np.ndarray  # gradient sync that may overlap the slot's last backward
    sync_tail_s: np.ndarray  # its part that cannot begin before that backward ends
    sync_link: np.ndarray
    contention_s: np.ndarray  # what overlapped sync takes from compute
    weights_ready_s: np.ndarray  # when the slot's updated weights have been gathered
    offload_s: np.ndarray  # by way: of the pass's activations, to the host and back

    @property
    def work_s(self) -> np.ndarray:
        """All three passes of one micro-batch."""
        return self.pass_s[DOWN] + self.pass_s[UP] + self.weight_gradient_s

    def without_sync(self) -> "SlotTimes":
        """For a flush that only adds to the gradients."""
        nothing = np.zeros_like(self.sync_s)
        return self._replace(sync_s=nothing, sync_tail_s=nothing, contention_s=nothing)

    def of_layout(self, index: int) -> "SlotTimes":
        return SlotTimes._make(np.ascontiguousarray(times[..., index, :]) for times in self)


class Event(NamedTuple):
    kind: int
    slot: int
    micro_batch: int
    start_s: float
    end_s: float
    link: int  # of a send
    flush: int  # `micro_batch` counts within it


class Timeline(NamedTuple):
    start_s: np.ndarray  # by stage: of its first pass
    compute_end_s: np.ndarray
    end_s: np.ndarray  # when its overlapped gradient sync has drained
    events: list[Event]  # empty unless recorded


class _Progress(NamedTuple):
    """The simulation's state. It is made outside the compiled loop, since numba is slow to compile allocations."""

    passes_run: np.ndarray  # by way and slot
    inputs_sent: np.ndarray  # by way and receiving slot
    arrival_s: np.ndarray  # by way, receiving slot and micro-batch
    weight_gradients_run: np.ndarray  # by slot
    next_step: np.ndarray  # by stage, as are the next three
    start_s: np.ndarray  # negative until its first pass
    clock_s: np.ndarray
    backlog_s: np.ndarray  # of gradient sync
    link_free_s: np.ndarray  # by stage and link
    host_free_s: np.ndarray  # by way and stage
    previous_start_s: np.ndarray  # by stage: of its latest pass
    offloaded_s: np.ndarray  # by slot and micro-batch: when the activations are all on the host


def micro_batches_by_slot(pipeline: Pipeline, micro_batches: int | np.ndarray) -> np.ndarray:
    """The last axis is the slot. Of an odd number, the first copy of the model takes one more."""
    copies = pipeline.schedule.copies
    copy_of_slot = np.arange(len(pipeline.chunk_of_slot)) % copies
    return (np.asarray(micro_batches)[..., None] + copies - 1 - copy_of_slot) // copies


def simulate(
    pipeline: Pipeline, times: SlotTimes, micro_batches: int, round_size: int, record: bool = False, flushes: int = 1
) -> Timeline:
    """The schedule runs `flushes` times with `micro_batches` each. A stage begins the next when it has ended one."""
    counts, pp = micro_batches_by_slot(pipeline, micro_batches), pipeline.pp
    steps, offsets = stage_orders(pipeline.schedule_name, pp, pipeline.vpp, int(counts[0]), round_size)
    at = _Progress(
        passes_run=np.zeros((2, len(counts)), dtype=np.int64),
        inputs_sent=np.zeros((2, len(counts)), dtype=np.int64),
        arrival_s=np.empty((2, len(counts), counts[0])),
        weight_gradients_run=np.zeros_like(counts),
        next_step=offsets[:-1].copy(),
        start_s=np.full(pp, -1.0),
        clock_s=np.zeros(pp),
        backlog_s=np.zeros(pp),
        link_free_s=np.zeros((pp, times.link_use_s.shape[1])),
        host_free_s=np.zeros((2, pp)),
        previous_start_s=np.zeros(pp),
        offloaded_s=np.empty((len(counts), counts[0])),
    )
    rows, events = np.empty((EVENTS_PER_STEP * len(steps) * record, len(Event._fields) - 1)), []
    for flush in range(flushes):
        if flush:
            at.passes_run[:] = at.inputs_sent[:] = at.weight_gradients_run[:] = 0
            at.next_step[:] = offsets[:-1]
        own = times if flush == flushes - 1 else times.without_sync()
        used = _run(steps, offsets, pipeline.neighbours, counts, pipeline.schedule.blocking_sends, rows, *own, *at)
        if used < 0:
            raise RuntimeError(f"the {pipeline.schedule_name} schedule deadlocked with {micro_batches} micro-batches")
        events += [
            Event(int(kind), int(slot), int(batch), start_s, end_s, int(link), flush)
            for kind, slot, batch, start_s, end_s, link in rows[:used].tolist()
        ]
    return Timeline(np.maximum(at.start_s, 0), at.clock_s, at.clock_s + at.backlog_s, events)


@lru_cache(maxsize=32)
def stage_orders(
    schedule: ScheduleName, pp: int, vpp: int, count: int, round_size: int
) -> tuple[np.ndarray, np.ndarray]:
    orders = [SCHEDULES[schedule].order(Position(stage, pp, vpp, count, round_size)) for stage in range(pp)]
    return np.frombuffer(b"".join(orders), dtype=np.int16), np.cumsum([0, *map(len, orders)])


@compiled
def _run(
    steps: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray, counts: np.ndarray, blocking_sends: bool,
    events: np.ndarray,
    # SlotTimes
    pass_s: np.ndarray, weight_gradient_s: np.ndarray, link_use_s: np.ndarray, send_s: np.ndarray,
    send_link: np.ndarray, sync_s: np.ndarray, sync_tail_s: np.ndarray, sync_link: np.ndarray,
    contention_s: np.ndarray, weights_ready_s: np.ndarray, offload_s: np.ndarray,
    # _Progress
    passes_run: np.ndarray, inputs_sent: np.ndarray, arrival_s: np.ndarray, weight_gradients_run: np.ndarray,
    next_step: np.ndarray, start_s: np.ndarray, clock_s: np.ndarray, backlog_s: np.ndarray, link_free_s: np.ndarray,
    host_free_s: np.ndarray, previous_start_s: np.ndarray, offloaded_s: np.ndarray,
) -> int:  # fmt: skip
    """Advances each stage until it needs an input that has not been sent, and repeats.

    Returns the number of events, or -1 on deadlock. It is one flat function, since numba compiles that fastest;
    unsigned indices spare it the check for negative ones.
    """
    stages = len(offsets) - 1
    width, used, remaining, recording = len(counts) // stages, 0, len(steps), len(events) > 0
    while remaining > 0:
        before = remaining
        for stage in range(stages):
            at, clock, backlog, unsent = next_step[stage], clock_s[stage], backlog_s[stage], NO_SLOT
            while at < offsets[stage + 1]:
                step = steps[uintp(at)]
                kind, slot = step & KIND_BITS, uintp(stage * width + (step & CHUNK_LIMIT - 1))
                way, is_pass = DOWN if kind == FORWARD else UP, kind != WEIGHT_GRADIENT
                batch, start = passes_run[way, slot] if is_pass else weight_gradients_run[slot], clock
                runs = batch < (counts[slot] if is_pass else passes_run[UP, slot])  # or else the step is surplus

                # Wait for the input. A pair needs both of its inputs to start.
                if runs and is_pass and neighbours[1 - way, slot] != NO_SLOT:
                    if inputs_sent[way, slot] <= batch:
                        break
                    start = max(start, arrival_s[way, slot, uintp(batch)])
                if step >= PAIRED_FORWARD:
                    other = stage * width + (steps[at + 1] & CHUNK_LIMIT - 1)
                    awaited = passes_run[UP, other]
                    if awaited < counts[other] and neighbours[DOWN, other] != NO_SLOT:
                        if inputs_sent[UP, other] <= awaited:
                            break
                        start = max(start, arrival_s[UP, other, awaited])
                at += 1
                remaining -= 1

                # Compute. Gradient sync drains in whatever time the pass leaves its link idle.
                if runs:
                    copied = 0.0
                    if is_pass and offload_s[way, slot] > 0:
                        ready = start if way == DOWN else max(offloaded_s[slot, batch], previous_start_s[stage])
                        copying = max(ready, host_free_s[way, stage])
                        host_free_s[way, stage] = copied = copying + offload_s[way, slot]
                        start = copying if way == DOWN else max(start, offloaded_s[slot, batch])
                        if recording:
                            events[used, 0], events[used, 1], events[used, 2] = OFFLOAD - way, slot, batch
                            events[used, 3], events[used, 4], events[used, 5] = copying, copied, 0
                            used += 1
                    end, sync_link_busy, syncs = start, 0.0, False
                    if is_pass:
                        end += pass_s[way, slot]
                        for link in range(link_use_s.shape[1]):
                            if link_use_s[way, link, slot] > 0:
                                end = max(end, link_free_s[stage, link] + link_use_s[way, link, slot])
                        sync_link_busy = link_use_s[way, uintp(sync_link[slot]), slot]
                        if way == DOWN and batch == 0:
                            end = max(end, weights_ready_s[slot])
                        if way == DOWN:
                            offloaded_s[slot, uintp(batch)] = max(end, copied)
                        passes_run[way, slot], previous_start_s[stage] = batch + 1, start
                    if kind & BACKWARD:  # the weight gradient, alone or with the input's
                        weight_gradients_run[slot] += 1
                        syncs = weight_gradients_run[slot] == counts[slot]
                        end += weight_gradient_s[slot] + syncs * contention_s[slot]
                    if way == UP:
                        end = max(end, copied)
                    if syncs or backlog > 0:
                        backlog = max(backlog - (start - clock), 0.0) - max(end - start - sync_link_busy, 0.0)
                        backlog = max(backlog + syncs * sync_s[slot], syncs * sync_tail_s[slot])
                    if start_s[stage] < 0:
                        start_s[stage] = start
                    if recording:
                        events[used, 0], events[used, 1], events[used, 2] = kind, slot, batch
                        events[used, 3], events[used, 4], events[used, 5] = start, end, 0
                        used += 1
                    clock = end

                # Send the result. A pair sends both of its results at its end.
                if step >= PAIRED_FORWARD:
                    unsent = intp(slot) if runs else NO_SLOT
                    continue
                finished = clock
                for sent_way in range(DOWN if unsent != NO_SLOT else way, way + (runs and is_pass)):
                    sender = uintp(unsent) if sent_way < way else slot
                    target, batch, arrival = neighbours[sent_way, sender], passes_run[sent_way, sender] - 1, finished
                    if target == NO_SLOT:
                        continue
                    if send_s[sent_way, sender] > 0:
                        link = send_link[sent_way, sender]
                        sent = max(finished, link_free_s[stage, link])
                        arrival = link_free_s[stage, link] = sent + send_s[sent_way, sender]
                        if blocking_sends:
                            clock = arrival
                        if recording:
                            events[used, 0], events[used, 1], events[used, 2] = SEND, sender, batch
                            events[used, 3], events[used, 4], events[used, 5] = sent, arrival, link
                            used += 1
                    arrival_s[sent_way, uintp(target), uintp(batch)] = arrival
                    inputs_sent[sent_way, uintp(target)] = batch + 1
                unsent = NO_SLOT
            next_step[stage], clock_s[stage], backlog_s[stage] = at, clock, backlog
        if remaining == before:
            return -1
    return used
