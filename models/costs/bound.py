"""A lower bound on the timeline, from paths that every run of the schedule contains.

The textbook bubble formula is no bound once stages are uneven. These paths are: a stage cannot start before the first
micro-batch reaches it, must do all of its own passes one after another, cannot begin its first backward before a
micro-batch has been to the loss and back, and its last backward must still travel to the first stage.
Nor can it end before its offloaded activations have crossed the host's link, or begin a flush before it ends the last.
"""

from typing import NamedTuple

import numpy as np

from ..pipeline.shape import DOWN, UP
from ..pipeline.timeline import SlotTimes, micro_batches_by_slot
from .step import StepCosts

ROUNDING = 1 - 1e-9  # the timeline adds the same durations in another order
BATCH_VALUES = 2**18  # layouts times slots that are worked on at once


class Bound(NamedTuple):
    """By layout, in seconds."""

    step_s: np.ndarray
    busy_s: np.ndarray  # the busiest stage's passes
    mean_busy_s: np.ndarray
    send_s: np.ndarray  # the most that one stage's sends take
    sync_s: np.ndarray  # the most gradient sync and weight gathering on one stage, hidden or not


def lower_bound(costs: StepCosts) -> Bound:
    batch = max(BATCH_VALUES // len(costs.pipeline.chunk_of_slot), 1)
    parts = [_bound(costs, slice(first, first + batch)) for first in range(0, len(costs.layouts), batch)]
    return Bound(*map(np.concatenate, zip(*parts, strict=True)))


class _Flush(NamedTuple):
    """By layout and stage, in seconds from the flush's beginning."""

    start: np.ndarray
    end: np.ndarray  # of its passes
    busy: np.ndarray
    tail: np.ndarray  # the gradient sync that must follow them


def _bound(costs: StepCosts, rows: slice) -> Bound:
    pipeline, durations, flushes = costs.pipeline, costs.durations(rows), costs.flushes[rows, None]
    slots, counts = durations.slots, micro_batches_by_slot(pipeline, costs.flush_micro_batches[rows])

    def stage_sum(values: np.ndarray) -> np.ndarray:
        return pipeline.by_stage(values).sum(axis=-1)

    start, end, busy, tail = _flush(costs, rows, slots, counts)
    if (flushes > 1).any():
        later = slots._replace(weights_ready_s=np.zeros_like(slots.weights_ready_s))
        last, earlier = (_flush(costs, rows, times, counts) for times in (later, later.without_sync()))
        busy = busy + (flushes - 1) * earlier.busy
        if pipeline.schedule.copies == 1:  # then every flush begins on the first stage
            # Under staggered steps the later stages' starts are unknown, so only their own work counts.
            stages = slice(1 if costs.staggered else None)
            end[:, stages] = np.maximum(end, (flushes - 1) * earlier.end[:, :1] + last.end)[:, stages]
        end = np.maximum(end, start + busy)
    if costs.workload.stack.offload.activations:
        end = np.maximum(end, start + flushes * stage_sum(counts * slots.offload_s).max(axis=0))
    step_s = costs.finish(start, end + tail, durations) * ROUNDING
    sync = stage_sum(slots.sync_s) + pipeline.by_stage(slots.weights_ready_s).max(axis=-1)
    send = flushes * stage_sum(counts * slots.send_s.sum(0))
    return Bound(step_s, busy.max(axis=1), busy.mean(axis=1), send.max(axis=1), sync.max(1))


def _flush(costs: StepCosts, rows: slice, slots: SlotTimes, counts: np.ndarray) -> _Flush:
    pipeline, schedule = costs.pipeline, costs.pipeline.schedule
    forward, weight_gradient = slots.pass_s[DOWN], slots.weight_gradient_s
    backward = slots.pass_s[UP] + (0 if schedule.splits_backward else weight_gradient)
    sends = slots.send_s
    stalls = sends * schedule.blocking_sends

    def stage_sum(values: np.ndarray) -> np.ndarray:
        return pipeline.by_stage(values).sum(axis=-1)

    def stage_min(values: np.ndarray) -> np.ndarray:
        """Over the slots that have work: with one micro-batch, DualPipe's second copy has none."""
        return pipeline.by_stage(np.where(counts > 0, values, np.inf)).min(axis=-1)

    first_forward, first_backward, way_back = (np.zeros_like(forward) for _ in range(3))
    for route in pipeline.routes:
        down, up = forward[:, route] + sends[DOWN][:, route], backward[:, route] + sends[UP][:, route]
        # A slot whose weights arrive late delays all that follow it.
        late = slots.weights_ready_s[:, route] + sends[DOWN][:, route] - down.cumsum(axis=1)
        leaves = down.cumsum(axis=1) + np.maximum.accumulate(np.maximum(late, 0), axis=1)
        first_forward[:, route[1:]] = leaves[:, :-1]
        way_back[:, route] = up.cumsum(axis=1) - up
        first_backward[:, route] = leaves[:, -1:] + up.sum(axis=1, keepdims=True) - up.cumsum(axis=1)

    passes = slots.work_s + stalls.sum(axis=0)
    contention = slots.contention_s * (counts > 0)
    busy = stage_sum(counts * passes + contention)
    warmup = np.minimum(np.array([slot.warmup for slot in pipeline.in_flight]), counts)
    if schedule.vpp is None:  # rounds that are short or long change the warm-up, so assume the longest
        warmup = np.where((costs.flush_micro_batches[rows] % pipeline.pp == 0)[:, None], warmup, counts)
    after_warmup = busy - stage_sum(warmup * (forward + stalls[DOWN]))
    start = stage_min(first_forward)
    end = np.maximum(start + busy, stage_min(first_backward) + after_warmup)

    last_pass = slots.pass_s[UP] + weight_gradient + contention
    unsynced = slots.sync_tail_s
    if not schedule.splits_backward and pipeline.pp == 1:
        unsynced = np.maximum(unsynced, slots.sync_s - last_pass)
    tail = stage_min(unsynced)
    if not schedule.splits_backward and not costs.staggered:
        # Every stage ends on its first chunk's backward, whose gradient then crosses all the stages before it.
        firsts = slice(None, None, pipeline.slots_per_stage)
        travel = way_back[:, firsts] + (sends - stalls)[UP, :, firsts]
        end[:, 0] = (end + travel).max(axis=1)
    if costs.staggered:  # a later start could shorten a stage's span, so only the first stage's start is known
        end[:, 1:] = start[:, 1:] + busy[:, 1:]
    return _Flush(start, end, busy, tail)
