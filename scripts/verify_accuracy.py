"""Today's predictions against what `meshplan verify` measured on an H200, for plans that no constant was fitted to.

    python scripts/verify_accuracy.py [--write]

`--write` puts the table into docs/verify.md.
"""

import re
import sys
from pathlib import Path

import numpy as np

from meshplan.models.inputs.runs import read_runs
from meshplan.models.inputs.workloads import estimate_job

RUNS = Path(__file__).with_name("data") / "verify_runs.jsonl"
PAGE = Path(__file__).parents[1] / "docs" / "verify.md"
HEADER = "| Plan | Measured GiB | Error | Measured s | Error |"
AIMS = 0.02, 0.05


def main() -> None:
    lines, errors = [HEADER, "|---|" + "--:|" * 4], []
    for run in read_runs(RUNS):
        estimate, gib, time_s = estimate_job(run.job), run.measured.peak_allocated_gib, run.measured.compute_time_s
        errors.append((estimate.peak_allocated_gib / gib - 1, estimate.compute_time_s / time_s - 1))
        name = run.id.removeprefix("verify-h200-")
        lines.append(f"| {name} | {gib:.2f} | {errors[-1][0]:+z.1%} | {time_s:.3f} | {errors[-1][1]:+z.1%} |")
    means, within = np.abs(errors).mean(axis=0), (np.abs(errors) <= AIMS).sum(axis=0)
    lines.append(f"| **Mean absolute** | | {means[0]:.1%} | | {means[1]:.1%} |")
    counts = [f"{count} of {len(errors)}" for count in within]
    lines.append(f"| **Within {AIMS[0]:.0%} and {AIMS[1]:.0%}** | | {counts[0]} | | {counts[1]} |")
    table = "\n".join(lines) + "\n"
    print(table, end="")
    if "--write" in sys.argv:
        PAGE.write_text(re.sub(rf"{re.escape(HEADER)}\n(\|.*\n)*", table, PAGE.read_text()))


if __name__ == "__main__":
    main()
