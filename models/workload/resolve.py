"""From a job's `layout` section to a whole layout, or a clear account of why there is none."""

from dataclasses import replace
from typing import Any

from ..base.arithmetic import SCALARS
from ..base.errors import InputError
from ..base.values import ScheduleName
from ..frameworks.rules import batch_divides, flushes_divide_step, shards_divide_replicas
from ..jobs.job import Job, LayoutPins
from ..layout.axes import Axes, Mesh, MicroBatch, RecomputeMode, Sharding
from ..layout.layout import Layout
from ..layout.schedules import SCHEDULES
from ..layout.seating import idle_gpus_of
from ..pipeline.shape import Pipeline
from .workload import Workload


def layout_of_job(workload: Workload, job: Job) -> Layout:
    """The one layout that a job names."""
    for field, values in (("gpu", job.cluster.gpus), ("num_gpus", job.cluster.num_gpus)):
        if len(values) > 1:
            raise InputError("an estimate takes one value", field=f"cluster.{field}", fix="Pick one, or run a search.")
    return resolve_layout(workload, job.layout, next(iter(job.cluster.num_gpus), None))


def resolve_layout(workload: Workload, pins: LayoutPins, num_gpus: int | None) -> Layout:
    """Refuses what cannot be estimated. What only a framework would refuse is left for the estimate to report."""

    def pinned(axis: str, default: Any) -> Any:
        values = getattr(pins, axis)
        if len(values) > 1:
            raise InputError("an estimate takes one value", field=f"layout.{axis}", fix="Pick one, or run a search.")
        return values[0] if values else default

    tp, pp, cp = (pinned(axis, 1) for axis in ("tp", "pp", "cp"))
    if idle := idle_gpus_of(workload.gpu, num_gpus, pins.gpus_per_rack, pins.idle_gpus):
        workload = replace(workload, arrangement=workload.arrangement._replace(idle_gpus=idle))
    dp = _data_parallel_size(pinned("dp", None), tp * pp * cp, num_gpus and num_gpus - idle, idle)
    schedule = pinned("schedule", "interleaved" if pinned("vpp", 1) > 1 else "1f1b")
    pipeline = checked_pipeline(workload, pins, schedule, pp, pinned("vpp", SCHEDULES[schedule].vpp or 1))
    sequence_parallel = int(pinned("sequence_parallel", workload.framework.has_sequence_parallel) and tp > 1)
    axes: Axes[int] = Axes(
        mesh := Mesh(dp, tp, cp, pinned("ep", 1), pinned("etp", 1)),
        Sharding(pinned("zero", workload.framework.default_zero), pinned("shard_size", dp * cp)),
        MicroBatch(
            sequence_parallel,
            pinned("micro_batch_size", 1),
            RecomputeMode[pinned("recompute", "selective" if pins.recompute_modules else "none")],
        ),
    )
    candidate = workload.candidate(SCALARS, pipeline, axes)
    for field, rule in (
        ("micro_batch_size", batch_divides(candidate)),
        ("pipeline_micro_batches", flushes_divide_step(candidate)),
        ("shard_size", shards_divide_replicas(candidate)),
    ):
        if not rule.holds:
            raise InputError(rule.refusal(axes), field=f"layout.{field}", fix=f"Change {' or '.join(rule.axes)}.")
    if mesh.ep * mesh.etp > mesh.stage_gpus:
        raise InputError(
            f"ep * etp = {mesh.ep * mesh.etp} is more than a stage's dp * cp * tp = {mesh.stage_gpus} GPUs",
            field="layout.ep",
            fix="ep is carved out of the same GPUs: lower it, or raise dp.",
        )
    return workload.layout(pipeline, axes)


def checked_pipeline(workload: Workload, pins: LayoutPins, name: ScheduleName, pp: int, vpp: int) -> Pipeline:
    schedule, layers, chunks = SCHEDULES[name], workload.model.num_layers, pp * vpp
    if vpp != schedule.vpp and (schedule.vpp or vpp == 1):
        needs = f"vpp = {schedule.vpp}" if schedule.vpp else "vpp of 2 or more"
        raise InputError(f"the {name} schedule needs {needs}, not {vpp}", field="layout.vpp", fix="Change either.")
    if schedule.copies > 1 and pp % 2:
        raise InputError(f"the {name} schedule needs an even pp, not {pp}", field="layout.pp", fix="Try dualpipev.")
    if chunks > layers + 2:
        raise InputError(
            f"pp * vpp = {chunks} chunks is more than the {layers} layers, the embedding and the loss can fill",
            field="layout.pp",
            fix="Lower pp or vpp.",
        )
    if pins.stage_layers and (len(pins.stage_layers) != chunks or sum(pins.stage_layers) != layers):
        raise InputError(
            f"{len(pins.stage_layers)} counts that sum to {sum(pins.stage_layers)}",
            field="layout.stage_layers",
            fix=f"Give pp * vpp = {chunks} counts that sum to the model's {layers} layers.",
        )
    if pins.recompute_layers and len(pins.recompute_layers) != pp:
        fix = f"Give one for each of the pp = {pp} stages."
        raise InputError(f"{len(pins.recompute_layers)} counts", field="layout.recompute_layers", fix=fix)
    pipeline = workload.setup.pipeline(name, pp, vpp, pins.stage_layers, pins.recompute_layers)
    for stage, count in enumerate(pins.recompute_layers or ()):
        if count > pipeline.layers_of(stage):
            problem = f"stage {stage} has {pipeline.layers_of(stage)} layers, not {count}"
            raise InputError(problem, field="layout.recompute_layers", fix="Lower its count.")
    return pipeline


def _data_parallel_size(dp: int | None, model_gpus: int, num_gpus: int | None, idle: int) -> int:
    """`num_gpus` are those at work."""
    beside = f" beside the {idle} idle" * bool(idle)
    if num_gpus is None:
        if dp is None:
            raise InputError("an estimate needs the GPU count", field="cluster.num_gpus", fix="Give it, or layout.dp.")
        return dp
    if dp is None and num_gpus % model_gpus:
        problem = f"tp * pp * cp = {model_gpus} does not divide the {num_gpus} GPUs{beside}"
        raise InputError(problem, field="layout", fix="Change a degree, or cluster.num_gpus.")
    if dp is not None and dp * model_gpus != num_gpus:
        problem = f"dp * tp * pp * cp = {dp * model_gpus}, but cluster.num_gpus is {num_gpus}{beside}"
        fix = "Leave dp out to have it worked out; ep adds no GPUs."
        if dp * model_gpus < num_gpus:
            fix += f" To pay for the rest unused, state layout.idle_gpus: {num_gpus + idle - dp * model_gpus}."
        raise InputError(problem, field="layout.dp", fix=fix)
    return num_gpus // model_gpus
