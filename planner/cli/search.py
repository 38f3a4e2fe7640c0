"""`meshplan search`."""

from typing import TYPE_CHECKING, Annotated

import typer

from .common import (
    EXIT_NOTHING_FITS,
    DbOption,
    JsonOption,
    number,
    percent,
    print_heading,
    print_json,
    print_text,
    print_warning,
    progress_bar,
)
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS, JobArguments, takes_job
from .plan_table import cluster_text, layout_text, plan_row, print_plan_table, settings_text
from .refined import print_refinements

if TYPE_CHECKING:
    from ...models.jobs.job import Job
    from ...models.jobs.results import Plan, SearchResult

_SWITCH_WORDS = {
    "recompute_modules": "recomputed modules",
    "offload": "offload",
    **dict.fromkeys(("tp_overlap", "dp_overlap", "ep_overlap"), "overlaps"),
    **dict.fromkeys(("fused_loss", "loss_kernel"), "the loss's form"),
    "dispatcher": "the dispatcher",
    "cuda_graphs": "CUDA graphs",
    "cp_kind": "the kind of cp",
}
_OBJECTIVES = {"time": "step time", "gpu_hours": "GPU-hours", "cost": "cost", "balanced": "time x GPU-hours"}


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS)
def command(
    arguments: JobArguments,
    no_store: Annotated[bool, typer.Option("--no-store", help="Do not store the search.")] = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Rank the layouts that fit, and store the best. Exits 3 when nothing fits.

    Give a job file, flags, or both: flags override the file. A layout flag pins its axis, and the rest is searched.

    Repeat a GPU or layout flag to give several values.
    """
    from .. import api

    job = arguments.load()
    try:
        with progress_bar() as update:
            result = api.search(job, db, store=not no_store, progress=update)
    except api.UnstoredSearchError as error:
        if error.result:
            print_search(error.result, job, as_json=as_json)
        raise
    print_search(result, job, as_json=as_json)
    if result.status == "infeasible":
        raise typer.Exit(EXIT_NOTHING_FITS)


def print_search(result: "SearchResult", job: "Job", *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    elif result.status == "infeasible":
        print_heading("Nothing fits.")
        for reason in result.reasons:
            print_text(f"- {reason}")
        _print_hints("It would fit with:", result)
    else:
        _print_ranking(result, job)
    for warning in dict.fromkeys([*result.warnings, *(result.plans[0].warnings if result.plans else ())]):
        print_warning(warning)


def _print_doubts(best: "Plan") -> None:
    """The table's digits tell ranks apart. They must not pass for the accuracy."""
    low, high = map(number, best.step_time_interval_s)
    print_text(f"On a real cluster, the best plan's step is likely to take {low} to {high} s.")
    for reason in best.outside_validation:
        print_text(f"Less certain: {reason}.")


def _print_alternatives(result: "SearchResult") -> None:
    for plan in result.plans:
        if plan.rank == result.roomy_rank:
            spare_gib = number(plan.capacity_gib - plan.peak_memory_gib)
            print_text(f"Rank {plan.rank} is within 1% of the best, and has {spare_gib} GiB to spare.")
    for best in result.best_by_gpu:
        row = plan_row(best)
        print_text(f"The best on {cluster_text(row)} takes {number(best.step_time_s, 4)} s: {layout_text(row)}.")
    _print_hints("Outside this search, these would do better:", result)


def _print_hints(heading: str, result: "SearchResult") -> None:
    if result.hints:
        print_text(heading)
    for hint in result.hints:
        settings = " ".join(f"--set {key}={str(value).lower()}" for key, value in hint.change.items())
        print_text(f"- {settings}: {number(hint.step_time_s, 4)} s a step")


def _marks(result: "SearchResult", job: "Job", plan: "Plan") -> dict[str, object]:
    """As the `plans` view has them."""
    from ...models.catalogue.evidence import datasheet_only

    gpu = next(gpu for gpu in job.cluster.gpus if gpu.name == plan.gpu)
    return {
        "datasheet_only": datasheet_only(gpu, plan.cost_table_id),
        "recommended": plan.rank == result.recommended_rank,
        "recommended_because": result.recommended_because,
    }


def _coverage(result: "SearchResult", job: "Job") -> str:
    axes = "The proof covers the degrees, ZeRO, schedules, micro-batches"
    if not job.search.refine or result.gap_any_split is None:
        return f"{axes} and recompute, with layers split evenly and the job's software settings."
    from ..search.choices import covered

    chosen = "".join(f", {word}" for word in dict.fromkeys(_SWITCH_WORDS.get(key, key) for key in covered(job)))
    gain = f"at most {percent(result.gap_any_split)}" if result.gap_any_split >= 5e-4 else "nothing"
    return f"{axes}{chosen}, and each stage's layers and recompute. Any other split could gain {gain} on plan 1."


def _print_ranking(result: "SearchResult", job: "Job") -> None:
    # A job with `reliability` is ranked with failures counted, so those are the figures to show.
    rows = [
        {**job.settings(), **plan_row(plan), **dict(plan.with_failures or ()), **_marks(result, job, plan)}
        for plan in result.plans
    ]
    if rows:
        print_heading(f"{rows[0]['model']}, ranked by {_OBJECTIVES[result.objective]}")
        print_text(settings_text({**rows[0], **job.settings()}))
        print_plan_table(rows, job.train.global_batch_size)
        print_text()
        print_refinements(result.plans)
        if result.plans[0].with_failures:
            print_text("The ranking, days, GPU-hours and cost count failures, restarts and checkpoints.")
        _print_doubts(result.plans[0])
        _print_alternatives(result)
    effort = f"{result.simulated:,} of {result.feasible_layouts:,} feasible layouts"
    if result.status == "proven":
        print_text(f"Ranking proven: simulated {effort}; bounds rule out the rest. {_coverage(result, job)}")
    else:
        print_text(
            f"Ranking NOT proven: the time budget ran out after {effort}. Another could be up to "
            f"{percent(result.gap)} better. Raise --time-budget-s to go on."
        )
    if rows and rows[0]["train_days"] is None:
        print_text("Give --total-tokens for days and GPU-hours.")
    if rows and result.search_id is not None:
        print_text(f"Stored as search {result.search_id}. `meshplan show {rows[0]['plan_id']}` explains the best plan.")
