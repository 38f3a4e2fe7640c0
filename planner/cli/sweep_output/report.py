"""A sweep's summary as one HTML file, with no script and nothing to fetch."""

from ...sweeps.summary import PAYING_EFFICIENCY, Comparison, Point, Series, Summary
from ..common import number
from . import plots, wording
from .plots import BOTTOM, LEFT, RIGHT, TOP, Mark, Plot, log_axis, share_axis
from .templates import render


def report_html(name: str, summary: Summary) -> str:
    return render(
        "report.html.mako",
        command="sweep",
        name=name,
        summary=summary,
        wording=wording,
        frame=plots,
        plots=[(_front_plot(summary, each), _scaling_plot(summary, each)) for each in summary.comparisons],
    )


def _front_plot(summary: Summary, comparison: Comparison) -> Plot:
    spend, front = comparison.spend, set(comparison.front)
    lines = [
        [Mark(p.days, getattr(p, spend), _tooltip(summary, series, p), p in front) for p in series.points]
        for series in comparison.series
    ]
    marks = [mark for line in lines for mark in line]
    return Plot(
        f"Days against {wording.SPEND_NAMES[spend]}. Rings mark the Pareto front.",
        log_axis("days", (mark.x for mark in marks), LEFT, RIGHT),
        log_axis(wording.SPEND_NAMES[spend], (mark.y for mark in marks), BOTTOM, TOP),
        lines,
        [(point.days, getattr(point, spend)) for point in comparison.front],
    )


def _scaling_plot(summary: Summary, comparison: Comparison) -> Plot:
    lines = [
        [
            Mark(summary.rows[p.cell]["num_gpus"], series.efficiency(p), _tooltip(summary, series, p), p == knee)
            for p in series.points
        ]
        for series, knee in ((series, series.knee) for series in comparison.series)
    ]
    counts = sorted({mark.x for line in lines for mark in line})
    return Plot(
        "Efficiency against GPUs. Rings mark the last count that pays.",
        log_axis("GPUs", counts, LEFT, RIGHT, counts),
        share_axis("efficiency", BOTTOM, TOP),
        lines,
        [(count, PAYING_EFFICIENCY) for count in (counts[0], counts[-1])],
    )


def _tooltip(summary: Summary, series: Series, point: Point) -> str:
    row = summary.rows[point.cell]
    figures = f"{number(point.days)} days, {number(point.gpu_hours)} GPU-hours"
    figures += f", cost {number(point.cost)}" if point.cost else ""
    return f"Plan {row['plan_id']}: {row['num_gpus']:,} x {wording.series_text(series)}\n{figures}"
