from typing import Any

import typer

from .common import (
    EXIT_FAILED,
    DbOption,
    JsonOption,
    number,
    print_error,
    print_heading,
    print_json,
    print_table,
    print_text,
    print_warning,
    progress_bar,
)
from .measuring import EXIT_WAITING, FailIfWaitingOption, signed
from .plan_table import cluster_text, layout_text


def command(fail_if_waiting: FailIfWaitingOption = False, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Search again where a new cost table has made stored plans stale. The old plans stay."""
    from ..allocation.run import replan_allocations
    from ..api import opened
    from ..calibration.replan import replan
    from ..calibration.tables import waiting_note, waiting_tables
    from .allocate import print_replanned

    with opened(db) as store, progress_bar() as progress:
        reports = replan(store, progress)
        allocations = replan_allocations(store, progress)  # after the searches, which it reuses
        waiting = waiting_tables(store)
    done = [report for report in reports if "error" not in report]
    if as_json:
        counts = {"replanned": len(done), "failed": len(reports) - len(done)}
        waiting_ids = [record.cost_table_id for record in waiting]
        print_json({**counts, "searches": reports, "allocations": allocations, "waiting": waiting_ids})
    elif not (reports or allocations):
        print_text("Nothing to replan: every search, or its successor, rests on the active cost tables.")
    for report in reports:
        if "error" in report:
            print_error(f"search {report['search_id']}: {report['error']}")
        elif not as_json:
            _print_report(report)
    if len(done) > 1 and not as_json:
        changed = sum(report["best_changed"] for report in done)
        print_text(f"The best plan changed in {changed:,} of {len(done):,} searches.")
    for report in allocations:
        if "error" in report:
            print_error(f"allocation {report['allocation_id']}: {report['error']}")
        elif not as_json:
            print_replanned(report)
    for record in waiting:
        print_warning(waiting_note(record))
    if any("error" in report for report in (*reports, *allocations)):
        raise typer.Exit(EXIT_FAILED)
    if fail_if_waiting and waiting:
        raise typer.Exit(EXIT_WAITING)


def _print_report(report: dict[str, Any]) -> None:
    print_heading(f"{report['name']}: search {report['search_id']} is now search {report['new_search_id']}")
    old, new = report["old_best"], report["new_best"]
    if not (old or new):
        print_text("Still nothing fits.\n")
        return
    rows = [_row(label, plan) for label, plan in (("was", old), ("now", new)) if plan]
    print_table(["", "plan", "GPUs", "layout", "step s", "days", "cost"], rows, left=(0, 2, 3), below=3)
    if not (old and new):
        print_text("Nothing fits any more.\n" if old else "Nothing fitted before.\n")
    elif report["best_changed"]:
        staying_s = number(report["old_best_step_time_now_s"], 4)
        # Refined plans can differ only in what the table leaves out.
        changed = " and ".join(name for name, value in old["layout"].items() if value != new["layout"][name])
        where = f" its {changed}" if changed and rows[0][3] == rows[1][3] else ""
        fate = f"would now take {staying_s} s a step" if report.get("old_best_fits_now", True) else "does not fit"
        print_text(f"The best plan has changed{where}. The old one {fate}.\n")
    else:
        change = signed(new["step_time_s"] / old["step_time_s"] - 1)
        print_text(f"The best plan is the same, and its step time moves by {change}.\n")


def _row(label: str, plan: dict[str, Any]) -> list[str]:
    from ...models.layout.layout import Layout

    layout = Layout.model_validate(plan["layout"]).columns()
    figures = [number(plan["step_time_s"], 4), number(plan["train_days"]), number(plan["cost"])]
    return [label, str(plan["plan_id"]), cluster_text(plan), layout_text(layout), *figures]
