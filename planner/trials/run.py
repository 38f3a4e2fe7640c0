"""`trials`: the layouts most worth a short real run, given the runs that the site has reported."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.limits import check_limit
from ...models.base.messages import located
from ...models.base.values import Objective
from ...models.costs.step import layout_costs
from ...models.estimates.estimate import estimate_layout
from ...models.hardware.table import CostTable
from ...models.inputs.jobs import JobSource, load_job
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.layout.axes import axes_of
from ...models.workload.reported import subject_of
from ...models.workload.resolve import layout_of_job
from ...storage.cost_tables import list_tables
from ...storage.store import Store
from .. import api
from ..calibration.reports import Report, reports_by_framework, run_identity
from ..calibration.tables import measurements_of, waiting_note, waiting_tables
from .choose import WORTH_A_RUN, WORTH_A_SECOND_RUN, Option, choose, value_of
from .folders import write_trial_folder
from .results import BestRun, TrialRun, Trials

SEARCHED_PLANS = 16  # a site's runs can move a layout up from this far down
MOST_TRIALS = SEARCHED_PLANS
MOST_CHOICES = 1000
MOST_TRIED = 200  # the latest of a job's runs


class _Choice(NamedTuple):
    id: Any
    job: Job
    option: Option


def trials(
    job: JobSource | None = None,
    db: api.Database = None,
    *,
    count: int = 2,
    folder: str | os.PathLike[str] | None = None,
    among: Sequence[tuple[Any, JobSource]] | None = None,
    progress: api.Progress | None = None,
) -> Trials:
    """Up to `count` layouts of the job that are worth a short run, and none once its reported runs have settled it.

    `among` takes the job's place: ids and jobs with their layouts, of which `count` are always named. With `folder`,
    each trial's launch files go into a folder under it. Nothing is stored.
    """
    if (job is None) == (among is None):
        raise InputError("there must be either a job or layouts to choose among", fix="Give one of the two.")
    most = MOST_TRIALS if among is None else MOST_CHOICES
    if not isinstance(count, int) or not 1 <= count <= most:
        raise InputError(f"must be from 1 to {most:,}", field="count")
    objective: Objective
    with api.opened(db) as store:
        if job is None:
            choices, objective, result = _given(among or (), store), "time", Trials(status="try")
        else:
            job = load_job(job)
            (choices, result), objective = _searched(job, store, progress), job.search.objective
        gpus = {choice.option.workload.gpu.name for choice in choices}
        waiting = [waiting_note(record) for record in waiting_tables(store) if record.gpu in gpus]
        tried, failed = _reported(store, [choice.option for choice in choices])
    if not choices:
        return result
    named, result = _named(choices, tried, failed, count, objective, always=job is None, result=result)
    notes: list[str] = []
    for place, (choice, trial) in enumerate(named if folder is not None else ()):
        path, own = write_trial_folder(Path(folder or "."), choice.job, *choice.option[:2])
        named[place] = choice, trial.model_copy(update={"folder": str(path)})
        notes += own
    listed, warnings = tuple(trial for _, trial in named), (*result.warnings, *waiting)
    return result.model_copy(update={"trials": listed, "warnings": warnings, "notes": tuple(dict.fromkeys(notes))})


def _searched(job: Job, store: Store, progress: api.Progress | None) -> tuple[list[_Choice], Trials]:
    settings = job.search.model_copy(update={"top": max(min(job.search.top, 4 * SEARCHED_PLANS), SEARCHED_PLANS)})
    found = api.search(job.model_copy(update={"search": settings}), store, store=False, progress=progress)
    tables, choices = api.active_tables(store, {plan.gpu for plan in found.plans}), []
    for plan in found.plans:
        own = api.job_of_plan(job, plan)
        scale = plan.global_batch_size / job.train.global_batch_size
        workload = replace(workload_of(own, 0, tables.get(plan.gpu)), batch_scale=scale)
        choices.append(_Choice(None, own, Option(workload, plan.layout)))
    return choices, Trials(status="try" if choices else "infeasible", reasons=found.reasons, warnings=found.warnings)


def _given(among: Sequence[tuple[Any, JobSource]], store: Store) -> list[_Choice]:
    if not among:
        raise InputError("there are no layouts to choose among", field="among")
    check_limit(len(among), MOST_CHOICES, "layouts to choose among")
    tables, choices = api.active_tables(store), []
    for own_id, source in among:
        with located(within=f"id {own_id}"):
            job = load_job(source)
            choices.append(_Choice(own_id, job, _option(job, tables)))
    return choices


def _option(job: Job, tables: Mapping[str, CostTable]) -> Option:
    workload = workload_of(job, 0, tables.get(job.cluster.gpus[0].name), shared=True)
    return Option(workload, layout_of_job(workload, job))


def _reported(store: Store, options: Sequence[Option]) -> tuple[list[Option], set[Hashable]]:
    """The timed runs of the options' jobs, and the identities of the runs that ran out of memory."""
    tables, by_task = api.active_tables(store), {_task(option): option.workload for option in options}
    gpus = {option.workload.gpu.name for option in options}
    reports: list[Report] = []
    for record in list_tables(store):
        if record.active and record.gpu in gpus:
            for own in reports_by_framework(measurements_of(store, record).items()).values():
                reports += own
    lengths = {option.workload.train.seq_len for option in options}
    reports = [report for report in reports if report.measurement.shape["job"]["train"]["seq_len"] in lengths]
    failed, tried = {report.identity for report in reports if report.ran_out}, {}
    for report in reports:
        if report.measurement.op == "training_step" and report.identity not in failed:
            option = _option(report.job, tables)
            if like := by_task.get(_task(option)):  # the job, not the run, says what counts in the objective
                terms = {name: getattr(like, name) for name in ("price_per_gpu_hour", "reliability", "batch_scale")}
                tried[report.identity] = Option(
                    replace(option.workload, **terms), option.layout, report.measurement.time_us * 1e-6
                )
    return list(tried.values())[-MOST_TRIED:], failed


def _task(option: Option) -> Hashable:
    """Equal for runs that do the same training on the same GPUs."""
    workload, train = option.workload, option.workload.train
    cluster = workload.gpu.name, option.layout.num_gpus, workload.framework.name
    return subject_of(workload), cluster, train.global_batch_size, train.precision, train.optimizer, bool(train.lora)


def _outline(option: Option) -> Hashable:
    """What a log is sure to tell of a layout, and what a search keeps when calibration moves a layer or two."""
    layout = option.layout
    return _task(option), layout.pp, layout.vpp, layout.schedule, axes_of(layout)


def _repeats(option: Option, run: Option) -> bool:
    """A run of the same outline stands for it, unless the option's switches or split should be clearly quicker."""
    if _outline(option) != _outline(run):
        return False
    own_s, run_s = (layout_costs(it.workload, it.layout).step_times_s()[0] for it in (option, run))
    return bool(own_s > (1 - WORTH_A_RUN) * run_s)


def _named(
    choices: Sequence[_Choice],
    tried: Sequence[Option],
    failed: set[Hashable],
    count: int,
    objective: Objective,
    *,
    always: bool,
    result: Trials,
) -> tuple[list[tuple[_Choice, TrialRun]], Trials]:
    """With `always`, those that are not worth a run fill the count: last of all, those that ran out of memory."""
    reported = dict.fromkeys((run_identity(*run[:2]) for run in tried), False) | dict.fromkeys(failed, True)
    fresh, spare = [], []
    for choice in choices:
        ran_out = reported.get(run_identity(*choice.option[:2]))
        if ran_out is not None:
            spare.append((ran_out, choice))
        elif always or not any(_repeats(choice.option, run) for run in tried):
            fresh.append(choice)
    picks = choose([*(choice.option for choice in fresh), *tried], count, objective) if fresh else []
    least_gains = (WORTH_A_SECOND_RUN if len(tried) + place < 2 else WORTH_A_RUN for place in range(len(picks)))
    worthwhile = [pick for pick, least in zip(picks, least_gains, strict=True) if (pick.expected_gain or 0) >= least]
    rows = [(fresh[pick.option], *pick[1:]) for pick in (picks if always or not tried else worthwhile)]
    if always:
        rows += [(choice, 0.0, 0.0) for _, choice in sorted(spare, key=lambda it: it[0])]
    named = []
    for choice, chance, gain in rows[:count]:
        estimate = estimate_layout(*choice.option[:2])
        named.append((choice, TrialRun(**dict(estimate), id=choice.id, chance_best=chance, expected_gain=gain)))
    if not tried:
        return named, result
    best = min(tried, key=lambda option: value_of(option, np.array([option.measured_s]), objective)[0])
    update = {
        "status": "try" if worthwhile else "done",
        "best": BestRun(**dict(estimate_layout(*best[:2])), measured_step_time_s=best.measured_s or 0.0),
        "tried": len(tried),
        "expected_gain": picks[0].expected_gain if picks else 0.0,
    }
    return named, result.model_copy(update=update)
