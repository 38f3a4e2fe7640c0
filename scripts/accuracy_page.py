"""Rewrite the tables and the plot of docs/accuracy.md, and the README's headline, from the stored constants.

python scripts/accuracy_page.py
"""

import json
import re
from pathlib import Path

from meshplan.models.catalogue.fitted import VALIDATED_PATH
from meshplan.models.inputs.runs import read_runs
from meshplan.planner.validation import BUILTIN_RUNS_PATH, OTHER_RUNS_PATH
from meshplan.planner.validation.plot import draw
from meshplan.planner.validation.score import Prediction, by_source, predict, score, worst_misses

ROOT = Path(__file__).resolve().parent.parent
FIGURES = {
    "time_mean": "Step time, mean of sources",
    "time_median": "Step time, median of runs",
    "time_moe_mean": "Step time, MoE",
    "compute_mean": "Compute time on one rank",
    "memory_mean": "Allocated memory",
    "regret_mean": "First pick slower than the best of its sweep",
    "said_fits_but_oom": "Said it fits, but it ran out",
    "said_oom_but_ran": "Said no, but it ran",
}
HEADLINE = ("time_mean", "time_median", "memory_mean", "regret_mean", "said_fits_but_oom", "said_oom_but_ran")


def table(headers: list[str], rows: list[list[object]]) -> str:
    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def source_rows(predictions: list[Prediction]) -> list[list[object]]:
    rows: list[list[object]] = []
    for source, own in by_source(predictions).items():
        scores, gpus = score(own), sorted({each.run.job.cluster.gpus[0].name.split("_")[0] for each in own})
        time = scores.compute_mean if scores.time_mean is None else scores.time_mean
        verdicts = scores.said_fits_but_oom, scores.said_oom_but_ran
        rows.append([source, len(own), ", ".join(gpus), time, scores.memory_mean, *verdicts])
    return rows


def tables(predictions: list[Prediction], others: list[Prediction]) -> dict[str, str]:
    validated = json.loads(VALIDATED_PATH.read_text())
    fitted, left_out, other = score(predictions).model_dump(), validated["left_out"], score(others).model_dump()
    sources = [[*row, left_out["by_source"][row[0]]] for row in source_rows(predictions)]
    misses = [
        [f"`{each.run.id}`", f"{getattr(each.run.measured, name):.3g}", f"{getattr(each, name):.3g}", f"{error:+.0f}%"]
        for each, name, error in worst_misses(predictions, 8)
    ]

    def summary(names: tuple[str, ...]) -> str:
        rows = [[FIGURES[name], fitted[name], left_out[name], other[name]] for name in names]
        return table(["Error, in percent", "Fitted", "Source left out", "Other sites"], rows)

    columns = ["Source", "Runs", "GPUs", "Time", "Memory", "Said fits, ran out", "Said no, ran"]
    intervals = [
        [kind, f"{low:.2f}", f"{high:.2f}"] for kind, (low, high) in validated["measured_over_predicted"].items()
    ]
    return {
        "headline": summary(HEADLINE),
        "summary": summary(tuple(FIGURES)),
        "sources": table([*columns, "Time, left out"], sources),
        "others": table(columns, source_rows(others)),
        "misses": table(["Run", "Measured, s", "Predicted, s", "Error"], misses),
        "intervals": table(["Model", "From", "To"], intervals),
    }


def main() -> None:
    predictions = predict(read_runs(BUILTIN_RUNS_PATH), {})
    draw(predictions, ROOT / "docs/images/accuracy.png")
    written = tables(predictions, predict(read_runs(OTHER_RUNS_PATH), {}))
    for page in (ROOT / "docs/accuracy.md", ROOT / "README.md"):
        marked = re.compile(r"<!-- accuracy: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
        text = marked.sub(lambda at: f"<!-- accuracy: {at[1]} -->\n{written[at[1]]}\n<!-- end -->", page.read_text())
        page.write_text(text)


if __name__ == "__main__":
    main()
