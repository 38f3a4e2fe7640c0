"""The simulated step in Chrome's trace-event format, which Perfetto opens."""

import json
from collections import defaultdict
from typing import Any

from ...models.base.errors import InputError
from ...models.estimates.trace import TraceEvent, trace_step
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from .common import Written, micro_batches

MAX_FORWARD_PASSES = 150_000  # about 100 MB of trace
TRACK_NAMES = {
    "compute": "compute",
    "scaleup": "scale-up link",
    "scaleout": "scale-out link",
    "to_host": "to the host",
    "from_host": "from the host",
}


def step_events(workload: Workload, layout: Layout) -> list[TraceEvent]:
    """The step's events in order of time."""
    passes = micro_batches(workload, layout) * len(layout.stage_layers)
    if passes > MAX_FORWARD_PASSES:
        raise InputError(
            f"a step of {passes:,} forward passes is too long to trace (the limit is {MAX_FORWARD_PASSES:,})",
            field="train.global_batch_size",
            fix="Trace the same layout with a smaller batch.",
        )
    return sorted(trace_step(workload, layout), key=lambda event: event.start_s)


def write(workload: Workload, layout: Layout) -> Written:
    """A process for each stage, and a thread for its compute and each of its links."""
    slices = []
    lane_ends_ns: dict[tuple[int, str], list[int]] = defaultdict(list)
    for event in step_events(workload, layout):
        # Whole nanoseconds, so that a slice never seems to start before its predecessor's end.
        start_ns, end_ns = round(event.start_s * 1e9), round((event.start_s + event.duration_s) * 1e9)
        lane, start_ns = _take_lane(lane_ends_ns[event.stage, event.track], start_ns, end_ns)
        name = event.kind.replace("_", " ")
        per_pass = event.micro_batch is not None
        slices.append(
            {
                "ph": "X",
                "name": f"{name} {event.micro_batch}" if per_pass else name,
                "cat": event.kind,
                "pid": event.stage + 1,
                "tid": _thread_id(layout, event.stage, event.track, lane),
                "ts": start_ns / 1000,
                "dur": max(end_ns - start_ns, 0) / 1000,
                "args": {"chunk": event.chunk, "micro_batch": event.micro_batch} if per_pass else {},
            }
        )
    names = []
    for stage in range(layout.pp):
        names += _name("process", stage, 0, f"stage {stage}", stage)
        for order, (track, title) in enumerate(TRACK_NAMES.items()):
            for lane in range(len(lane_ends_ns[stage, track])):
                label = f"{title} ({lane + 1})" if lane else title
                names += _name("thread", stage, _thread_id(layout, stage, track, lane), label, order)
    about = {"model": workload.model.name, "gpu": workload.gpu.name, "layout": layout.model_dump(mode="json")}
    trace = {"displayTimeUnit": "ms", "otherData": about, "traceEvents": names + slices}
    return Written(json.dumps(trace, separators=(",", ":")) + "\n", ["Open the file at https://ui.perfetto.dev."])


def _take_lane(ends_ns: list[int], start_ns: int, end_ns: int) -> tuple[int, int]:
    """The first free lane of a track, and the start there. Perfetto drops slices that overlap without nesting."""
    for lane, free_ns in enumerate(ends_ns):
        if free_ns <= start_ns + 1:  # rounding may leave a nanosecond's overlap
            ends_ns[lane] = max(end_ns, free_ns)
            return lane, max(start_ns, free_ns)
    ends_ns.append(end_ns)
    return len(ends_ns) - 1, start_ns


def _thread_id(layout: Layout, stage: int, track: str, lane: int) -> int:
    """Unique across processes, and never a process's id, as viewers expect of an operating system."""
    return (1 + lane * len(TRACK_NAMES) + list(TRACK_NAMES).index(track)) * layout.pp + stage + 1


def _name(scope: str, stage: int, thread: int, name: str, order: int) -> list[dict[str, Any]]:
    place = {"ph": "M", "pid": stage + 1, "tid": thread}
    return [
        place | {"name": f"{scope}_name", "args": {"name": name}},
        place | {"name": f"{scope}_sort_index", "args": {"sort_index": order}},
    ]
