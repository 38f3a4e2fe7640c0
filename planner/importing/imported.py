"""Several files' findings as one job."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...models.architecture.model import Architecture
from ...models.base.errors import InputError
from ...models.base.fields import Reading, validate
from ...models.base.messages import located, printable
from ...models.catalogue import load_model
from ...models.inputs.job_file import JobFile, resolve_cluster
from ...models.inputs.jobs import load_job
from ...models.inputs.runs import Measured
from ...models.jobs.job import Job
from .findings import (
    JOB_KEY_FOR,
    VOCABULARY,
    Basis,
    Findings,
    Known,
    Lacking,
    Setting,
    flag_for,
)
from .implied import implied
from .second_look import second_look
from .sources import spelt, unknown_names

COMMAND_LINE = "command line"
REQUIRED = ("model", "cluster.gpu", "cluster.num_gpus", "train.seq_len", "train.global_batch_size")
_NAMES = ("name", "model", "cluster.gpu")  # which may be all digits, as 4090 is
_MOST_REASONS = 4
_PLAIN_VALUE = re.compile(r"(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,2})?|true|false")
_ORDER = ("name", "model", "cluster", "train", "software", "layout", "search", "reliability")


class IncompleteError(InputError):
    """The files do not tell all that a job needs. `missing` has each key, with the flag that gives it."""

    def __init__(self, missing: dict[str, str], reasons: Iterable[str], partial: "ImportedRun"):
        read_as = "; ".join(f"{file} was read as: {kind}" for file, kind in partial.kinds)
        told = [f"{reason.rstrip('.')}." for reason in (read_as, *reasons) if reason]
        flags = ", ".join(dict.fromkeys(missing.values()))
        super().__init__(f"missing {flags}, which the files do not tell", fix=" ".join(told))
        self.missing, self.partial = missing, partial


@dataclass(frozen=True)
class ImportedRun:
    job: dict[str, Any]  # as a job file has it
    measured: Measured | None
    notes: tuple[str, ...]  # the last of them list `unmodelled`
    unmodelled: tuple[str, ...]
    settings: Mapping[str, Setting]  # where each dotted key came from, with the `run.` facts
    kinds: tuple[tuple[str, str], ...]  # each file, and what it was read as
    allow_files: bool = True

    def load(self) -> Job:
        job = load_job(self.job, allow_files=self.allow_files)
        return job.model_copy(update={"notes": (*self.notes, *job.notes)})

    def to_yaml(self) -> str:
        """A job file, with lists of plain values on one line."""
        import yaml

        class Dumper(yaml.SafeDumper):
            def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
                return super().represent_sequence(tag, sequence, not any(isinstance(it, dict) for it in sequence))

        return yaml.dump(self.job, Dumper=Dumper, sort_keys=False, allow_unicode=True)

    def to_json(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "measured": self.measured and self.measured.model_dump(exclude_unset=True),
            "notes": list(self.notes),
            "unmodelled": list(self.unmodelled),
            "observed": {key[4:]: each.value for key, each in self.settings.items() if key.startswith("run.")},
            "sources": {
                key: {"file": printable(each.file), "key": _tidy(each.source), "basis": each.basis.name.lower()}
                for key, each in self.settings.items()
            },
            "files": [{"file": file, "kind": kind} for file, kind in self.kinds],
        }


def merge(
    found: list[Findings], overrides: Mapping[str, Any] | None, allow_files: bool, required: Iterable[str] = REQUIRED
) -> ImportedRun:
    found, required = [*found, implied()], tuple(required)
    known = Known([_given(overrides or {}), *found], _model_loader(allow_files))
    settings: dict[str, Setting] = {}
    missing: list[str] = []
    for key in dict.fromkeys((*required, *known.keys())):
        try:
            if setting := known.setting(key):
                settings[key] = setting
            elif key in required:
                missing.append(key)
        except Lacking as lacking:
            if key in required or (_is_of_job(key) and key not in REQUIRED and _is_stated(key, found)):
                missing.append(lacking.key)
    second_look(known, found, settings)
    run = _run(found, settings, allow_files)
    if missing:
        flags = {_job_key(key): flag_for(key) for key in missing}
        raise IncompleteError(flags, map(_tidy, _reasons(found, flags)), run)
    if settings.keys() >= {*REQUIRED} - {"cluster.num_gpus"}:  # a caller may require less than a job does
        _validate(run)
    return run


def _reasons(found: list[Findings], flags: Mapping[str, str]) -> list[str]:
    asked = dict.fromkeys(why for each in found for key, why in each.questions.items() if _job_key(key) in flags)
    reasons = [f"{why[:1].upper()}{why[1:]}" if why.startswith(("the ", "it ")) else why for why in asked]
    names = sorted({name for why in asked for name in unknown_names(why) if name.isidentifier() or name.isdecimal()})
    variables = (
        f"--set env.{names[0]}=VALUE gives a script's variable: here {', '.join(map('${}'.format, names))}"
        if names
        else ""
    )
    return [*reasons[:_MOST_REASONS], variables]


def _is_of_job(key: str) -> bool:
    return key.partition(".")[0] in _ORDER


def _is_stated(key: str, found: list[Findings]) -> bool:
    return any(key in each.questions or (key in each.settings and each.settings[key].basis) for each in found)


def _job_key(key: str) -> str:
    return JOB_KEY_FOR.get(key, key)


def _given(overrides: Mapping[str, Any]) -> Findings:
    found = Findings(COMMAND_LINE, "flags")
    for key, value in dotted(overrides).items():
        key = VOCABULARY if key == JOB_KEY_FOR[VOCABULARY] else key
        found.state(key, value, flag_for(key).removesuffix("=VALUE"), Basis.GIVEN)
    return found


def dotted(content: Mapping[str, Any], within: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in content.items():
        key = f"{within}{name}"
        if isinstance(value, Mapping) and key in (*_ORDER[2:], "train.lora", "layout.offload"):
            flat |= dotted(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def _model_loader(allow_files: bool) -> Callable[[Any], Architecture]:
    by_name = cache(lambda name: load_model(name, allow_files=allow_files))

    def load(reference: Any) -> Architecture:
        with located(within="model"):
            return by_name(reference) if isinstance(reference, str) else load_model(reference, allow_files=allow_files)

    return load


def _run(found: list[Findings], settings: dict[str, Setting], allow_files: bool) -> ImportedRun:
    nested: dict[str, Any] = {}
    for key, setting in settings.items():
        *sections, name = key.split(".", 2)
        level = nested
        for section in sections:
            if not isinstance(level := level.setdefault(section, {}), dict):
                raise InputError("given both whole and in parts", field=section, fix="Keep one of the two.")
        level[name] = setting.value if key in _NAMES else _as_written(setting.value)
    nested.pop("run", None)
    with located(file=found[0].file if found else None, within="measured"):
        measured = validate(Measured, nested.pop("measured"), Reading()) if "measured" in nested else None
    job = {name: nested.pop(name) for name in _ORDER if name in nested} | nested
    several = len({each.file for each in found if each.kind}) > 1
    notes = [_tidy(f"{each.file}: {note}" if several and each.kind else note) for each in found for note in each.notes]
    texts = dict.fromkeys(_tidy(text) for each in found for text in each.unmodelled)
    unmodelled = tuple(text for text in texts if f"{text}: true" not in texts)
    notes += [f"not modelled: {text}" for text in unmodelled]
    kinds = tuple(dict.fromkeys((printable(each.file), each.kind) for each in found if each.kind))
    return ImportedRun(job, measured, tuple(dict.fromkeys(notes)), unmodelled, settings, kinds, allow_files)


def _as_written(value: Any) -> Any:
    """A flag's value is text. A plain number or switch stands in a job without quotes."""
    if isinstance(value, list | tuple):
        return list(map(_as_written, value))
    return json.loads(value) if isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) else value


def _tidy(text: str) -> str:
    return printable(" ".join(spelt(text).split()))[:600]


def _validate(run: ImportedRun) -> None:
    """Blames the file's own key. A model on the Hub is not fetched for this."""
    try:
        reading = Reading()
        resolve_cluster(validate(JobFile, run.job, reading).cluster, reading)
    except InputError as error:
        if setting := run.settings.get(error.field or ""):
            error.file, error.field = printable(setting.file), printable(setting.source)
        raise
