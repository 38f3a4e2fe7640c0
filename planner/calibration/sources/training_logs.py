"""One training log as a measured run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....models.base.errors import InputError
from ....models.base.messages import located
from ....models.catalogue.gpus import known_gpu
from ....models.files.text import read_start
from ....models.hardware.gpu import Gpu
from ....models.inputs.jobs import job_to_dict, load_job
from ....models.inputs.runs import Measured
from ....models.jobs.job import Job
from ....models.layout.axes import AXIS_NAMES
from ....models.layout.layout import SWITCHES
from ....models.workload.reported import model_key
from ...importing.findings import Basis
from ...importing.imported import IncompleteError
from ...importing.kinds import START_BYTES, kind_of
from ...importing.run import import_run

TRIAL_JOB_FILE = "trial-job.yaml"  # in each folder that `meshplan trials` writes
_TABLE_SUFFIXES = (".csv", ".tsv")
_RUN_SECTIONS = ("cluster", "train", "software", "layout")
_LAYOUT_CHOICES = tuple(f"layout.{axis}" for axis in (*AXIS_NAMES, "pp", "vpp", "schedule"))
_CHOICES = ("cluster.gpu", "cluster.num_gpus", *_LAYOUT_CHOICES)  # a job may list several values of these


def is_training_log(path: Path) -> bool:
    """A table of runs may quote a log in its notes. A pipe can be read only once, and is taken for such a table."""
    if path.suffix.lower() in _TABLE_SUFFIXES or not path.is_file():
        return False
    start = read_start(path, START_BYTES)
    if '"measured"' in start and '"job"' in start:
        return False
    if "busbw" in start and "algbw" in start and kind_of(start) != "log":
        raise InputError("this is the output of nccl-tests", file=str(path), fix="Give it with --nccl.")
    kind = kind_of(start, "" if "step_time" in start.partition("\n")[0] else path.name)
    if kind in ("script", "python"):
        raise InputError("this is a script, which measured nothing", file=str(path), fix="Give the log of its run.")
    return kind == "log"


def read_training_log(path: Path, gpu: Gpu | None, job: Job | None) -> tuple[Job, Measured]:
    """What the log tells stands. `job` gives the rest, so one job serves the logs of all its layouts.

    A trial's log has its own job beside it.
    """
    try:
        run = import_run(path)
    except IncompleteError as error:
        run = error.partial
    if run.measured is None:
        fix = "Give the log of the rank that prints the steps, and let the run take ten or more."
        raise InputError("the log has no step time, memory figure or out-of-memory error", file=str(path), fix=fix)
    measured, told = run.measured, {key: it.value for key, it in run.settings.items() if it.basis > Basis.DEFAULT}
    if (beside := path.with_name(TRIAL_JOB_FILE)).is_file():
        job = load_job(beside)
    given = _settings_of(job, told) if job else {}
    if gpu and not known_gpu(gpu.name):  # a driver's name cannot tell a custom GPU from its base
        given["cluster.gpu"] = gpu.model_dump(mode="json")
    elif gpu and "cluster.gpu" not in told:
        given["cluster.gpu"] = gpu.name
    try:
        run = import_run(path, given)
    except IncompleteError as error:
        fix = "Name it with --gpu." if list(error.missing) == ["cluster.gpu"] else "Give the run's job with --job."
        raise InputError(f"the log does not tell {', '.join(error.missing)}", file=str(path), fix=fix) from None
    with located(file=str(path)):
        logged = run.load()
    if job:  # a switch that neither states is the job's tuned practice, and not its flag's default
        untold = {name: getattr(job.software, name) for name in SWITCHES if f"software.{name}" not in told}
        logged = logged.model_copy(update={"software": logged.software.model_copy(update=untold)})
    if job and model_key(job.model) == model_key(logged.model):  # a log leaves out some of a model's details
        notes = tuple(note for note in logged.notes if not note.startswith("model: "))
        logged = logged.model_copy(update={"model": job.model, "notes": notes})
    return logged, run.measured or measured


def _settings_of(job: Job, told: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, those that the log leaves open. Its layout counts only if the log is of that layout."""
    content = job_to_dict(job)
    settings = {f"{section}.{key}": value for section in _RUN_SECTIONS for key, value in content[section].items()}
    choices = {key: settings.pop(key) for key in _CHOICES if isinstance(settings.get(key), list)}
    settings |= {key: values[0] for key, values in choices.items() if len(values) == 1}
    if any(key in settings and key in told and told[key] != settings[key] for key in _LAYOUT_CHOICES):
        settings = {key: value for key, value in settings.items() if not key.startswith("layout.")}
    sections_told = {key.rpartition(".")[0] for key in told}  # as train.lora, where its parts are told
    switches_told = {f"layout.{switch}" for switch in SWITCHES if f"software.{switch}" in told}
    settings["model"] = content["model"]
    return {key: value for key, value in settings.items() if key not in {*told, *sections_told, *switches_told}}
