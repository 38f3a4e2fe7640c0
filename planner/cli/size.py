"""`meshplan size`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from ...models.base.errors import InputError
from .common import (
    EXIT_NOTHING_FITS,
    MISSING,
    DbOption,
    JsonOption,
    number,
    percent,
    print_heading,
    print_json,
    print_note,
    print_table,
    print_text,
    print_warning,
    progress_bar,
)
from .job_options import JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS, JobArguments, takes_job
from .plan_table import layout_text, plan_row, settings_text

if TYPE_CHECKING:
    from ...models.jobs.job import Job
    from ...models.jobs.results import Plan
    from ...storage.store import Store
    from ..search.space import Space

LONGEST_DEADLINE_DAYS = 10**6


class Answer(NamedTuple):
    """For one GPU type."""

    gpu: str
    status: str  # proven; budget: a smaller count might do; infeasible
    num_gpus: int | None = None
    train_days: float | None = None  # these three count failures, where the job has `reliability`
    gpu_hours: float | None = None
    cost: float | None = None
    search_id: int | None = None
    plan: "Plan | None" = None
    reasons: tuple[str, ...] = ()
    cheaper: "Answer | None" = None  # with a deadline: a larger count that takes fewer GPU-hours

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"cheaper": self.cheaper and self.cheaper.as_json()}


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS)
def command(
    arguments: JobArguments,
    deadline_days: Annotated[
        float | None, typer.Option(metavar="D", help="Finish in this many days. Needs the total tokens.")
    ] = None,
    no_store: Annotated[bool, typer.Option("--no-store", help="Do not store the plans.")] = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """The fewest GPUs of each type that fit the job, or that finish it by a deadline. Exits 3 when none will.

    It tries whole servers up to --max-gpus, or the GPU counts that the job lists, if it lists several.
    """
    from .. import api
    from ..search.run import spaces_of
    from ..search.size import counts_to_try

    if deadline_days is not None and not 0 < deadline_days <= LONGEST_DEADLINE_DAYS:
        fix = f"Give a number of days above 0, up to {LONGEST_DEADLINE_DAYS:,}."
        raise InputError(f"{deadline_days:g} is no deadline", field="--deadline-days", fix=fix)
    job = arguments.load()
    if deadline_days and job.train.total_tokens is None:
        fix = "Give them, as in --total-tokens 15T."
        raise InputError("a deadline needs the tokens to train on", field="train.total_tokens", fix=fix)
    if len(job.cluster.num_gpus) == 1:
        print_note("cluster.num_gpus: left aside, since size finds it; --max-gpus sets the most to try")
    answers = []
    with api.opened(db, create=not no_store) as store, progress_bar() as update:
        spaces = spaces_of(job, api.active_tables(store, [gpu.name for gpu in job.cluster.gpus]))
        for done, space in enumerate(spaces):
            update(space.workload.gpu.name, done, len(spaces))
            space = replace(space, num_gpus=counts_to_try(job, space))
            answers.append(_answer(job, space, deadline_days, store, save=not no_store))
    if as_json:
        print_json({"deadline_days": deadline_days, "sizes": [answer.as_json() for answer in answers]})
    else:
        _print_answers(job, answers, deadline_days)
    for answer in answers:
        if answer.status == "budget":
            print_warning(f"{answer.gpu}: the time budget ran out before all smaller counts were ruled out")
    if not any(answer.plan for answer in answers):
        raise typer.Exit(EXIT_NOTHING_FITS)


def _answer(job: "Job", space: "Space", days: float | None, store: "Store", *, save: bool) -> Answer:
    from .. import api
    from ..search import size
    from ..search.run import timer

    gpu = space.workload.gpu.name
    found = size.fewest_in_time(space, days, timer(job.search.time_budget_s)) if days else size.fewest_that_fit(space)
    if found.num_gpus is None:
        # A search of the doublings says why: what keeps them from fitting, or how long the fastest takes.
        counts = job.cluster.num_gpus if len(job.cluster.num_gpus) > 1 else ()
        result = api.search(size.job_on(job, space, counts, "time", top=1), store, store=False)
        reasons = result.reasons
        if result.plans and days:
            best = result.plans[0]
            most, best_days = max(space.num_gpus), number((best.with_failures or best).train_days)
            fix = "Allow more GPUs." if 2 * best.num_gpus > most else "More GPUs would need a larger batch."
            reasons = (f"No count up to {most:,} finishes in time; {best.num_gpus:,} take {best_days} days. {fix}",)
        return Answer(gpu, "infeasible" if found.proven else "budget", reasons=reasons)

    def planned(num_gpus: int) -> Answer:
        result = api.search(size.job_on(job, space, (num_gpus,), "time", job.search.top), store, store=save)
        plan, status = result.plans[0], "proven" if found.proven else "budget"
        run = plan.with_failures or plan
        return Answer(gpu, status, num_gpus, run.train_days, run.gpu_hours, run.cost, result.search_id, plan)

    fewest = planned(found.num_gpus)
    # More GPUs that take fewer GPU-hours also take fewer days, and so meet the deadline.
    if days and (counts := size.rounder_counts(job, space, found.num_gpus)):
        for plan in api.search(size.job_on(job, space, counts, "gpu_hours", top=1), store, store=False).plans:
            if ((plan.with_failures or plan).gpu_hours or 0) < (fewest.gpu_hours or 0):
                return fewest._replace(cheaper=planned(plan.num_gpus))
    return fewest


def _print_answers(job: "Job", answers: list[Answer], days: float | None) -> None:
    print_heading(f"{job.model.name}: the fewest GPUs that {f'finish in {days:g} days' if days else 'fit'}")
    print_text(settings_text(job.settings()))
    figures = {"train_days": "days", "gpu_hours": "GPU-\nhours", "cost": "cost"}
    figures = {name: title for name, title in figures.items() if any(getattr(each, name) for each in answers)}
    planned = [each for answer in answers for each in (answer, answer.cheaper) if each and each.plan]
    rows = [
        [
            answer.gpu if answer in answers else "  or, cheaper",
            f"{plan.num_gpus:,}",
            str(plan.plan_id or MISSING),
            layout_text(plan_row(plan)),
            percent(plan.mfu),
            *(number(getattr(answer, name)) for name in figures),
        ]
        for answer in planned
        if (plan := answer.plan)
    ]
    if rows:
        print_table(["GPU", "count", "plan", "best layout", "MFU", *figures.values()], rows, left=(0, 3), wrap=3)
        if not figures:
            print_text("Give --total-tokens for days and GPU-hours, and --price-per-gpu-hour for the cost.")
        elif job.reliability:
            print_text("Days, GPU-hours and cost count failures, restarts and checkpoints.")
        _print_pointer(planned)
    for answer in answers:
        if not answer.plan:
            print_text(f"\n{answer.gpu}: {' '.join(answer.reasons)}")


def _print_pointer(answers: list[Answer]) -> None:
    chosen, sentences = answers[0], []
    if len(answers) > 1 and all(answer.cost for answer in answers):
        chosen = min(answers, key=lambda answer: answer.cost or 0)
        sentences.append(f"The cheapest of these: {chosen.num_gpus:,} x {chosen.gpu}.")
    if chosen.plan and chosen.plan.plan_id:
        sentences.append(f"`meshplan show {chosen.plan.plan_id}` explains {'it' if sentences else 'the first plan'}.")
    if sentences:
        print_text(" ".join(sentences))
