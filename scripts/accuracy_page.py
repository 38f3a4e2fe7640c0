"""Rewrite the accuracy tables and the plot of the docs and the README, from the stored constants.

python scripts/accuracy_page.py
"""

import json
import re
from math import exp
from pathlib import Path

from meshplan.models.catalogue.fitted import VALIDATED, VALIDATED_PATH
from meshplan.models.workload.site_spread import FACTOR_WORDS
from meshplan.planner.search.recommend import POOR_DEVIATIONS
from meshplan.planner.validation import builtin_runs
from meshplan.planner.validation.plot import draw
from meshplan.planner.validation.score import Prediction, by_source, predict, score

ROOT = Path(__file__).resolve().parent.parent
FIGURES = {
    "regret_of_sources": "First pick slower than the best",
    "time_mean": "Step time",
    "time_moe_mean": "Step time, MoE",
    "interval_holds": "Runs within the likely range",
    "said_fits_but_oom": "Said it fits, but it ran out",
    "said_oom_but_ran": "Said no, but it ran",
    "memory_mean": "Allocated memory",
    "time_median": "Step time, median of runs",
    "compute_mean": "Compute time on one rank",
    "interval_width": "The range's high over low, a ratio",
}
HEADLINE = tuple(FIGURES)[:7]
PARTS = {"all": "All", "tuned": "Tuned", "ordinary": "Ordinary"}


def table(headers: list[str], rows: list[list[object]]) -> str:
    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (headers, ["---"] * len(headers), *rows))


def source_rows(predictions: list[Prediction], left_out: dict) -> list[list[object]]:
    rows: list[list[object]] = []
    for source, own in by_source(predictions).items():
        scores, gpus = left_out[source], sorted({each.run.job.cluster.gpus[0].name.split("_")[0] for each in own})
        time = scores.get("compute_mean") or scores.get("time_mean")
        others = [scores.get(name) for name in ("regret_mean", "said_fits_but_oom", "said_oom_but_ran")]
        rows.append([source, len(own), ", ".join(gpus), time, *others])
    return rows


def tables(predictions: list[Prediction]) -> dict[str, str]:
    fitted, left_out = score(predictions).model_dump(), json.loads(VALIDATED_PATH.read_text())["left_out"]
    rows = {name: [label, *(left_out[part].get(name) for part in PARTS)] for name, label in FIGURES.items()}
    columns = ["Source", "Runs", "GPUs", "Time", "First pick", "Said fits, ran out", "Said no, ran"]
    deviations = VALIDATED.sites.covariance().diagonal() ** 0.5
    spreads = [
        [words[0].upper() + words[1:], f"{exp(POOR_DEVIATIONS * deviation):.2f}"]
        for words, deviation in zip(FACTOR_WORDS.values(), deviations, strict=True)
    ]
    return {
        "headline": table(["Percent", *PARTS.values()], [rows[name] for name in HEADLINE]),
        "summary": table(["Percent", *PARTS.values(), "All, fitted"], [[*rows[name], fitted[name]] for name in rows]),
        "sources": table(columns, source_rows(predictions, left_out["by_source"])),
        "sites": table(["At one site in ten", "Take longer by this factor or more"], spreads),
    }


def main() -> None:
    predictions = predict(builtin_runs(), {})
    draw(predictions, ROOT / "docs/images/accuracy.png")
    written = tables(predictions)
    for page in (ROOT / "docs/accuracy.md", ROOT / "docs/method.md", ROOT / "README.md"):
        marked = re.compile(r"<!-- accuracy: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
        text = marked.sub(lambda at: f"<!-- accuracy: {at[1]} -->\n{written[at[1]]}\n<!-- end -->", page.read_text())
        page.write_text(text)


if __name__ == "__main__":
    main()
