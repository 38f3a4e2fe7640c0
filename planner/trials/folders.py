"""A trial's launch folder."""

from itertools import count
from pathlib import Path

import yaml

from ...models.base.errors import InputError
from ...models.inputs.jobs import job_to_dict
from ...models.jobs.job import Job
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from ..calibration.sources.training_logs import TRIAL_JOB_FILE
from ..exports.folder import save_folder
from ..exports.run import launch_folder

_HEADING = "# The job that this folder launches. `meshplan calibrate --runs` reads it for a log that lies beside it.\n"


def write_trial_folder(parent: Path, job: Job, workload: Workload, layout: Layout) -> tuple[Path, tuple[str, ...]]:
    """Into the first free `trial-N`, with the export's notes. A folder that has this job already stays as it is."""
    text = _HEADING + yaml.safe_dump(job_to_dict(job), sort_keys=False, default_flow_style=None)
    folders = (parent / f"trial-{number}" for number in count(1))
    folder = next(folder for folder in folders if _is_free(folder) or _holds(folder, text))
    try:
        launch = launch_folder(workload, layout, None)
        files, notes = launch.files, launch.notes
    except InputError as error:
        files, notes = {}, (f"{folder} has its job, but nothing that launches it: {error.problem}",)
    if _is_free(folder):
        save_folder({**files, TRIAL_JOB_FILE: text}, folder)
    return folder, notes


def _is_free(folder: Path) -> bool:
    """Also where that cannot be told: writing then says why."""
    try:
        folder.lstat()
    except OSError:
        return True
    return False


def _holds(folder: Path, text: str) -> bool:
    try:
        return (folder / TRIAL_JOB_FILE).read_bytes() == text.encode()
    except OSError:
        return False
