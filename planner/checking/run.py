"""A check, top to bottom: read the run, judge it, and find what to change."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...models.base.arithmetic import SCALARS
from ...models.base.errors import InputError
from ...models.files.text import PathLike
from ...models.frameworks.rules import common_rules
from ...models.inputs.jobs import JobSource, job_to_dict, load_job
from ...models.inputs.runs import Measured
from ...models.inputs.workloads import workload_of
from ...models.jobs.changes import Change, changed_job
from ...models.jobs.job import Job
from ...models.jobs.results import Plan
from ...models.layout.axes import AXIS_NAMES, axes_of
from ...models.layout.layout import SWITCHES
from ...models.workload.workload import Workload
from .. import api
from ..importing.findings import REFUSAL
from ..importing.imported import ImportedRun
from ..importing.kinds import is_foreign
from ..importing.run import import_run
from ..search.run import timer
from .attempt import Attempt, attempt
from .best import best_plan
from .edits import Editor
from .fixes import Fixer, Tried
from .memory import fullest_stage
from .results import Check, Verdict
from .speed import expected_s, judge_speed
from .tools import Tool, tool_of

FIXES_BUDGET_S = 1.0  # past it, only a run that has no fix yet is worked on
SAVED_AFTER_SURPRISE = 0.1  # of a run that ran out against the estimate, the share that a fix must save
ROUTING_MARGIN = 0.85  # of the capacity; past it, a run whose routing has no bound is warned
_SPLIT_KEYS = ("layout.stage_layers", "layout.vpp")
_AXES = dict.fromkeys(f"layout.{axis}" for axis in ("tp", "pp", "cp", "ep", "micro_batch_size"))


class _Memory(NamedTuple):
    verdict: Verdict
    limit_gib: float  # that the estimate of another layout may reach
    doubts: list[str]


def check(
    run: JobSource | Iterable[PathLike], db: api.Database = None, *, overrides: Mapping[str, Any] | None = None
) -> Check:
    """Whether a run launches and fits, whether its speed is normal, and what to change. Stores nothing.

    `run` is a job with its layout, or the launch scripts, configs and logs of one run. `overrides` fill its gaps.
    """
    if isinstance(run, Job | Mapping):
        return check_job(load_job(run, overrides=overrides), db)
    paths = [run] if isinstance(run, str | os.PathLike) else list(run)
    if len(paths) == 1 and not is_foreign(paths[0]):
        return check_job(load_job(paths[0], overrides=overrides), db)
    imported = import_run(paths, overrides)
    return check_job(imported.load(), db, imported)


def check_job(
    job: Job, db: api.Database = None, imported: ImportedRun | None = None, *, progress: api.Progress | None = None
) -> Check:
    _refuse_choices(job)
    tables = api.active_tables(db, [job.cluster.gpus[0].name])
    workload = workload_of(job, table=tables.get(job.cluster.gpus[0].name))
    measured = imported.measured if imported else None
    kinds = [kind for _, kind in imported.kinds] if imported else []
    tool = tool_of(kinds, workload.framework.name, workload.stack.current_release)
    limit_gib = workload.gpu.memory_gib * job.search.max_memory_fraction
    theirs: Attempt | None = None
    tolerated: dict[str, str] = {}
    try:
        theirs = attempt(job, workload)
    except InputError as error:
        if not (error.field or "").startswith("layout"):
            raise
        refusals, memory = [error.problem], _Memory("will_not_launch", limit_gib, [])
    if theirs:
        tolerated = _tolerated(theirs, tool, measured)
        refusals = [text for name, text in theirs.refusals.items() if name not in tolerated]
        memory = _judge_memory(theirs, measured, limit_gib)
    unsplit = imported.settings.get(REFUSAL) if imported and not measured else None
    refusals += [unsplit.value] if unsplit else []
    verdict: Verdict = "will_not_launch" if refusals else memory.verdict

    def editor_for(compared: Attempt, mended: Change) -> Editor:
        return Editor(tool, compared, imported.settings if imported else {}, (*mended, *_SPLIT_KEYS * bool(unsplit)))

    limits = memory.limit_gib, frozenset(tolerated)
    fixes = Fixer(
        job, workload, theirs, editor_for, *limits, verdict == "fits", bool(unsplit), timer(FIXES_BUDGET_S)
    ).fixes()
    best, proven = best_plan(job, workload, tool, memory.limit_gib, tables, progress)
    best = _best_of(job, workload, [best, theirs if verdict == "fits" else None], fixes)
    editor = editor_for(theirs, {}) if theirs else fixes[0].editor if fixes else best and editor_for(best, _AXES)
    measured_s = measured.step_time_s if measured else None
    return Check(
        verdict=verdict,
        refusals=tuple(refusals),
        doubts=(*tolerated.values(), *memory.doubts),
        estimate=theirs.estimate if theirs else None,
        fullest=fullest_stage(theirs.workload, theirs.estimate, limit_gib) if theirs else None,
        measured=measured,
        speed=judge_speed(theirs.workload, theirs.estimate, measured_s) if theirs and measured_s else None,
        fixes=tuple(fix.as_fix() for fix in fixes),
        best=Plan(**dict(best.estimate), rank=1) if best else None,
        best_edits=editor.all_edits(best) if best and editor else (),
        best_is_proven=proven,
        tool=tool.name,
        job=imported.job if imported else job_to_dict(job),
        notes=job.notes,
        unmodelled=imported.unmodelled if imported else (),
    )


def _refuse_choices(job: Job) -> None:
    lists = {"cluster.gpu": job.cluster.gpus, "cluster.num_gpus": job.cluster.num_gpus}
    lists |= {f"layout.{axis}": getattr(job.layout, axis) for axis in (*AXIS_NAMES, "pp", "vpp", "schedule")}
    for field, values in lists.items():
        if len(values) > 1:
            raise InputError("a check takes one value", field=field, fix="Pick one, or run a search.")


def _tolerated(theirs: Attempt, tool: Tool, measured: Measured | None) -> dict[str, str]:
    """The broken rules that do not stop this run, each with why."""
    framework = theirs.workload.framework.name
    if measured:
        return {name: f"the log shows that it started, though {text}" for name, text in theirs.refusals.items()}
    if not tool.has_own_rules:
        return {}
    pipeline = theirs.workload.setup.pipeline_of(theirs.layout)
    common = {rule.name for rule in common_rules(theirs.workload.candidate(SCALARS, pipeline, axes_of(theirs.layout)))}
    return {
        name: f"{tool.name} may have code for what plain {framework} refuses: {text}"
        for name, text in theirs.refusals.items()
        if name not in common
    }


def _judge_memory(theirs: Attempt, measured: Measured | None, limit_gib: float) -> _Memory:
    """A log knows better than the estimate. What it shows the estimate to lack, other layouts are taken to lack too."""
    estimate, peak_gib = theirs.estimate, theirs.estimate.peak_memory_gib
    if measured is None:
        verdict: Verdict = "does_not_fit" if not estimate.fits else "tight" if peak_gib > limit_gib else "fits"
        return _Memory(verdict, limit_gib, _routing_doubts(theirs))
    if measured.oom:
        if not estimate.fits:
            return _Memory("does_not_fit", limit_gib, [])
        doubt = "the log ran out of memory where the estimate fits: look for another process, or a setting not modelled"
        return _Memory("does_not_fit", min(limit_gib, (1 - SAVED_AFTER_SURPRISE) * peak_gib), [doubt])
    reserved_gib = measured.peak_reserved_gib or estimate.peak_allocated_gib
    lacking_gib = (
        measured.peak_allocated_gib or min(reserved_gib, estimate.peak_allocated_gib)
    ) - estimate.peak_allocated_gib
    if peak_gib + lacking_gib <= limit_gib:
        room_gib = max(limit_gib - max(lacking_gib, 0), peak_gib)
        return _Memory("fits", room_gib if estimate.fits else limit_gib, _ran_anyway(estimate.fits))
    return _Memory("tight", limit_gib - max(lacking_gib, 0), _ran_anyway(estimate.fits))


def _routing_doubts(theirs: Attempt) -> list[str]:
    estimate, is_dropless = theirs.estimate, theirs.job.software.routing == "dropless"
    is_close = estimate.fits and estimate.peak_memory_gib > ROUTING_MARGIN * estimate.capacity_gib
    doubt = "an untrained router may crowd one rank's experts, so the first steps can need more memory than this"
    return [doubt] * (is_dropless and theirs.layout.ep > 1 and is_close)


def _ran_anyway(estimate_fits: bool) -> list[str]:
    return [] if estimate_fits else ["the log shows that it ran, so the estimate of its memory is too high"]


def _best_of(job: Job, workload: Workload, found: list[Attempt | None], fixes: list[Tried]) -> Attempt | None:
    """A search that its budget cuts short, or that obeys a rule which the run gets past, may have missed these."""
    for fix in fixes:
        if all(key.startswith("layout.") or key.partition(".")[2] in SWITCHES for key in fix.change):
            change = {f"layout.{key.partition('.')[2]}": value for key, value in fix.change.items()}
            found.append(attempt(changed_job(job, change), workload))
    return min(filter(None, found), key=lambda each: expected_s(each.estimate), default=None)
