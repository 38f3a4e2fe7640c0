"""Where a plan's ranks sit, in words."""

from itertools import groupby

from ...models.jobs.results import Estimate
from ...models.layout.seating import STAGES_OUTERMOST


def seat_facts(estimate: Estimate) -> list[tuple[str, str]]:
    """None for servers in one pod that are all at work."""
    seats, facts = estimate.placement, []
    if seats is None:
        return []
    if seats.racks:
        facts.append(("Racks", _islands_text(seats.racks, seats.gpus_per_rack, seats.across_racks)))
        facts += _stage_facts("rack", seats.stage_racks)
    if seats.pods > 1:
        facts.append(("Pods", _islands_text(seats.pods, seats.gpus_per_pod, seats.across_pods)))
        facts += _stage_facts("pod", seats.stage_pods)
    if seats.rank_order != STAGES_OUTERMOST:
        facts.append(("Rank order", f"{seats.rank_order}: the stages of a replica lie together"))
    if seats.idle_gpus:
        facts.append(("Idle", f"{seats.idle_gpus:,} of {estimate.num_gpus:,} GPUs, paid for"))
    return facts


def _stage_facts(island: str, spans: tuple[tuple[int, int], ...]) -> list[tuple[str, str]]:
    """Neighbouring stages that lie alike are named together."""
    if len(set(spans)) == 1:
        return []
    parts = []
    for span, alike in groupby(range(len(spans)), key=spans.__getitem__):
        stages = list(alike)
        parts.append(f"{_range_text(stages[0], stages[-1])} in {_range_text(*span)}")
    return [(f"Stages by {island}", ", ".join(parts))]


def _range_text(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)


def _islands_text(count: int, each: int | None, across: tuple[str, ...]) -> str:
    if count == 1:
        return f"1, with {each:,} GPUs at work"
    return f"{count:,}, with up to {each:,} GPUs at work in each; crossed by {', '.join(across)}"
