"""A sweep's summary as text."""

from collections import defaultdict

from ...sweeps.run import Counts
from ...sweeps.summary import Summary
from ..common import csv_text, print_heading, print_table, print_text, print_warning
from . import wording

MOST_FAILURES_SHOWN = 10


def cells_csv(summary: Summary) -> str:
    def flat(value: object) -> object:
        return " ".join(map(str, value)) if isinstance(value, tuple) else value

    names = list(summary.rows[0])
    return csv_text([names, *([flat(row[name]) for name in names] for row in summary.rows)])


def print_summary(counts: Counts, summary: Summary) -> None:
    scales = False
    for comparison in summary.comparisons:
        print_heading(wording.comparison_title(comparison))
        print_text(f"Pareto front of days against {wording.SPEND_NAMES[comparison.spend]}:")
        front, scaling = wording.front_table(summary, comparison), wording.scaling_table(summary, comparison)
        print_table(front.headers, front.rows, left=front.left, below=2)
        for line in wording.recommendations(summary, (point.cell for point in comparison.front)):
            print_text(f"- {line}")
        if scaling.rows:
            scales = True
            print_text("\nWhere scaling stops paying:")
            print_table(scaling.headers, scaling.rows, left=scaling.left, wrap=3)
        print_text()
    if not summary.comparisons:
        print_heading("No cell has a plan.")
        if unfit := [row for row in summary.rows if row["status"] == "infeasible"]:
            print_text(f"{wording.cell_text(unfit[-1], wording.varied_settings(summary))}: {unfit[-1]['reason']}\n")
    if scales:
        print_text(wording.SCALING_RULE)
    for note in wording.footnotes(summary):
        print_text(note)
    print_text(wording.tally_text(summary))
    done = f"{counts.done_before:,} done before, {counts.done_now:,} done now, {counts.failed:,} failed"
    print_text(f"{counts.total:,} in all: {done}.")


def warn_of_failures(summary: Summary) -> None:
    by_reason, varied = defaultdict(list), wording.varied_settings(summary)
    for row in summary.rows:
        if row["status"] == "failed":
            by_reason[row["reason"]].append(row)
    for reason, (first, *others) in list(by_reason.items())[:MOST_FAILURES_SHOWN]:
        more = f" and {len(others):,} more" if others else ""
        print_warning(f"{wording.cell_text(first, varied)}{more} failed: {reason}")
    if len(by_reason) > MOST_FAILURES_SHOWN:
        print_warning('for the other failures, run: meshplan sql "SELECT * FROM failed_cells"')
