"""Measured training runs, from JSON lines or CSV."""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from ..base.errors import InputError
from ..base.fields import (
    SEQUENCE,
    Flag,
    Name,
    Reading,
    Section,
    as_name,
    field_names,
    key_paths,
    our_name_for,
    real,
    validate,
)
from ..base.limits import MAX_KEYS
from ..base.messages import located, nearest, shown
from ..base.scalars import DecimalMark, add_key, with_key_names
from ..files.documents import json_lines, parse_json
from ..files.tables import parse_table
from ..files.text import PathLike, read_text
from ..jobs.job import Job
from .job_file import JobFile
from .jobs import job_from_mapping

Seconds = Annotated[float, real(1e-6, 1e7)]
Gibibytes = Annotated[float, real(1e-6, 1e4, fix="The unit is GiB.")]
Prose = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, str) else shown(value))]

_MISSPELLING_CUTOFF = 0.8
_NOT_MEASURED = frozenset({"-", "n/a", "na", "#n/a", "nan", "null"})
_FREE_KEYS = frozenset({"details"})  # the publisher's own; never read
_TOTALS = re.compile(r"(grand |sub ?)?(totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|count)\b", re.I)
_UNIT = re.compile(r"[(\[]? ?(?:in )?(?:([^\W\d][^\d()\[\]]{0,19}?)|[-#%]) ?[)\]]?")  # words, with no digit
_WITH_UNITS = ("step_time_s", "compute_time_s", "peak_allocated_gib", "peak_reserved_gib", "seq_len")
_UNIT_NAMES = {"s": ("seconds", "second", "secs", "sec", "s", "s/step", "s/it", "s/iter"), "gib": ("gib", "gibibytes")}


class Measured(Section):
    oom: Flag = False
    step_time_s: Seconds | None = None
    compute_time_s: Seconds | None = None
    peak_allocated_gib: Gibibytes | None = None
    peak_reserved_gib: Gibibytes | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise InputError("nothing was measured", fix=f"Give one of {', '.join(type(self).model_fields)}.")
        return self


class _Labels(Section):
    id: Name
    source: Name
    group: Name | None = None  # runs that differ only in layout
    credit: Prose | None = None
    stack: Prose | None = None  # the software that really ran
    note: Prose | None = None
    inferred: Annotated[tuple[str, ...], SEQUENCE] = ()  # fields that the source did not state
    measured: Measured


class MeasuredRun(_Labels):
    job: Job


def read_runs(path: PathLike) -> list[MeasuredRun]:
    """A run without an `id` is named after its line, and one without a `source` after the file."""
    file, text = os.fspath(path), read_text(path)
    runs: dict[str, MeasuredRun] = {}
    skipped: list[str] = []
    with located(file=file):
        for place, record, decimal_mark in _records(text, file, skipped):
            with located(file=f"{file}, {place}"):
                run = _run(record, place, Path(file), Reading(decimal_mark=decimal_mark))
                if runs.setdefault(run.id, run) is not run:
                    raise InputError(f"{shown(run.id)} is an earlier run's too", field="id", fix="Give each its own.")
        if not runs:
            raise InputError("there are no runs in this file")
    first, *others = runs.values()
    noted = first.job.model_copy(update={"notes": (*first.job.notes, *skipped)})
    return [first.model_copy(update={"job": noted}), *others]


def _records(text: str, file: str, skipped: list[str]) -> Iterator[tuple[str, object, DecimalMark]]:
    """Adds a note to `skipped` for each row that is not a run."""
    _, first_line = next(json_lines(text), (0, "{"))
    if first_line.startswith("[") and Path(file).suffix.lower() not in (".csv", ".tsv"):
        yield from ((f"run {number}", record, None) for number, record in enumerate(parse_json(text), start=1))
    elif first_line.startswith("{") or Path(file).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        for number, line in dropwhile(_is_title, json_lines(text)):
            with located(file=f"{file}, line {number}"):
                record = parse_json(line)
            yield f"line {number}", record, None
    else:
        table = parse_table(text, lambda column: _column_path(column) is not None)
        for row in table.rows:
            with located(file=f"{file}, line {row.line}"):
                kind = _kind_of_other_row(row.cells)
            if kind:
                skipped.append(f"line {row.line} is a row of {kind}, and was left out")
            else:
                yield f"line {row.line}", row.cells, table.decimal_mark


def _kind_of_other_row(cells: dict[str, str]) -> str | None:
    """What a spreadsheet's row holds, if not a run."""
    fields = {path: cell for column, cell in cells.items() if (path := _column_path(column))}
    units = {path[-1]: _UNIT.fullmatch(cell) for path, cell in fields.items() if cell.lower() not in _NOT_MEASURED}
    if all(units.values()) and any(unit and unit[1] for name, unit in units.items() if name in _WITH_UNITS):
        for name, unit in units.items():
            expected = name.rpartition("_")[2]
            if unit and unit[1] and expected in _UNIT_NAMES and unit[1].lower() not in _UNIT_NAMES[expected]:
                problem = f"its unit is given as {shown(unit[1])}"
                raise InputError(problem, field=name, fix=f"Convert the column to {_UNIT_NAMES[expected][0]}.")
        return "units"
    is_run = ("job",) in fields or {"model", "gpu"} <= {name for path in fields for name in path}
    return "totals" if not is_run and any(map(_TOTALS.match, cells.values())) else None


def _is_title(numbered_line: tuple[int, str]) -> bool:
    return not set(numbered_line[1]) & set('{}"')


def _run(record: object, place: str, file: Path, reading: Reading) -> MeasuredRun:
    content = _nested(with_key_names(record), reading)
    job = job_from_mapping(with_key_names(content.pop("job", {})), reading, file.parent)
    labels = validate(_Labels, {"id": place, "source": as_name(file.stem), "measured": {}} | content, reading)
    notes = tuple(dict.fromkeys((*job.notes, *reading.notes)))
    return MeasuredRun.model_construct(**dict(labels), job=job.model_copy(update={"notes": notes}))


def _nested(flat: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Puts each value where its column says. A record that is nested already passes through."""
    content: dict[str, Any] = {}
    for column, value in flat.items():
        path = _column_path(column)
        if path is None:
            _skip_column(column, reading)
        elif value is not None and not (path[0] == "measured" and str(value).lower() in _NOT_MEASURED):
            with located(within=column):
                _put(content, path, _cell_value(value) if path[0] in ("job", "measured") else value)
    return content


def _cell_value(value: object) -> object:
    """A cell may hold JSON, for a whole config, a custom GPU or a list."""
    if isinstance(value, str) and (value.startswith(("{", '["')) or value == "null"):
        return parse_json(value)
    return value


def _put(content: dict[str, Any], path: tuple[str, ...], value: object) -> None:
    *sections, key = path
    for name in sections:
        content = content.setdefault(name, {})
        if not isinstance(content, dict):
            raise InputError(f"{name} is given both whole and in parts", fix="Keep one of the two.")
    add_key(content, key, value)


def _skip_column(column: str, reading: Reading) -> None:
    if column.partition(".")[0] in _FREE_KEYS:
        return
    if match := _misspelt(column):
        raise InputError(f"unknown column {shown(column)}", fix=f"Did you mean {match}?")
    reading.note(f"{shown(column)} is not a field of a run, and was left out")


@cache
def _column_paths() -> dict[str, tuple[str, ...]]:
    """Each field under every ending of its dotted name: job.train.seq_len, train.seq_len and seq_len."""
    paths = [*key_paths(_Labels), ("job",), *(("job", *path) for path in key_paths(JobFile))]
    return {".".join(path[start:]): path for path in paths for start in range(len(path))}


def _column_path(column: str) -> tuple[str, ...] | None:
    paths = _column_paths()
    if column in paths:
        return paths[column]
    for inline in ("model", "gpu"):  # these have keys of their own, such as model.hidden_size
        before, found, rest = column.partition(f"{inline}.")
        if found and before + inline in paths:
            return (*paths[before + inline], *rest.split("."))
    return None


@lru_cache(maxsize=MAX_KEYS)
def _misspelt(column: str) -> str | None:
    """A field that changes the result. `notes` for `note` is not worth refusing a file over."""
    labels = field_names(_Labels) - {"measured"}
    return our_name_for(column) or nearest(column, _column_paths().keys() - labels - {"name"}, _MISSPELLING_CUTOFF)
