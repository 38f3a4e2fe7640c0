from typing import Annotated

import typer

from .common import (
    MISSING,
    DbOption,
    JsonOption,
    number,
    print_heading,
    print_json,
    print_note,
    print_table,
    print_text,
)
from .measuring import DeviceOption, signed, slow_progress


def command(
    plan_id: Annotated[int, typer.Argument(metavar="PLAN_ID", help="A stored plan.", show_default=False)],
    device: DeviceOption = "auto",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run rank 0 of a transformers or deepspeed plan on one GPU, and store predicted against measured."""
    from ..verification.run import verify_plan

    with slow_progress() as progress:
        report = verify_plan(plan_id, db, device, progress)
    for note in report["notes"]:
        print_note(note)
    if as_json:
        print_json(report)
        return
    print_heading(f"Plan {plan_id}, rank 0 alone on {report['device']}")
    rows = []
    for label, key, error in (
        ("peak allocated, GiB", "allocated_gib", report["memory_error"]),
        ("compute time, s", "compute_time_s", report["time_error"]),
    ):
        figures = [number(report[f"{side}_{key}"], 4) for side in ("predicted", "measured")]
        rows.append([label, *figures, MISSING if error is None else signed(error)])
    print_table(["", "predicted", "measured", "error"], rows)
    if report["oom"]:
        step = report["details"]["oom_in_step"]
        when = f"in step {step}" if step else "while the model was being built"
        print_text(
            f"It ran out of memory {when}, {'against the prediction' if report['predicted_fits'] else 'as predicted'}."
        )
