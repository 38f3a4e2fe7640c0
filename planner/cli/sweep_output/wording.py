"""A summary as tables of text, which the terminal and the HTML report share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...sweeps.summary import NOMINAL_TOKENS, PAYING_EFFICIENCY, SETTINGS, Comparison, Series, Summary
from ..common import MISSING, number, percent
from ..plan_table import cluster_text, layout_text

SPEND_NAMES = {"cost": "cost", "gpu_hours": "GPU-hours"}
SCALING_RULE = f"Scaling pays while a GPU-hour does {PAYING_EFFICIENCY:.0%} or more of the work that it does at best."
FAILURES_NOTE = "Days, GPU-hours and cost count failures, restarts and checkpoints."
_STATUSES = {
    "proven": "with a proven best plan",
    "budget": "with a plan that the time budget left unproven",
    "infeasible": "where nothing fits",
    "failed": "failed",
}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    left: tuple[int, ...]  # the columns of text; the rest hold numbers


def tally_text(summary: Summary) -> str:
    counts = Counter(row["status"] for row in summary.rows)
    parts = (f"{counts[status]:,} {meaning}" for status, meaning in _STATUSES.items() if counts[status])
    return f"Searches: {', '.join(parts)}."


def comparison_title(comparison: Comparison) -> str:
    tokens = _tokens_text(comparison.total_tokens or NOMINAL_TOKENS)
    each = "" if comparison.total_tokens else "for each "
    return f"{comparison.model}: {each}{tokens} tokens, in sequences of {comparison.seq_len:,}"


def series_text(series: Series) -> str:
    return ", ".join([series.gpu, *(_setting_text(name, value) for name, value in series.settings.items())])


def front_table(summary: Summary, comparison: Comparison) -> Table:
    series_of = {point: series for series in comparison.series for point in series.points}
    priced, rows = comparison.spend == "cost", []
    for point in comparison.front:
        row = summary.rows[point.cell]
        setup = f"{row['num_gpus']:,} x {series_text(series_of[point])}: {layout_text(row)}"
        figures = [percent(row["mfu"]), number(point.days), number(point.gpu_hours), *[number(point.cost)] * priced]
        rows.append([str(row["plan_id"]), setup, *figures])
    return Table(["plan", "cluster and layout", "MFU", "days", "GPU-hours", *["cost"] * priced], rows, (1,))


def scaling_table(summary: Summary, comparison: Comparison) -> Table:
    """Without the series that have a plan at one count only."""
    rows = []
    for series in (series for series in comparison.series if len(series.points) > 1):
        knee, past = series.knee, series.past_knee
        beyond = "no larger count has a plan"
        if past:
            gain = f"{knee.days / past.days:.2f}x as fast, {past.gpu_hours / knee.gpu_hours:.2f}x the GPU-hours"
            beyond = f"{summary.rows[past.cell]['num_gpus']:,}: {gain}"
        rows.append([series_text(series), f"{summary.rows[knee.cell]['num_gpus']:,}", number(knee.days), beyond])
    return Table(["GPU", "pays up to", "days", "beyond it"], rows, (0, 3))


def cells_table(summary: Summary) -> Table:
    suffix = "_with_failures" if summary.counts_failures else ""
    varied, rows = varied_settings(summary), []
    for row in summary.rows:
        figures = [number(row["step_time_s"], 4), percent(row["mfu"])]
        figures += [number(row[name + suffix]) for name in ("train_days", "gpu_hours", "cost")]
        outcome = layout_text(row) if row["plan_id"] else row["reason"]
        rows.append([str(row["plan_id"] or MISSING), cell_text(row, varied), row["status"], outcome, *figures])
    headers = ["plan", "cell", "status", "best layout, or why none", "step s", "MFU", "days", "GPU-hours", "cost"]
    return Table(headers, rows, (1, 2, 3))


def varied_settings(summary: Summary) -> list[str]:
    return [name for name in SETTINGS if len({row[name] for row in summary.rows}) > 1]


def cell_text(row: Mapping[str, Any], settings: list[str]) -> str:
    return ", ".join([f"{row['model']} on {cluster_text(row)}", *(_setting_text(name, row[name]) for name in settings)])


def _setting_text(name: str, value: Any) -> str:
    if name == "total_tokens":
        return f"{_tokens_text(value)} tokens"
    return value if name in ("precision", "framework") else f"{name} {str(value).lower()}"


def _tokens_text(tokens: int) -> str:
    units = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    return next((f"{tokens / size:g}{unit}" for size, unit in units if tokens >= size), f"{tokens:,}")
