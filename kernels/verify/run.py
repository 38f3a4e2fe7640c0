"""Starts the rank in a process of its own: frameworks keep global state, and the allocator reads variables once."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

RESULT_FILE = "result.json"
PROGRESS_MARK = "meshplan progress: "
DONE_MARK = "meshplan done"
QUOTED_LINES = 40
# As launch.sh does, but for one rank. The data stays random, whatever the caller's variables say.
_LAUNCH = 'source ./environment.sh && source ./your_settings.sh && DATA_PATH= exec "$@"'

Progress = Callable[[str, int, int], None]


class RankFailed(RuntimeError):
    """Its text is the last error that the rank wrote, and `log` is the end of its output."""

    def __init__(self, status: int, lines: list[str]) -> None:
        errors = [line.removeprefix("[rank0]: ") for line in lines if "Error: " in line]
        super().__init__(
            f"killed by signal {-status}" if status < 0 else (errors or lines or ["no output"])[-1].strip()
        )
        self.log = "".join(lines[-QUOTED_LINES:])


@dataclass
class RankResult:
    device: dict[str, Any]
    oom_in_step: int | None = None  # from 1; 0 is while building the model
    compute_time_s: float | None = None
    step_times_s: list[float] = field(default_factory=list)
    loss: float | None = None  # None if it was not finite
    # The rest stays empty off CUDA.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    phase_peak_bytes: dict[str, int] = field(default_factory=dict)  # allocated while building, and between steps
    allocator_flushes: int = 0  # in the timed steps; each stalls the device
    busy_share: float | None = None  # of a step, in which some kernel ran: the rest waits for the host
    kernel_times_s: dict[str, float] = field(default_factory=dict)  # the longest, over the micro-batches that ran


def run_rank(folder: Path, device: str = "auto", progress: Progress = lambda phase, done, total: None) -> RankResult:
    """Works on a copy of the folder, and opens no port."""
    with TemporaryDirectory(prefix="meshplan-verify-") as scratch:
        copy = shutil.copytree(folder, Path(scratch, "launch"))
        command = ["bash", "-c", _LAUNCH, "launch", sys.executable, "-m", f"{__package__}.rank", device]
        paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path if path)
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
        lines = []
        with subprocess.Popen(
            command, cwd=copy, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            try:
                for line in process.stdout or ():
                    if DONE_MARK in line:  # a compiler's workers may hold the pipe open for longer
                        break
                    if PROGRESS_MARK in line:
                        progress(*json.loads(line.partition(PROGRESS_MARK)[2]))
                    elif line.strip():
                        lines.append(line)
            except BaseException:
                process.kill()
                raise
        if not (copy / RESULT_FILE).exists():
            raise RankFailed(process.returncode, lines)
        return RankResult(**json.loads((copy / RESULT_FILE).read_text()))
