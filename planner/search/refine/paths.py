"""Chains of work that the timeline must do one after another, under any split of one layout.

A chain's length is linear in the layers of each slot, so each is a linear constraint on the splits that could beat a
given time. The longest chain of one split is found by following the schedule's dependencies, as the timeline does. It
leaves out the queues of the links and of gradient sync, which can only lengthen a step.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ....models.base.arithmetic import SCALARS
from ....models.layout.schedules import BACKWARD, CHUNK_LIMIT, FORWARD, WEIGHT_GRADIENT
from ....models.pipeline.compiled import compiled
from ....models.pipeline.shape import DOWN, NO_SLOT, UP
from ....models.pipeline.timeline import KIND_BITS, micro_batches_by_slot, stage_orders
from .cutting import Cutting


class Work(IntEnum):
    """What a chain is made of. PASS, SEND and COPY are of the way DOWN, and the next number is of the way UP."""

    PASS = 0
    SEND = 2
    COPY = 4  # of activations, over the host's link
    WEIGHT_GRADIENT = 6
    CONTENTION = 7  # with gradient sync, in a slot's last backward
    TAIL = 8  # the gradient sync that follows the first stage's last backward


KINDS_OF_WORK = len(Work) + 3
MOST_WORK_A_STEP = 5  # a copy, a pass, its weight gradient, contention and a send

Chain = np.ndarray  # by kind of work and slot: how often it lies on the chain


class Length(NamedTuple):
    layer_s: np.ndarray  # by slot and piece: what each such layer adds
    fixed_s: float


class Chains:
    """More recompute leaves less to offload, so a bound for leaner recipes is made `with_copies=False`."""

    def __init__(self, cutting: Cutting, with_copies: bool):
        probe, costs, relaxation = cutting.probe, cutting.costs, cutting.relaxation
        pieces, slots, kinds = costs.pieces, relaxation.slots, list(probe.kinds)
        rows = [probe.pieces.index(piece) for piece in probe.layer_pieces]
        self._layer_s = layer_s = np.zeros((KINDS_OF_WORK, len(rows)))
        self._ends_s = ends_s = np.zeros((KINDS_OF_WORK, len(probe.chunk_of_slot)))
        layer_s[_ways(Work.PASS)], ends_s[_ways(Work.PASS)] = pieces.pass_s[:, rows, 0], slots.pass_s[:, 0]
        layer_s[Work.WEIGHT_GRADIENT] = pieces.weight_gradient_s[rows, 0]
        ends_s[Work.WEIGHT_GRADIENT] = slots.weight_gradient_s[0]
        layer_s[Work.CONTENTION] = relaxation.contention_s[[kinds.index(it.block) for it in probe.layer_pieces], 0]
        ends_s[_ways(Work.SEND)], ends_s[Work.TAIL, 0] = slots.send_s[:, 0], relaxation.tail_s[0]
        if with_copies and cutting.workload.stack.offload.activations:
            layer_s[_ways(Work.COPY)], ends_s[_ways(Work.COPY)] = pieces.offload_s[:, rows, 0], slots.offload_s[:, 0]
        self._update_s = float(relaxation.update_s[0]) * (not costs.staggered)

        # Only a slot that copies something waits for the host's link, so a chain may wait where every split copies.
        idle = (cutting.most_layers()[:, layer_s[Work.COPY] == 0] > 0).any(axis=1)
        self._copies = (probe.inner_slots & ~idle) | (ends_s[Work.COPY] > 0)
        self._probe, self._runs = probe, costs.slot_runs(0)
        self._micro_batches = int(costs.flush_micro_batches[0])
        self._round_size = cutting.workload.framework.round_size(SCALARS, self._micro_batches, probe.pp)
        self.follows_schedule = not (costs.staggered or costs.flushes[0] > 1)
        # Layouts with the same key have the same chains, whatever their prices.
        self.key = cutting.start, self._micro_batches, self._copies.tobytes()

    def of_stages(self) -> list[Chain]:
        """All of a stage's passes, and all of its reloads."""
        probe, chains = self._probe, []
        for stage in range(probe.pp):
            runs = self._runs * (np.arange(len(self._runs)) // probe.slots_per_stage == stage)
            passes, reloads = np.zeros((2, *self._ends_s.shape))
            passes[_ways(Work.PASS)], passes[_ways(Work.SEND)] = runs, runs * probe.schedule.blocking_sends
            passes[Work.WEIGHT_GRADIENT], passes[Work.CONTENTION], reloads[Work.COPY + UP] = runs, runs > 0, runs
            chains += [passes, *[reloads] * bool(self._layer_s[Work.COPY + UP].any())]
        return chains

    def length(self, chain: Chain) -> Length:
        return Length(chain.T @ self._layer_s, float((chain * self._ends_s).sum()) + self._update_s)

    def longest(self, counts: np.ndarray) -> tuple[float, Chain]:
        """With the step's time by it. `counts` are by slot and piece, and need not be whole."""
        probe, work_s = self._probe, self._ends_s + self._layer_s @ counts.T
        runs, pp = micro_batches_by_slot(probe, self._micro_batches), probe.pp
        steps, offsets = stage_orders(probe.schedule_name, pp, probe.vpp, int(runs[0]), self._round_size)
        chain, points = np.zeros_like(work_s), MOST_WORK_A_STEP * len(steps) + 2
        step_s = _longest(
            *(steps, offsets, probe.neighbours, runs, probe.schedule.blocking_sends, probe.schedule.splits_backward),
            *(self._copies, work_s.ravel(), chain.ravel(), offsets[:-1].copy()),
            np.zeros(points),
            np.empty((2, points), dtype=np.int64),
            np.zeros((3, len(runs)), dtype=np.int64),
            np.full((3, len(runs), runs[0]), -1, dtype=np.int64),
            np.zeros((4, pp), dtype=np.int64),
        )
        return step_s + self._update_s, chain


def _ways(work: Work) -> slice:
    return slice(work + DOWN, work + UP + 1)


_PASS, _SEND, _COPY, _WEIGHT_GRADIENT, _CONTENTION, _TAIL = map(int, Work)
_THIRD = 2  # beside the two ways: weight gradients in `done`, and offloaded activations in `ready`
_CLOCK, _PREVIOUS_START = 2, 3  # in `latest`, beside the host's link by way


@compiled
def _longest(
    steps: np.ndarray, offsets: np.ndarray, neighbours: np.ndarray, runs: np.ndarray, blocking_sends: bool,
    splits_backward: bool, copies: np.ndarray, work_s: np.ndarray, chain: np.ndarray, next_step: np.ndarray,
    time_s: np.ndarray, origins: np.ndarray, done: np.ndarray, ready: np.ndarray, latest: np.ndarray,
) -> float:  # fmt: skip
    """Fills `chain`. A point in time is a number, with the point before it and the work between in `origins`.

    Point 0 is the step's start. `ready` holds points by slot and micro-batch, and `latest` by stage.
    """
    stages, slots, last = len(offsets) - 1, len(runs), np.zeros(1, dtype=np.int64)
    width, remaining = slots // stages, len(steps)

    def after(point: int, work: int, slot: int) -> int:
        last[0] = new = last[0] + 1
        origins[0, new], origins[1, new] = point, work * slots + slot
        time_s[new] = time_s[point] + work_s[work * slots + slot]
        return new

    def later(one: int, other: int) -> int:
        return one if time_s[one] >= time_s[other] else other

    while remaining > 0:
        for stage in range(stages):
            while next_step[stage] < offsets[stage + 1]:
                step = steps[next_step[stage]]
                kind, slot = step & KIND_BITS, stage * width + (step & CHUNK_LIMIT - 1)
                way, is_pass = DOWN if kind == FORWARD else UP, kind != WEIGHT_GRADIENT
                batch, now, copied = done[way if is_pass else _THIRD, slot], latest[_CLOCK, stage], 0
                surplus = batch >= (runs[slot] if is_pass else done[UP, slot])
                if is_pass and not surplus and neighbours[1 - way, slot] != NO_SLOT:
                    if ready[way, slot, batch] < 0:
                        break
                    now = later(now, ready[way, slot, batch])
                next_step[stage] += 1
                remaining -= 1
                if surplus:
                    continue
                if is_pass:
                    copying = now if way == DOWN else later(ready[_THIRD, slot, batch], latest[_PREVIOUS_START, stage])
                    copying = later(copying, latest[way, stage])
                    latest[way, stage] = copied = after(copying, _COPY + way, slot)
                    if copies[slot]:
                        now = copying if way == DOWN else later(now, ready[_THIRD, slot, batch])
                    latest[_PREVIOUS_START, stage], done[way, slot] = now, batch + 1
                    now = after(now, _PASS + way, slot)
                    if way == DOWN:
                        ready[_THIRD, slot, batch] = later(now, copied) if copies[slot] else now
                if kind & BACKWARD:
                    done[_THIRD, slot] += 1
                    now = after(now, _WEIGHT_GRADIENT, slot)
                    if done[_THIRD, slot] == runs[slot]:
                        now = after(now, _CONTENTION, slot)
                if way == UP:
                    now = later(now, copied)
                if is_pass and neighbours[way, slot] != NO_SLOT:
                    ready[way, neighbours[way, slot], batch] = arrival = after(now, _SEND + way, slot)
                    now = arrival if blocking_sends else now
                latest[_CLOCK, stage] = now

    end = latest[_CLOCK, 0] if splits_backward else after(latest[_CLOCK, 0], _TAIL, 0)
    for stage in range(1, stages):
        end = later(end, latest[_CLOCK, stage])
    point = end
    while point > 0:
        chain[origins[1, point]] += 1
        point = origins[0, point]
    return time_s[end]
