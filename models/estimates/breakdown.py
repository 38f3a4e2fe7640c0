"""Where a step's time goes, found by simulating it again with less and less communication."""

from typing import NamedTuple

import numpy as np

from ..costs.pieces import EXPOSED_CAUSES
from ..costs.step import StepCosts
from ..hardware.fabric import HOST_LINK, fabric_of
from ..pipeline.timeline import SlotTimes


class Breakdown(NamedTuple):
    compute_time_s: float  # the step, if communication took no time
    by_cause_s: dict[str, float]
    exposed_by_link_s: dict[str, float]
    memory_bound_share: float


def breakdown(costs: StepCosts, step_s: float, slots: SlotTimes) -> Breakdown:
    pipeline, pieces = costs.pipeline, costs.pieces
    offload = costs.workload.stack.offload
    own_host_s = costs.simulate(0, "sync")[0] if offload.optimizer else step_s
    alone_s, _, alone = costs.simulate(0, "none")
    bare_s = costs.simulate(0, "bare")[0] if offload.activations else alone_s
    with_layers_s = costs.simulate(0, "layers")[0]
    with_sends_s = costs.simulate(0, "pipeline")[0] if pipeline.pp > 1 else with_layers_s
    # With staggered steps a wait can shorten a stage's span, so keep the times in order.
    _, own_host_s, with_sends_s, with_layers_s, alone_s, bare_s = np.minimum.accumulate(
        [step_s, own_host_s, with_sends_s, with_layers_s, alone_s, bare_s]
    ).tolist()
    counts = costs.slot_runs(0)
    runs = pipeline.by_stage(counts * pipeline.piece_counts.T).sum(axis=-1)  # by piece and stage

    def by_stage(by_piece: np.ndarray) -> np.ndarray:
        return by_piece[..., 0] @ runs

    busy_s = by_stage(pieces.alone_s.sum(axis=0) + pieces.weight_gradient_s)
    optimizer_s = float(alone.update_s.min() if costs.staggered else alone.update_s.max())
    compute_s = min(float(busy_s.max()), bare_s - optimizer_s) + alone_s - bare_s  # with its waits for activations
    shared_host = {HOST_LINK: step_s - own_host_s} if offload.optimizer else {}
    by_cause_s = by_stage(pieces.exposed_by_cause_s).sum(axis=-1)
    scale = (with_layers_s - alone_s) / (by_cause_s.sum() or 1)
    exposed_s = dict(zip(EXPOSED_CAUSES, (scale * by_cause_s).tolist(), strict=True))
    pp_s, sync_s = with_sends_s - with_layers_s, own_host_s - with_sends_s
    # After the last backward the ranks also agree on the norm, and the two ends sum a shared embedding's gradients.
    agreement_s = min(float(costs.agreement_s[0]), sync_s)
    ends_s = min(float(costs.vocabulary_sync_s[0]) * pipeline.shares_vocabulary_across_stages, sync_s - agreement_s)

    by_link_s = scale * by_stage(pieces.exposed_by_link_s).sum(axis=-1)
    sends_s = np.bincount(slots.send_link.ravel(), slots.send_s.ravel(), minlength=len(by_link_s))
    by_link_s += pp_s * sends_s / (sends_s.sum() or 1)
    by_link_s[costs.sync_link[0]] += sync_s
    by_link_s[0] = max(own_host_s - alone_s - by_link_s[1:].sum(), 0.0)  # ranks in lockstep wait on the nearest link
    links = [level.name for level in fabric_of(costs.workload.gpu)]
    return Breakdown(
        alone_s,
        {
            "compute": compute_s,
            "bubble": max(alone_s - compute_s - optimizer_s, 0.0),
            "optimizer": optimizer_s,
            **{axis: exposed_s[axis] for axis in ("tp", "cp", "ep")},
            "pp": pp_s + ends_s,
            "dp": exposed_s["dp"] + max(sync_s - agreement_s - ends_s, 0.0),
            "stragglers": exposed_s["stragglers"] + agreement_s,
            **shared_host,
        },
        dict(zip(links, by_link_s.tolist(), strict=True)) | shared_host,
        min(float(by_stage(pieces.memory_bound_s)[busy_s.argmax()] / busy_s.max()), 1.0),
    )
