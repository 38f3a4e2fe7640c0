"""`meshplan size`."""

from typing import TYPE_CHECKING, Annotated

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
    from ..search.size_answers import Answer, Goal


@takes_job(JOB_FLAGS, LAYOUT_FLAGS, SEARCH_FLAGS)
def command(
    arguments: JobArguments,
    deadline_days: Annotated[
        float | None, typer.Option(metavar="D", help="Finish in this many days. Needs the total tokens.")
    ] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="COST", help="The soonest for this much money. Needs the tokens and prices.")
    ] = None,
    no_store: Annotated[bool, typer.Option("--no-store", help="Do not store the plans.")] = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """The fewest GPUs of each type that fit or meet a deadline, or the soonest for a cost. Exits 3 if none will.

    It tries whole servers up to --max-gpus, or the GPU counts that the job lists, if it lists several.
    """
    from .. import api
    from ..search.run import spaces_of
    from ..search.size_answers import Answer, Sizer

    job, gpu_names = _job_on_capable_gpus(arguments)
    goal = _goal(job, deadline_days, max_cost)
    if len(job.cluster.num_gpus) == 1:
        print_note("cluster.num_gpus: left aside, since size finds it; --max-gpus sets the most to try")
    lacking = (f"It has no {job.train.precision} matmuls.",)
    by_gpu = {name: Answer(name, "infeasible", reasons=lacking) for name in gpu_names}
    with api.opened(db, create=not no_store) as store, progress_bar() as update:
        spaces = spaces_of(job, api.active_tables(store, gpu_names))
        for done, space in enumerate(spaces):
            update(space.workload.gpu.name, done, len(spaces))
            by_gpu[space.workload.gpu.name] = Sizer(job, space, store, save=not no_store).answer(goal)
    answers = list(by_gpu.values())
    if as_json:
        print_json({"deadline_days": goal.days, "max_cost": goal.max_cost, "sizes": [it.as_json() for it in answers]})
    else:
        _print_answers(job, answers, goal)
    for answer in answers:
        if answer.status == "budget":
            others = "other" if goal.max_cost else "smaller"
            print_warning(f"{answer.gpu}: the time budget ran out before all {others} counts were ruled out")
    if not any(answer.plan for answer in answers):
        raise typer.Exit(EXIT_NOTHING_FITS)


def _job_on_capable_gpus(arguments: JobArguments) -> tuple["Job", list[str]]:
    """Without the GPUs that lack its precision, unless all do. Also the names of all its GPUs."""
    from ...models.inputs.jobs import load_sweep

    try:
        job = arguments.load()
        return job, [gpu.name for gpu in job.cluster.gpus]
    except InputError as error:
        if error.field != "train.precision":
            raise
    cells = load_sweep(arguments.source(), overrides=arguments.job_overrides)
    prices = {cell.cluster.gpus[0]: cell.cluster.prices_per_gpu_hour[0] for cell in cells}
    capable = [gpu for gpu in prices if gpu.peak_tflops(cells[0].train.precision)]
    narrowed = {"cluster.gpu": capable, "cluster.price_per_gpu_hour": {gpu.name: prices[gpu] for gpu in capable}}
    return arguments._replace(overrides=arguments.overrides | narrowed).load(), [gpu.name for gpu in prices]


def _goal(job: "Job", days: float | None, cost_text: str | None) -> "Goal":
    from ...models.base.messages import located
    from ...models.inputs.fleets import LARGEST_COST, LONGEST_DEADLINE_DAYS, parse_money
    from ..search.size_answers import Goal

    with located(within="--max-cost"):
        cost = None if cost_text is None else parse_money(cost_text, print_note)
    for flag, value, most in (("--deadline-days", days, LONGEST_DEADLINE_DAYS), ("--max-cost", cost, LARGEST_COST)):
        if value is not None and not 0 < value <= most:
            raise InputError(f"{value:g} is no limit", field=flag, fix=f"Give a number above 0, up to {most:,}.")
    if (days or cost) and job.train.total_tokens is None:
        problem = f"{'a deadline' if days else '--max-cost'} needs the tokens to train on"
        raise InputError(problem, field="train.total_tokens", fix="Give them, as in --total-tokens 15T.")
    for gpu, price in zip(job.cluster.gpus, job.cluster.prices_per_gpu_hour, strict=True):
        if cost and price is None:
            problem, fix = f"--max-cost needs a price for {gpu.name}", "Give one with --price-per-gpu-hour."
            raise InputError(problem, field="cluster.price_per_gpu_hour", fix=fix)
    return Goal(days, cost)


def _print_answers(job: "Job", answers: list["Answer"], goal: "Goal") -> None:
    from ...models.catalogue.evidence import DATASHEET_NOTE

    question = f"the fewest GPUs that {f'finish in {goal.days:g} days' if goal.days else 'fit'}"
    print_heading(f"{job.model.name}: {f'the soonest for {goal.max_cost:,.10g}' if goal.max_cost else question}")
    print_text(settings_text(job.settings()))
    labelled = [pair for answer in answers for pair in _with_alternatives(answer)]
    planned = [answer for _, answer in labelled if answer.plan]
    if planned:
        _print_sizes(labelled)
        print_text("\n".join(["", *map(_plan_text, planned), ""]))
        if not planned[0].train_days:
            print_text("Give --total-tokens for days and GPU-hours, and --price-per-gpu-hour for the cost.")
        elif job.reliability:
            print_text("Days, GPU-hours and cost count failures, restarts and checkpoints.")
        if any(answer.datasheet_only for answer in answers):
            print_text(DATASHEET_NOTE)
        for answer in answers:
            if answer.meets_at_slow_end is False:
                print_text(_risk_text(answer, goal))
        _print_pointer(planned, goal)
    for answer in answers:
        if not answer.plan:
            print_text(f"\n{answer.gpu}: {' '.join(answer.reasons)}")


def _with_alternatives(answer: "Answer") -> list[tuple[str, "Answer"]]:
    from ...models.catalogue.evidence import marked

    rows = [(marked(answer.gpu, answer.datasheet_only), answer)]
    if answer.cheaper and answer.safe and answer.cheaper.plan == answer.safe.plan:
        return [*rows, ("  cheaper, safe", answer.safe)]
    return rows + [
        (f"  or, {why}", other) for why, other in (("cheaper", answer.cheaper), ("safe", answer.safe)) if other
    ]


def _print_sizes(labelled: list[tuple[str, "Answer"]]) -> None:
    def likely(answer: "Answer") -> str:
        return " to ".join(map(number, answer.likely_days)) if answer.likely_days else MISSING

    columns = {
        "count": [f"{answer.num_gpus:,}" if answer.num_gpus else "none" for _, answer in labelled],
        "plan": [str((answer.plan and answer.plan.plan_id) or MISSING) for _, answer in labelled],
        "MFU": [percent(answer.plan.mfu if answer.plan else None) for _, answer in labelled],
        "days": [number(answer.train_days) for _, answer in labelled],
        "likely": [likely(answer) for _, answer in labelled],
        "GPU-\nhours": [number(answer.gpu_hours) for _, answer in labelled],
        "cost": [number(answer.cost) for _, answer in labelled],
    }
    shown = {title: cells for title, cells in columns.items() if set(cells) != {MISSING}}
    print_table(["GPU", *shown], zip((label for label, _ in labelled), *shown.values(), strict=True))


def _plan_text(answer: "Answer") -> str:
    text = f"- {answer.num_gpus:,} x {answer.gpu}: {layout_text(plan_row(answer.plan))}"
    if other := answer.recommended:
        name = f"plan {other.plan_id}, " if other.plan_id else ""
        text += f". Recommended there: {name}{layout_text(plan_row(other))}, {answer.recommended_because}."
    return text


def _risk_text(answer: "Answer", goal: "Goal") -> str:
    assert answer.likely_days and answer.train_days
    slow_days = answer.likely_days[1]
    risk = f"take {number(slow_days)} days"
    if goal.max_cost and answer.cost:
        risk += f" and cost {number(answer.cost * slow_days / answer.train_days)}"
    safe = answer.safe and (f"{answer.safe.num_gpus:,}" if answer.safe.num_gpus != answer.num_gpus else "Another plan")
    remedy = f"{safe} would still do." if safe else "No count was found that would still do."
    return f"At the slow end of their likely range, {answer.num_gpus:,} x {answer.gpu} {risk}. {remedy}"


def _print_pointer(answers: list["Answer"], goal: "Goal") -> None:
    chosen, sentences = answers[0], []
    if len(answers) > 1 and all(answer.cost for answer in answers):
        chosen = min(answers, key=lambda answer: (answer.train_days if goal.max_cost else answer.cost) or 0)
        sentences.append(
            f"The {'soonest' if goal.max_cost else 'cheapest'} of these: {chosen.num_gpus:,} x {chosen.gpu}."
        )
    if chosen.plan and chosen.plan.plan_id:
        sentences.append(f"`meshplan show {chosen.plan.plan_id}` explains {'it' if sentences else 'the first plan'}.")
    if sentences:
        print_text(" ".join(sentences))
