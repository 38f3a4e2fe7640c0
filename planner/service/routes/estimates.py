"""One layout that is not stored: its estimate, its timeline and its exports."""

import yaml
from fastapi import APIRouter, Response

from ....models.base.values import Frozen
from ....models.inputs.jobs import job_to_dict
from ....models.jobs.job import Job
from ....models.jobs.results import Estimate
from ....models.layout.layout import Layout
from ....models.workload.resolve import layout_of_job
from ....models.workload.workload import Workload
from ... import api
from ...calibration.sources.training_logs import TRIAL_JOB_FILE
from ...exports.common import Target
from ...exports.run import Export, LaunchFolder, export_layout, launch_folder
from ...exports.trace import step_events
from ..context import Context, ContextDep
from ..errors import documented
from .jobs import JobBody, job_of

MAX_TIMELINE_EVENTS = 12_000  # what a browser draws without lag; the trace export has them all

router = APIRouter(tags=["estimates"], responses=documented(413))


class TimelineEvent(Frozen):
    stage: int
    track: str
    kind: str
    chunk: int | None
    micro_batch: int | None
    start_s: float
    duration_s: float


class Timeline(Frozen):
    events: tuple[TimelineEvent, ...]
    omitted_s: tuple[float, float] | None  # the middle of a long step, whose events are left out


@router.post("/estimate")
async def estimate(body: JobBody, context: ContextDep, response: Response) -> Estimate:
    """Memory, time and cost of the job's one layout, whether or not it fits."""
    return await context.compute(lambda: api.estimate(job_of(body, response), context.store))


@router.post("/timeline")
async def timeline(body: JobBody, context: ContextDep, response: Response) -> Timeline:
    """The simulated step, for drawing. Of a long one, the start and the end."""
    return await context.compute(lambda: _timeline(*_resolve(job_of(body, response), context)))


@router.post("/export")
async def export(body: JobBody, to: Target, context: ContextDep, response: Response) -> Export:
    """Launch settings for the job's one layout, or its step as a Perfetto trace."""
    return await context.compute(lambda: export_layout(*_resolve(job_of(body, response), context), to))


@router.post("/launch-folder")
async def folder(body: JobBody, context: ContextDep, response: Response, trial: bool = False) -> LaunchFolder:
    """The files that launch the job's one layout, as `meshplan export --dir` writes them.

    With `trial`, also the job itself, by which `meshplan calibrate --runs` knows a log that lies beside it.
    """
    return await context.compute(lambda: _folder(job_of(body, response), context, trial))


def _folder(job: Job, context: Context, is_trial: bool) -> LaunchFolder:
    launch = launch_folder(*_resolve(job, context), None)
    own = {TRIAL_JOB_FILE: yaml.safe_dump(job_to_dict(job), sort_keys=False)} if is_trial else {}
    return launch.model_copy(update={"files": launch.files | own})


def _resolve(job: Job, context: Context) -> tuple[Workload, Layout]:
    workload = api.active_workload(job, context.store)
    return workload, layout_of_job(workload, job)


def _timeline(workload: Workload, layout: Layout) -> Timeline:
    events, omitted_s = step_events(workload, layout), None
    if len(events) > MAX_TIMELINE_EVENTS:
        half = MAX_TIMELINE_EVENTS // 2
        omitted_s = events[half].start_s, events[-half].start_s
        events = events[:half] + events[-half:]
    return Timeline(events=tuple(TimelineEvent(**event._asdict()) for event in events), omitted_s=omitted_s)
