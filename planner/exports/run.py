"""Picks the writer for a target, and refuses what that framework could not launch."""

from base64 import b64encode
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from pydantic import computed_field

from ...models.base.errors import InputError
from ...models.base.values import CURRENT_YEAR, FrameworkName, Frozen
from ...models.estimates.estimate import estimate_layout
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from . import accelerate, deepspeed, megatron, torchtitan, trace
from .common import Target, allocator_environment, nodes
from .folder import launch_scripts, zipped
from .seats import host_order, rack_environment, seat_notes


class Export(Frozen):
    to: Target
    file_name: str
    text: str
    notes: tuple[str, ...]
    environment: dict[str, str]  # variables for every rank


class LaunchFolder(Frozen):
    to: Target
    files: dict[str, str]  # texts by file name
    notes: tuple[str, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def zip_base64(self) -> str:
        """The same files as one archive, in which the scripts stay executable."""
        return b64encode(zipped(self.files)).decode()


class WrittenFolder(Frozen):
    to: Target
    files: tuple[str, ...]  # paths
    notes: tuple[str, ...]


class Writer(NamedTuple):
    """`module` has `write(workload, layout) -> Written` and, unless it traces, `launch(workload, layout) -> Launch`."""

    module: ModuleType
    framework: FrameworkName | None  # whose plans it launches; None: any plan
    file_name: str


WRITERS: dict[Target, Writer] = {
    "megatron": Writer(megatron, "megatron", "megatron.args"),
    "torchtitan": Writer(torchtitan, "torchtitan", torchtitan.FILE_NAME),
    "deepspeed": Writer(deepspeed, "deepspeed", deepspeed.FILE_NAME),
    "accelerate": Writer(accelerate, "transformers", accelerate.FILE_NAME),
    "trace": Writer(trace, None, "trace.json"),
}


def targets_for(framework: FrameworkName) -> list[Target]:
    return [target for target, writer in WRITERS.items() if writer.framework in (None, framework)]


def export_layout(workload: Workload, layout: Layout, to: Target | None, *, stored: bool = False) -> Export:
    """A broken launch rule refuses the layout, unless it is `stored`: the rule may be newer than the plan."""
    to = to or _launch_target(workload.framework.name)
    writer = WRITERS[to]
    warnings = list(_warnings(workload, layout, to, stored)) if writer.framework else []
    text, notes, variables = writer.module.write(workload, layout)
    environment = {}
    if writer.framework:
        environment = allocator_environment(workload) | rack_environment(workload, layout) | dict(variables)
        notes = [*notes, *seat_notes(workload, layout)]
    if environment:
        notes = [*notes, f"Set on every rank: {' '.join(map('='.join, environment.items()))}"]
    return Export(to=to, file_name=writer.file_name, text=text, notes=(*warnings, *notes), environment=environment)


def launch_folder(workload: Workload, layout: Layout, to: Target | None, *, stored: bool = False) -> LaunchFolder:
    export = export_layout(workload, layout, to, stored=stored)
    writer = WRITERS[export.to]
    files = {export.file_name: export.text}
    if writer.framework:
        launch = writer.module.launch(workload, layout)
        scripts = launch_scripts(launch, export.environment, *nodes(workload, layout), host_order(workload, layout))
        files |= {**launch.files, **scripts}
    return LaunchFolder(to=export.to, files=files, notes=export.notes)


def why_unbuildable(workload: Workload, layout: Layout) -> Iterator[str]:
    """Launch rules judge the layout. Only the export knows whether the framework can build the model."""
    try:
        export_layout(workload, layout, None)
    except InputError as error:
        if error.field == "model":
            yield f"these plans cannot be exported. {error}"


def _warnings(workload: Workload, layout: Layout, to: Target, stored: bool) -> Iterator[str]:
    made_for = workload.framework.name
    if WRITERS[to].framework != made_for:
        raise InputError(
            f"this plan was made for {made_for}, whose memory use and launch rules differ from {to}'s",
            field="to",
            fix=f"Export it to {' or '.join(targets_for(made_for))}, "
            f"or search again with software.framework: {WRITERS[to].framework}.",
        )
    estimate = estimate_layout(workload, layout)
    if not estimate.launchable:
        refusal = f"{made_for} would refuse this layout: {'; '.join(estimate.warnings)}"
        if not stored:
            raise InputError(refusal, field="layout")
        yield f"{refusal}. The plan is older than that rule: search again."
    needed, capacity = estimate.peak_memory_gib, estimate.capacity_gib
    if needed > capacity:
        yield f"This layout does not fit: it needs {needed:.1f} GiB of {capacity:.1f} GiB."
    elif not estimate.fits:
        yield f"This layout does not fit: it offloads {estimate.host_memory_gib:.1f} GiB, more than a host has."
    if not workload.stack.current_release:
        yield f"The plan assumes software from before {CURRENT_YEAR}. These settings are for today's {to}."


def _launch_target(framework: FrameworkName) -> Target:
    target = targets_for(framework)[0]
    if target == "trace":
        fix = "Search again with another --framework, or give --to trace."
        raise InputError(f"a {framework} plan has no launch settings", fix=fix)
    return target
