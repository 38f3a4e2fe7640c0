"""Reads training logs as they are kept, in one pass and in bounded memory."""

import re
from collections.abc import Iterable
from contextlib import suppress

from ....models.base.errors import InputError
from ....models.base.messages import located, printable
from ..findings import Findings
from ..kinds import LOG_LINE
from ..sources import Files, Source
from .measurements import read_measurements
from .scan import Scan
from .settings import read_settings

_LAUNCH_FLAG = re.compile(r"--(?:micro-batch-size|tensor-model-parallel-size|per_device_train_batch_size)\b")
_TRACE = re.compile(r"^(?: *+\d++: )?\+++ ", re.MULTILINE)  # of `set -x`


def read_logs(logs: list[tuple[Source, Iterable[str]]], files: Files) -> list[Findings]:
    """Each log's start, with all of it in blocks of whole lines. They are of one run: of its ranks, or its restarts."""
    found: list[Findings] = []
    scans = []
    for source, blocks in logs:
        with located(file=source.name):
            scans.append(scan := Scan(blocks))
            own = read_settings(scan, source, files)
        own[0].notes += scan.notes
        found += [*own, *(() if scan.arguments else _echoed_launch(source, files))]
    if not any(each.settings.keys() - {"software.year"} for each in found) and not any(map(_measures, scans)):
        fix = "Give a log with the run's settings, steps or memory; docs/checking.md lists the lines that are read."
        raise InputError(
            "this was read as a log, and no line of it is a known trainer's", file=printable(logs[0][0].name), fix=fix
        )
    read_measurements(scans, found[0])
    return found


def _measures(scan: Scan) -> bool:
    return bool(scan.series or scan.allocated_gib or scan.reserved_gib or scan.out_of_memory is not None)


def _echoed_launch(source: Source, files: Files) -> list[Findings]:
    """The command that a script echoed, or that was pasted with the log."""
    if not _LAUNCH_FLAG.search(source.text):
        return []
    from ..scripts import read_scripts

    lines = source.text.split("\n")
    if traced := [line for line in lines if _TRACE.match(line) and _LAUNCH_FLAG.search(line)]:
        lines = [_TRACE.sub("", line) for line in traced]
    script = "\n".join(line for line in lines if not LOG_LINE.search(line) and not line.startswith("```"))
    with suppress(InputError):  # the log is still good
        return read_scripts([source._replace(text=script, folder=None)], Files([*files.given]), {}, has_company=False)
    return []
