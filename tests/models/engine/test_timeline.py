"""The compiled timeline against a plain event simulation, and the trace and the breakdown against the step time."""

import heapq
from collections import Counter, defaultdict
from itertools import pairwise, product

import numpy as np
import pytest

from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.estimates.trace import trace_step
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.schedules import (
    BACKWARD,
    CHUNK_LIMIT,
    FORWARD,
    INPUT_GRADIENT,
    PAIRED_FORWARD,
    SCHEDULES,
    WEIGHT_GRADIENT,
    Position,
)
from meshplan.models.pipeline import timeline
from meshplan.models.workload.resolve import resolve_layout


def units_of(pipeline, stage, counts):
    """A stage's order as lists of (kind, slot, micro-batch) that run as one, without the surplus steps."""
    done, units, paired = Counter(), [], False
    for step in pipeline.schedule.order(Position(stage, pipeline.pp, pipeline.vpp, counts[0], pipeline.pp)):
        kind, slot = step - step % CHUNK_LIMIT, pipeline.slots_of(stage)[step % CHUNK_LIMIT]
        units += [] if paired else [[]]
        paired = kind == PAIRED_FORWARD
        kind = FORWARD if paired else kind
        parts = (INPUT_GRADIENT, WEIGHT_GRADIENT) if kind == BACKWARD else (kind,)
        batch = done[parts[0], slot]
        if batch < (done[INPUT_GRADIENT, slot] if kind == WEIGHT_GRADIENT else counts[slot]):
            units[-1].append((kind, slot, batch))
            done.update((part, slot) for part in parts)
    return [unit for unit in units if unit]


def stage_process(pipeline, stage, counts, flushes, durations, arrivals, log):
    """Yields each message that it waits for, and each time that it sleeps until."""
    now, link_free, weight_gradients = 0.0, [0.0] * durations.link_use_s.shape[1], Counter()
    before = {after: slot for route in pipeline.routes for slot, after in pairwise(route)}
    peers = [{slot: after for after, slot in before.items()}, before]
    outward_free = inward_free = previous_start = 0.0
    on_host, units = {}, units_of(pipeline, stage, counts)
    for flush, unit in product(range(flushes), units):
        unit = [(kind, slot, flush * counts[slot] + batch) for kind, slot, batch in unit]
        idle_from = now
        messages = [(slot, int(kind != FORWARD), batch) for kind, slot, batch in unit if kind != WEIGHT_GRADIENT]
        for slot, back, batch in messages:
            if slot in peers[1 - back]:
                yield slot, back, batch
                now = max(now, arrivals[slot, back, batch])
        for kind, slot, batch in unit:
            row, back, start, link_s = (
                timeline.SlotTimes._make(times[..., slot] for times in durations),
                int(kind != FORWARD),
                now,
                0.0,
            )
            copied = 0.0
            if kind == FORWARD and row.offload_s[0]:
                start = now = max(now, outward_free)
                copied = outward_free = start + row.offload_s[0]
            elif kind in (BACKWARD, INPUT_GRADIENT) and row.offload_s[1]:
                start = now = max(now, on_host[slot, batch])
                copied = inward_free = max(inward_free, on_host[slot, batch], previous_start) + row.offload_s[1]
            if kind != WEIGHT_GRADIENT:
                previous_start = start
                uses = row.link_use_s[back]
                queued = [free + use for free, use in zip(link_free, uses, strict=True) if use]
                weights_ready = row.weights_ready_s if (kind, batch) == (FORWARD, 0) else 0
                now, link_s = max(now + row.pass_s[back], *queued, weights_ready), uses[int(row.sync_link)]
            last = kind in (BACKWARD, WEIGHT_GRADIENT) and weight_gradients[slot] == flushes * counts[slot] - 1
            if kind in (BACKWARD, WEIGHT_GRADIENT):
                weight_gradients[slot] += 1
                now += row.weight_gradient_s + last * row.contention_s
            if kind == FORWARD:
                on_host[slot, batch] = max(now, copied)
            else:
                now = max(now, copied)
            sync = (row.sync_s, row.sync_tail_s) if last else (0, 0)
            log.append(((kind, slot, batch), start, now, start - idle_from, max(now - start - link_s, 0), *sync))
            idle_from = now
        yield now
        finished = now
        for slot, back, batch in messages:
            if slot in peers[back]:
                link, send_s = durations.send_link[back, slot], durations.send_s[back, slot]
                if send_s:
                    link_free[link] = max(link_free[link], finished) + send_s
                arrivals[peers[back][slot], back, batch] = link_free[link] if send_s else finished
                now = link_free[link] if send_s and pipeline.schedule.blocking_sends else now
    log.append(now)


def event_simulation(pipeline, durations, micro_batches, flushes):
    counts, arrivals = timeline.micro_batches_by_slot(pipeline, micro_batches).tolist(), {}
    logs = [[] for _ in range(pipeline.pp)]
    processes = [
        stage_process(pipeline, stage, counts, flushes, durations, arrivals, log) for stage, log in enumerate(logs)
    ]
    agenda, waiting = [(0.0, stage) for stage in range(pipeline.pp)], {}
    while agenda:
        _, stage = heapq.heappop(agenda)
        request = next(processes[stage], None)
        if isinstance(request, tuple):
            waiting[request] = stage
        elif request is not None:
            heapq.heappush(agenda, (request, stage))
        for message in [message for message in waiting if message in arrivals]:
            heapq.heappush(agenda, (arrivals[message], waiting.pop(message)))
    assert not waiting
    return logs


def sync_backlog(passes):
    """A queue's length is the most that any stretch up to the end adds, less what the idle link takes away."""
    backlog = since = 0.0
    for _, _, _, idle_before_s, idle_within_s, sync_s, tail_s in reversed(passes):
        backlog = max(backlog, since + max(sync_s - idle_within_s, tail_s))
        since += sync_s - idle_within_s - idle_before_s
    return backlog


def random_times(draw, slots, links):
    def often(*shape):
        return draw.uniform(0.1, 2, (*shape, slots)) * (draw.random((*shape, slots)) < 0.7)

    return timeline.SlotTimes(
        pass_s=draw.uniform(0.1, 2, (2, slots)),
        weight_gradient_s=draw.uniform(0.1, 2, slots),
        link_use_s=often(2, links),
        send_s=often(2),
        send_link=draw.integers(0, links, (2, slots)),
        sync_s=8 * often(),
        sync_tail_s=often(),
        sync_link=draw.integers(0, links, slots),
        contention_s=often(),
        weights_ready_s=8 * often(),
        offload_s=3 * often(2) * draw.integers(0, 2),
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_timeline_equals_an_event_simulation_on_uneven_stages(pipeline_of, schedule):
    for seed in range(25):
        draw = np.random.default_rng(seed)
        pp = int(draw.integers(1, 4)) * 2 if schedule == "dualpipe" else int(draw.integers(1, 7))
        pipeline, micro_batches = pipeline_of(schedule, pp, int(draw.integers(2, 5))), int(draw.integers(1, 4 * pp + 2))
        durations = random_times(draw, len(pipeline.chunk_of_slot), links=2 + seed % 2)

        flushes, counts = 1 + seed % 3, timeline.micro_batches_by_slot(pipeline, micro_batches)
        result = timeline.simulate(pipeline, durations, micro_batches, pp, record=True, flushes=flushes)
        logs = event_simulation(pipeline, durations, micro_batches, flushes)
        ran = {
            (event.kind, event.slot, event.flush * counts[event.slot] + event.micro_batch): event[3:5]
            for event in result.events
            if event.kind not in (timeline.SEND, timeline.OFFLOAD, timeline.RELOAD)
        }
        expected = {name: [start, end] for log in logs for name, start, end, *_ in log[:-1]}
        assert ran.keys() == expected.keys()
        np.testing.assert_allclose([ran[name] for name in expected], list(expected.values()))
        np.testing.assert_allclose(result.start_s, [log[0][1] for log in logs])
        np.testing.assert_allclose(result.end_s, [log[-1] + sync_backlog(log[:-1]) for log in logs])
        unrecorded = timeline.simulate(pipeline, durations, micro_batches, pp, flushes=flushes)
        assert unrecorded.end_s.tolist() == result.end_s.tolist()


LAYOUTS = [
    ("llama-2-7b", 8, {}),
    ("llama-2-7b", 64, {"tp": 2, "cp": 2, "zero": 3}),
    *(
        (model, 32, {"pp": 4, "schedule": name, "vpp": SCHEDULES[name].vpp or 3, **degrees})
        for name in SCHEDULES
        for model, degrees in (("llama-3.2-1b", {"tp": 2}), ("qwen3-30b-a3b", {"ep": 4, "zero": 2}))
    ),
    ("llama-2-7b", 8, {"zero": 3, "offload": {"optimizer": True, "weights": True, "activations": True}}),
    *(
        ("llama-2-7b", 8, {"pp": 4, "schedule": name, "vpp": SCHEDULES[name].vpp or 2, **settings})
        for name in SCHEDULES
        for settings in ({"pipeline_micro_batches": 4}, {"offload": {"optimizer": 0.5, "activations": True}})
    ),
]


@pytest.mark.parametrize(("model", "num_gpus", "pins"), LAYOUTS)
def test_the_trace_and_the_breakdown_add_up_to_the_step(job_of, model, num_gpus, pins):
    for batch, overlap, framework in product((16, 80), (False, True), ("generic", "torchtitan")):
        job = job_of(model, num_gpus, batch=batch, software={"framework": framework, "dp_overlap": overlap}, **pins)
        workload = workload_of(job)
        layout = resolve_layout(workload, job.layout, num_gpus)
        estimate, events = estimate_layout(workload, layout), trace_step(workload, layout)
        step_s, parts = estimate.step_time_s, estimate.time_breakdown_s
        assert sum(parts.values()) == pytest.approx(step_s)
        assert min(parts.values()) >= 0
        assert parts["compute"] + parts["bubble"] + parts["optimizer"] == pytest.approx(estimate.compute_time_s)
        assert sum(estimate.exposed_by_link_s.values()) == pytest.approx(step_s - estimate.compute_time_s)

        tracks = defaultdict(list)
        for event in events:
            tracks[event.stage, "sync" if event.kind == "gradient_sync" else event.track].append(event)
        for track in tracks.values():
            assert all(one.start_s + one.duration_s <= other.start_s + 1e-9 for one, other in pairwise(track))
        staggered = workload.framework.staggers_steps and SCHEDULES[layout.schedule].staggers_steps
        computes = [tracks[stage, "compute"] for stage in range(layout.pp)]
        spans = [track[-1].start_s + track[-1].duration_s - staggered * track[0].start_s for track in computes]
        assert max(spans) == pytest.approx(step_s)
        forwards = sorted((event.chunk, event.micro_batch) for event in events if event.kind == "forward")
        assert forwards == list(product(range(layout.pp * layout.vpp), range(batch // layout.dp)))
