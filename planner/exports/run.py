"""Picks the writer for a target, and refuses what that framework could not launch."""

from collections.abc import Callable
from typing import NamedTuple

from ...models.errors import InputError
from ...models.estimate import estimate_layout
from ...models.layout import Layout
from ...models.values import CURRENT_YEAR, FrameworkName, Frozen
from ...models.workload import Workload
from .. import api
from . import accelerate, deepspeed, megatron, torchtitan, trace
from .common import Target, Written


class Export(Frozen):
    to: Target
    file_name: str
    text: str
    notes: tuple[str, ...]


class Writer(NamedTuple):
    write: Callable[[Workload, Layout], Written]
    framework: FrameworkName | None  # whose plans it launches; None: any plan
    file_name: str


WRITERS: dict[Target, Writer] = {
    "megatron": Writer(megatron.write, "megatron", "megatron.args"),
    "torchtitan": Writer(torchtitan.write, "torchtitan", torchtitan.FILE_NAME),
    "deepspeed": Writer(deepspeed.write, "deepspeed", deepspeed.FILE_NAME),
    "accelerate": Writer(accelerate.write, "transformers", accelerate.FILE_NAME),
    "trace": Writer(trace.write, None, "trace.json"),
}


def targets_for(framework: FrameworkName) -> list[Target]:
    return [target for target, writer in WRITERS.items() if writer.framework in (None, framework)]


def export_layout(workload: Workload, layout: Layout, to: Target) -> Export:
    writer, made_for = WRITERS[to], workload.software.framework
    warnings = []
    if writer.framework is not None:
        if writer.framework != made_for:
            raise InputError(
                f"this plan was made for {made_for}, whose memory use and launch rules differ from {to}'s",
                field="to",
                fix=f"Export it to {' or '.join(targets_for(made_for))}, "
                f"or search again with software.framework: {writer.framework}.",
            )
        estimate = estimate_layout(workload, layout)
        if not estimate.launchable:
            raise InputError(f"{made_for} would refuse this layout: {' '.join(estimate.warnings)}", field="layout")
        if not estimate.fits:
            needed, capacity = estimate.peak_memory_gib, estimate.capacity_gib
            warnings.append(f"This layout does not fit: it needs {needed:.1f} GiB of {capacity:.1f} GiB.")
        if (year := workload.software.year) < CURRENT_YEAR:
            warnings.append(f"The plan assumes software of {year}. These settings are for today's {to}.")
    text, notes = writer.write(workload, layout)
    return Export(to=to, file_name=writer.file_name, text=text, notes=(*warnings, *notes))


def _launch_target(framework: FrameworkName) -> Target:
    target = targets_for(framework)[0]
    if target == "trace":
        fix = "Search again with another --framework, or give --to trace."
        raise InputError(f"a {framework} plan has no launch settings", fix=fix)
    return target


def export_plan(plan_id: int, to: Target | None, db: api.Database = None) -> Export:
    """A stored plan, by default for its framework. Its trace is simulated anew, with the cost table active now."""
    with api.opened(db) as store:
        job, stored = api.load_plan(plan_id, store)
        workload = api.active_workload(job, store)
    export = export_layout(workload, stored.plan.layout, to or _launch_target(stored.plan.framework))
    if not stored.stale:
        return export
    note = "This plan is stale: its GPU has another cost table now. `meshplan replan` searches again."
    return export.model_copy(update={"notes": (note, *export.notes)})
