"""One simulated step as a list of events, for drawing."""

from typing import Literal, NamedTuple

from ..costs.step import layout_costs
from ..hardware.fabric import fabric_of
from ..layout import schedules
from ..layout.layout import Layout
from ..pipeline import timeline
from ..workload.workload import Workload

Kind = Literal["forward", "backward", "weight_gradient", "send", "offload", "reload", "gradient_sync", "optimizer"]

_KINDS: dict[int, Kind] = {
    schedules.FORWARD: "forward",
    schedules.BACKWARD: "backward",
    schedules.INPUT_GRADIENT: "backward",
    schedules.WEIGHT_GRADIENT: "weight_gradient",
    timeline.SEND: "send",
    timeline.OFFLOAD: "offload",
    timeline.RELOAD: "reload",
}
_HOST_TRACKS: dict[Kind, str] = {"offload": "to_host", "reload": "from_host"}


class TraceEvent(NamedTuple):
    stage: int
    track: str  # "compute", a link's name, "to_host" or "from_host"
    kind: Kind
    chunk: int | None  # in model order
    micro_batch: int | None
    start_s: float
    duration_s: float


def trace_step(workload: Workload, layout: Layout) -> list[TraceEvent]:
    """Collectives inside a layer are part of its pass. Of the gradient sync, only what nothing hides is shown."""
    costs, links = layout_costs(workload, layout), [level.name for level in fabric_of(workload.gpu)]
    pipeline = costs.pipeline
    step_s, result, durations = costs.simulate(0, record=True)
    copies, each, events = pipeline.schedule.copies, int(costs.flush_micro_batches[0]), []
    for code, slot, batch, start_s, end_s, link, flush in result.events:
        kind = _KINDS[code]
        track = links[link] if kind == "send" else _HOST_TRACKS.get(kind, "compute")
        stage, micro_batch = slot // pipeline.slots_per_stage, flush * each + batch * copies + slot % copies
        events.append(
            TraceEvent(stage, track, kind, pipeline.chunk_of_slot[slot], micro_batch, start_s, end_s - start_s)
        )
    synced_s = (result.end_s + durations.late_sync_s[0]).tolist()
    sync_link = links[costs.sync_link[0]]
    for stage, done_s in enumerate(result.compute_end_s.tolist()):
        if synced_s[stage] > done_s:
            events.append(TraceEvent(stage, sync_link, "gradient_sync", None, None, done_s, synced_s[stage] - done_s))
        start_s, update_s = synced_s[stage], float(durations.update_s[0, stage])
        if not costs.staggered:
            start_s = max(synced_s)
            update_s = min(update_s, step_s - start_s)
        events.append(TraceEvent(stage, "compute", "optimizer", None, None, start_s, update_s))
    return sorted(events, key=lambda event: (event.stage, event.start_s))
