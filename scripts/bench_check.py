"""Times `meshplan check` from the start of its process, and compares its best plan with an unhurried search's.

`bench_check.py --quick` leaves the searches out.
"""

import json
import os
import subprocess
import sys
import time
from typing import Any

CASES = {
    "the example script": "examples/pretrain-llama-8b.sh",
    "8B, 65,536 tokens, transformers": "--model llama-3.1-8b --num-gpus 8 --seq-len 65536 --global-batch-size 8 "
    "--framework transformers",
    "70B on 64 GPUs": "--model llama-3.1-70b --num-gpus 64 --seq-len 8192 --global-batch-size 128 --tp 8 --pp 4",
    "Qwen3-30B-A3B on 32": "--model qwen3-30b-a3b --num-gpus 32 --seq-len 4096 --global-batch-size 256 --ep 8",
    "DeepSeek-V3": "--model deepseek-v3 --num-gpus 1024 --seq-len 4096 --global-batch-size 8192 --pp 8 --ep 32",
    "405B on 8, hopeless": "--model llama-3.1-405b --num-gpus 8 --seq-len 8192 --global-batch-size 8",
}


def checked(arguments: list[str]) -> tuple[Any, float, float]:
    """The answer, and the seconds of the clock and of the CPU."""
    command = [sys.executable, "-m", "meshplan.planner.cli.main", "check", *arguments, "--gpu", "h100", "--json"]
    start_s = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    answer = json.load(process.stdout)
    used = os.wait4(process.pid, 0)[2]
    return answer, time.monotonic() - start_s, used.ru_utime + used.ru_stime


def main(quick: bool) -> None:
    print(f"{'':32} {'wall s':>7} {'CPU s':>6} {'fixes':>6}  best plan")
    for name, arguments in CASES.items():
        answer, wall_s, cpu_s = checked(arguments.split())
        best = "proven" if answer["best_is_proven"] else "cut short"
        if answer["best"] and not (quick or answer["best_is_proven"]):
            unhurried = checked([*arguments.split(), "--time-budget-s", "600"])[0]["best"]
            best += f", {answer['best']['step_time_s'] / unhurried['step_time_s'] - 1:.1%} slower than the proven one"
        print(f"{name:32} {wall_s:7.1f} {cpu_s:6.1f} {len(answer['fixes']):6}  {best}", flush=True)


if __name__ == "__main__":
    main("--quick" in sys.argv[1:])
