"""What refinement changed in a search's plans."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .common import print_table, print_text

if TYPE_CHECKING:
    from ...models.jobs.results import Plan


def print_refinements(plans: Sequence["Plan"]) -> None:
    """Prints nothing if no plan is refined."""
    rows = []
    for plan in plans:
        if origin := plan.refined_from:
            layout, gain = plan.layout, origin.step_time_s / plan.step_time_s - 1
            freed_gib = origin.peak_memory_gib - plan.peak_memory_gib
            change = f"{gain:.1%} faster" if gain > 0 else f"{freed_gib:.1f} GiB less"
            split = _counts(layout.stage_layers)
            if any(layout.recompute_layers):
                split += f"; recomputed by stage: {_counts(layout.recompute_layers)}"
            rows.append([str(plan.rank), change, split])
    if rows:
        print_table(["#", "refined", "layers by chunk"], rows, left=(2,), wrap=2)
        print_text("Gains are over the balanced layout. The proof below covers balanced layouts.\n")


def _counts(counts: Sequence[int]) -> str:
    return " ".join(map(str, counts))
