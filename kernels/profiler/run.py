"""Runs a suite, and writes each measurement as soon as it is made."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, TextIO

from ..device import resolve_device, synchronize
from ..extra import torch
from . import collectives
from .cases import Case, WrongResult
from .launches import time_launches
from .mixers import MIXER_OPS, why_not
from .records import Timed, device_fields, record
from .stopwatch import HEAT_S, Reading, Stopwatch
from .suite import SECTIONS, exact_case
from .tuning import tune

SECTION_NAMES = ("collectives", "launch", *SECTIONS, "job")
BATCH_CASES = 128
ROUNDS = 7

Shape = tuple[str, str, dict[str, Any]]  # op, dtype, shape
Progress = Callable[[str, int, int], None]  # section, cases done, cases in all


@dataclass
class ProfileSummary:
    device: str
    device_type: str
    out: str
    measurements: int = 0
    seconds: float = 0.0
    skipped: list[dict[str, str]] = field(default_factory=list)  # kernel, reason


def run_profile(
    out: Path,
    device: str = "auto",
    only: Collection[str] = (),
    job_shapes: Sequence[Shape] = (),
    progress: Progress = lambda section, done, total: None,
) -> ProfileSummary | None:
    """Times the sections in `only`, or all. Under torchrun rank 0 alone writes, and the others return None."""
    if unknown := set(only) - set(SECTION_NAMES):
        raise ValueError(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTION_NAMES)}")
    started = perf_counter()
    target = _own_device(device)
    # Compiling takes a minute on a CPU, whose times are never used.
    sections = only or [name for name in SECTION_NAMES if name != "compiled" or target.type == "cuda"]
    networked = [(op, shape) for op, _, shape in job_shapes if op in collectives.OPS]
    times_network = collectives.world_size() > 1 and "collectives" in sections
    network = list(collectives.time_collectives(target, networked)) if times_network else []
    if collectives.rank() > 0:
        return None
    fields = device_fields(target)
    with _LateFile(out) as file:
        run = _Run(target, fields, file, ProfileSummary(fields["device"], target.type, str(out)), progress)
        run.write(network)
        if "collectives" in only and not times_network:
            run.skip("collectives", "they need torchrun, with two ranks or more")
        if "launch" in sections:
            run.time_launches()
        suite = {name: list(cases(target.type == "cuda")) for name, cases in SECTIONS.items() if name in sections}
        if "mixers" in only and target.type != "cuda":
            run.skip("mixers", "only a GPU can time them")
        suite["mixers"] = run.installed(suite.get("mixers", []))
        suite["job"] = run.job_cases([shape for shape in job_shapes if shape[0] not in collectives.OPS])
        run.time_suite(suite)
    run.summary.seconds = round(perf_counter() - started, 1)
    return run.summary


def _own_device(requested: str) -> torch.device:
    device = resolve_device(requested)
    if device.type not in ("cuda", "mps", "cpu"):
        raise ValueError(f"the profiler runs on cuda, mps and cpu, not on {device.type}")
    if device.type == "cuda":
        if device.index is None:
            device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0) if collectives.world_size() > 1 else 0}")
        torch.cuda.set_device(device)
    return device


class _LateFile:
    """Opens at the first line, so that a run that measures nothing leaves an earlier profile as it was."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{path}: cannot write there; name a file in a folder that exists")
        self._path = path
        self._file: TextIO | None = None

    def __enter__(self) -> "_LateFile":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def write_line(self, line: str) -> None:
        self._file = self._file or self._path.open("w", encoding="utf-8")
        print(line, file=self._file, flush=True)


@dataclass
class _Run:
    device: torch.device
    fields: dict[str, Any]
    file: _LateFile
    summary: ProfileSummary
    progress: Progress

    def write(self, results: Sequence[Timed]) -> None:
        for timed in results:
            self.file.write_line(json.dumps(record(timed, self.fields)))
        self.summary.measurements += len(results)

    def skip(self, kernel: object, reason: str) -> None:
        self.summary.skipped.append({"kernel": str(kernel), "reason": reason})

    def job_cases(self, shapes: Sequence[Shape]) -> list[Case]:
        cases = []
        for op, dtype, shape in shapes:
            case = exact_case(op, dtype, shape, self.device.type == "cuda")
            if isinstance(case, str):
                self.skip(f"{op} {dtype} {json.dumps(shape)}", case)
            else:
                cases.append(case)
        return cases

    def installed(self, mixers: list[Case]) -> list[Case]:
        """A missing library is named once, not for each of its shapes."""
        reasons = [why_not(case.op, case.shape, on_gpu=True) for case in mixers]
        for reason, cases in Counter(filter(None, reasons)).items():
            self.skip(f"mixers ({cases} cases)", reason)
        return [case for case, reason in zip(mixers, reasons, strict=True) if not reason]

    def time_launches(self) -> None:
        try:
            for timed in time_launches(self.device):
                self.write([timed])
        except Exception as error:
            self._survive("launch", error)

    def time_suite(self, suite: dict[str, list[Case]]) -> None:
        total, done = sum(map(len, suite.values())), 0
        stopwatch = Stopwatch(self.device)
        for section, cases in suite.items():
            if tuned := [case for case in cases if case.op in MIXER_OPS and case.shape.get("kernel") != "eager"]:
                self.progress(f"{section}: compiling", done, total)
                try:
                    tune(tuned, stopwatch.inputs)
                except Exception as error:  # it leans on Triton's internals; without it, each case tunes itself
                    self._survive("compiling ahead", error)
            Random(0).shuffle(cases)  # so that every batch draws about the same power
            for first in range(0, len(cases), BATCH_CASES):
                checked = []
                for case in cases[first : first + BATCH_CASES]:
                    self.progress(section, done, total)
                    done += 1
                    try:
                        checked.append((case, stopwatch.check(case)))
                    except Exception as error:
                        self._survive(case, error)
                self.write(self._time_batch(stopwatch, checked))
        self.progress("done", total, total)

    def _time_batch(self, stopwatch: Stopwatch, checked: list[tuple[Case, int]]) -> list[Timed]:
        """The cases take turns, with no pause: a drift in the clock then widens their spreads and biases none."""
        readings: dict[int, list[Reading]] = {index: [] for index in range(len(checked))}
        if checked:
            stopwatch.load(HEAT_S)
        for turn in range(ROUNDS):
            # In a new order each time, as a kernel inherits its clock from the ones before it.
            for index in Random(turn).sample(list(readings), len(readings)):
                try:
                    readings[index].append(stopwatch.sample(*checked[index]))
                except Exception as error:
                    del readings[index]
                    self._survive(checked[index][0], error)
        synchronize(self.device)
        timed = [(checked[index][0], [read() for read in own]) for index, own in readings.items()]
        return [Timed(case.op, case.dtype, case.shape, samples_s) for case, samples_s in timed]

    def _survive(self, kernel: object, error: Exception) -> None:
        """One shape's failure costs that shape alone, unless it took the device down: then the wait below raises."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.skip(kernel, "out of memory")
        else:
            lead = "wrong result" if isinstance(error, WrongResult) else "it does not run here"
            self.skip(kernel, f"{lead}: {str(error).strip().partition(chr(10))[0][:200] or type(error).__name__}")
        synchronize(self.device)
