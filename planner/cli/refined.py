"""What a search chose for its plans beyond the table's columns: their switches and their splits."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from .common import print_table, print_text
from .plan_table import offload_text, plan_row

if TYPE_CHECKING:
    from ...models.jobs.results import Plan

SHORTEST_RUN = 3  # of equal counts, for them to be written as one


def print_refinements(plans: Sequence["Plan"]) -> None:
    """Prints nothing if no plan has a switch or a split of its own."""
    rows = [[str(plan.rank), _gain(plan), choices] for plan in plans if (choices := _choices(plan))]
    if rows:
        print_table(["#", "against balanced", "also chosen"], rows, left=(2,), wrap=2)
        print_text()


def _gain(plan: "Plan") -> str:
    if not (origin := plan.refined_from):
        return "same"
    gain, freed_gib = origin.step_time_s / plan.step_time_s - 1, origin.peak_memory_gib - plan.peak_memory_gib
    return f"{gain:.1%} faster" if gain > 0 else f"{freed_gib:.1f} GiB less"


def _choices(plan: "Plan") -> str:
    layout = plan.layout
    parts = [" ".join(f"{name}={str(value).lower()}" for name, value in layout.switches().items())]
    if layout.recompute == "selective" and layout.recompute_modules:
        parts.append(f"recomputes {', '.join(layout.recompute_modules)}")
    if offloaded := offload_text(plan_row(plan)):
        parts.append(f"offloads {offloaded}")
    if plan.refined_from and plan.refined_from.layout.stage_layers != layout.stage_layers:
        parts.append(f"layers by chunk: {_counts(layout.stage_layers)}")
    if plan.refined_from and any(layout.recompute_layers):
        parts.append(f"recomputed by stage: {_counts(layout.recompute_layers)}")
    return "; ".join(filter(None, parts))


def _counts(counts: Sequence[int]) -> str:
    """`2*30 3 1` is thirty counts of 2, a 3 and a 1."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return " ".join(f"{count}*{n}" if n >= SHORTEST_RUN else " ".join([str(count)] * n) for count, n in runs)
