"""Times `meshplan import` on Megatron logs of growing size, with its peak memory: `bench_import.py [MEGABYTES...]`."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = ["--model", "llama-3.1-8b", "--gpu", "h100", "--num-gpus", "64", "--seq-len", "8192"]
ITERATION = (
    "63:  [2026-01-02 03:04:05] iteration {step:8d}/99999999 | consumed samples: {step:12d} | elapsed time per "
    "iteration (ms): {ms:.1f} | throughput per GPU (TFLOP/s/GPU): 400.0 | learning rate: 3.000000E-04 | global batch "
    "size:   512 | lm loss: 2.000000E+00 | loss scale: 1.0 | grad norm: 0.100 | number of skipped iterations:   0 |\n"
)
MEDIAN_MS = 9000


def write_log(path: Path, megabytes: int) -> None:
    """Every line is a step, which is the most work that a byte can be."""
    draw, step = random.Random(0), 0
    with path.open("w") as log:
        while log.tell() < megabytes * 10**6:
            log.writelines(ITERATION.format(step=step + at, ms=draw.gauss(MEDIAN_MS, 300)) for at in range(1, 1001))
            step += 1000


def main(sizes: list[int]) -> None:
    print("log MB  CPU s  peak MiB  median step s")
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in sizes:
            write_log(path := Path(folder, "run.log"), megabytes)
            command = [sys.executable, "-m", "meshplan.planner.cli.main", "import", str(path), *JOB, "--json"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE)
            answer = json.load(process.stdout)  # type: ignore[arg-type]
            used = os.wait4(process.pid, 0)[2]
            cpu_s, peak_mib = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
            print(f"{megabytes:6d} {cpu_s:6.1f} {peak_mib:9.0f} {answer['measured']['step_time_s']:14.4f}")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [1, 100, 1000])
