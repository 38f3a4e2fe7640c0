"""A summary as tables of text, which the terminal and the HTML report share."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ....models.catalogue.evidence import DATASHEET_NOTE, marked
from ...sweeps.summary import NOMINAL_TOKENS, PAYING_EFFICIENCY, SETTINGS, Comparison, Series, Summary
from ..common import MISSING, number, percent
from ..plan_table import layout_text

SPEND_NAMES = {"cost": "cost", "gpu_hours": "GPU-hours"}
SCALING_RULE = f"Scaling pays while a GPU-hour does {PAYING_EFFICIENCY:.0%} or more of the work that it does at best."
FAILURES_NOTE = "Days, GPU-hours and cost count failures, restarts and checkpoints."
RECOMMENDED_NOTE = "> the recommended plan of its cell: the best on average over plausible sites."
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
    return ", ".join(
        [
            marked(series.gpu, series.datasheet_only),
            *(_setting_text(name, value) for name, value in series.settings.items()),
        ]
    )


def front_table(summary: Summary, comparison: Comparison) -> Table:
    series_of = {point: series for series in comparison.series for point in series.points}
    priced, rows = comparison.spend == "cost", []
    for point in comparison.front:
        row = summary.rows[point.cell]
        setup = f"{row['num_gpus']:,} x {series_text(series_of[point])}"
        figures = [percent(row["mfu"]), number(point.days), number(point.gpu_hours), *[number(point.cost)] * priced]
        rows.append([_plan_text(row), setup, layout_text(row), *figures])
    return Table(["plan", "cluster", "layout", "MFU", "days", "GPU-hours", *["cost"] * priced], rows, (1, 2))


def recommendations(summary: Summary, cells: Iterable[int]) -> list[str]:
    """For those of the cells whose best plan on paper is not the recommended one."""
    return [
        f"In place of plan {row['plan_id']}, run plan {row['recommended_plan_id']}, {layout_text(layout.columns())}: "
        f"{row['recommended_because']}."
        for row, layout in ((summary.rows[cell], summary.recommended_layouts.get(cell)) for cell in cells)
        if layout
    ]


def footnotes(summary: Summary) -> list[str]:
    notes = {
        RECOMMENDED_NOTE: bool(summary.comparisons),
        DATASHEET_NOTE: any(row["datasheet_only"] for row in summary.rows),
        FAILURES_NOTE: summary.counts_failures,
    }
    return [note for note, applies in notes.items() if applies]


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
        rows.append([_plan_text(row), cell_text(row, varied), row["status"], outcome, *figures])
    headers = ["plan", "cell", "status", "best layout, or why none", "step s", "MFU", "days", "GPU-hours", "cost"]
    return Table(headers, rows, (1, 2, 3))


def varied_settings(summary: Summary) -> list[str]:
    return [name for name in SETTINGS if len({row[name] for row in summary.rows}) > 1]


def cell_text(row: Mapping[str, Any], settings: list[str]) -> str:
    cluster = f"{row['num_gpus']:,} x {marked(row['gpu'], row['datasheet_only'])}"
    return ", ".join([f"{row['model']} on {cluster}", *(_setting_text(name, row[name]) for name in settings)])


def _plan_text(row: Mapping[str, Any]) -> str:
    return f"{'>' * (row['plan_id'] == row['recommended_plan_id'])}{row['plan_id']}" if row["plan_id"] else MISSING


def _setting_text(name: str, value: Any) -> str:
    if name == "total_tokens":
        return f"{_tokens_text(value)} tokens"
    return value if name in ("precision", "framework") else f"{name} {str(value).lower()}"


def _tokens_text(tokens: int) -> str:
    units = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    return next((f"{tokens / size:g}{unit}" for size, unit in units if tokens >= size), f"{tokens:,}")
