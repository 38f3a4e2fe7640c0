"""`meshplan validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .common import (
    MISSING,
    DbOption,
    JsonOption,
    number,
    print_facts,
    print_heading,
    print_json,
    print_note,
    print_table,
    print_text,
    print_warning,
    progress_bar,
)

if TYPE_CHECKING:
    from ..validation.score import Prediction, Scores

WORST_MISSES_SHOWN = 5
LIKELY_FIELDS = ("expected_step_time_s", "step_time_interval_s")


def command(
    runs: Annotated[
        Path | None,
        typer.Argument(metavar="RUNS", help="Measured runs, as JSON lines or CSV. Default: the built-in runs."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw predicted against measured: .svg, .png or .pdf.")
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score predictions against measured runs. Your own runs are predicted with the database's cost tables."""
    from ...models.inputs.runs import read_runs
    from ..api import active_tables
    from ..validation import builtin_runs
    from ..validation.score import QUANTITIES, by_source, predict, score

    if plot:
        from ..validation.plot import draw, image_format

        image_format(plot)
    measured = read_runs(runs) if runs else builtin_runs()
    if runs:
        for note in dict.fromkeys(note for run in measured for note in run.job.notes):
            print_note(note)
    with progress_bar() as update:
        # The built-in runs come from other sites, which this site's tables say nothing about.
        predictions = predict(measured, active_tables(db) if runs else {}, update)
    for each in predictions:
        if each.refusal:
            print_warning(f"{each.run.id} has no estimate, and counts as wholly wrong: {each.refusal}")
    if plot:
        draw(predictions, plot)
        print_note(f"wrote {plot}")
    overall, sources = score(predictions), {source: score(own) for source, own in by_source(predictions).items()}
    if not as_json:
        _print_scores(overall, sources, predictions)
        return
    rows = [
        {
            **each.run.model_dump(include={"id", "source", "credit", "measured"}),
            "predicted": {name: getattr(each, name) for name in (*QUANTITIES, *LIKELY_FIELDS, "fits")},
            "error": each.refusal,
        }
        for each in predictions
    ]
    print_json({"overall": overall, "sources": sources, "runs": rows})


def _shown(percent: float | None, unit: str = "") -> str:
    return MISSING if percent is None else f"{percent:.1f}{unit}"


def _print_scores(overall: "Scores", sources: dict[str, "Scores"], predictions: list["Prediction"]) -> None:
    from ..validation.score import worst_misses

    columns = {
        "time_mean": "step\ntime",
        "compute_mean": "compute\ntime",
        "memory_mean": "\nmemory",
        "regret_of_sources": "first\npick",
        "said_fits_but_oom": "said fits,\nran out",
        "said_oom_but_ran": "said no,\nran",
    }
    print_heading("Mean error, in percent")
    rows = [
        [source, f"{scores.runs:,}", *(_shown(getattr(scores, name)) for name in columns)]
        for source, scores in (*sources.items(), ("all sources", overall))
    ]
    print_table(["\nsource", "\nruns", *columns.values()], rows)
    print_text("First pick: how much slower than the best of a measured sweep the recommended one ran.")
    print_heading("\nStep time")
    facts = {"median error": "time_median", "MoE error": "time_moe_mean", "within the likely range": "interval_holds"}
    print_facts([(label, _shown(getattr(overall, name), "%")) for label, name in facts.items()])
    if misses := worst_misses(predictions, WORST_MISSES_SHOWN):
        print_heading("\nWorst misses")
        rows = [
            [f"{error:+.0f}%", name, number(getattr(each.run.measured, name)), number(getattr(each, name)), each.run.id]
            for each, name, error in misses
        ]
        print_table(["error", "of", "measured", "predicted", "run"], rows, left=(1, 4))
