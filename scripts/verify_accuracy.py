"""Today's predictions against what `meshplan verify` measured.

    python scripts/verify_accuracy.py [--write]

`--write` puts the tables into docs/accuracy.md.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job

RUNS = Path(__file__).with_name("data") / "verify_runs.jsonl"
PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
FIGURES = "peak_allocated_gib", "compute_time_s"
AIMS = 0.02, 0.05


def table(title: str, runs: list[dict[str, Any]]) -> str:
    """A run that kept its first prediction also shows that one's error."""
    errors, rows = [], []
    for run in runs:
        today, first = estimate_job(load_job(run["job"])), run.get("details", {}).get("first_predicted")
        errors.append([getattr(today, key) / run["measured"][key] - 1 for key in FIGURES])
        cells = [run["id"].removeprefix("verify-")]
        for key, error, digits in zip(FIGURES, errors[-1], (2, 3), strict=True):
            at_first = f" ({first[key] / run['measured'][key] - 1:+z.1%})" if first else ""
            cells += [f"{run['measured'][key]:.{digits}f}", f"{error:+z.1%}{at_first}"]
        rows.append(f"| {' | '.join(cells)} |")
    medians, within = np.median(np.abs(errors), axis=0), (np.abs(errors) <= AIMS).sum(axis=0)
    counts = [f"{count} of {len(errors)}" for count in within]
    lines = [f"| {title} | Measured GiB | Error | Measured s | Error |", "|---|" + "--:|" * 4, *rows]
    lines.append(f"| **Median absolute** | | {medians[0]:.1%} | | {medians[1]:.1%} |")
    lines.append(f"| **Within {AIMS[0]:.0%} and {AIMS[1]:.0%}** | | {counts[0]} | | {counts[1]} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    runs, page = [json.loads(line) for line in RUNS.read_text().splitlines()], PAGE.read_text()
    for title, exported in (("Exported plan", True), ("FSDP2 plan", False)):
        text = table(title, [run for run in runs if ("details" in run) == exported])
        page = re.sub(rf"\| {title} \|.*\n(\|.*\n)*", text, page)
        print(text)
    if "--write" in sys.argv:
        PAGE.write_text(page)


if __name__ == "__main__":
    main()
