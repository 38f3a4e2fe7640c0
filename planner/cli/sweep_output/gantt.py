"""An allocation as tables of text, and as one HTML file with a Gantt chart, no script and nothing to fetch."""

from collections.abc import Callable
from itertools import accumulate
from math import floor, log10
from typing import NamedTuple

from ....models.catalogue.evidence import DATASHEET_NOTE, marked
from ....models.jobs.fleet import Allocation, Booking, PoolUse
from ..common import counted, number, percent
from .wording import Table

WIDTH, LEFT, RIGHT = 1120, 230, 1100
ROW, USE_HEIGHT, HEADING = 22, 40, 26
MOST_TICKS = 10
LONGEST_LABEL = 24
EXPECTED_NOTE = "Times are expected ones, with failures counted where a job has `reliability`."


class Lane(NamedTuple):
    """One pool: the share of it in use over time, then a row for each of its jobs."""

    use: PoolUse
    top: int
    in_use: list[tuple[float, float]]  # the corners of a step line: day, share
    rows: list[tuple[int, Booking]]  # by the top of the row


def headline(allocation: Allocation) -> str:
    if allocation.makespan_days is None:
        return "no schedule meets the demands" if allocation.status == "infeasible" else "no schedule was found"
    spend = f"cost {number(allocation.cost)}" if allocation.cost else f"{number(allocation.gpu_hours)} GPU-hours"
    return f"{counted(len(allocation.jobs), 'job')} in {number(allocation.makespan_days)} days, {spend}"


def proof_text(allocation: Allocation) -> str:
    better = "ends sooner" if allocation.objective == "makespan" else "costs less"
    if allocation.status == "proven":
        return f"Proven: no schedule of the sizes searched {better}."
    return (
        f"The time budget ran out: no schedule of the sizes searched {better} by more than {percent(allocation.gap)}."
    )


def notes(allocation: Allocation) -> list[str]:
    at_risk = [
        job.name
        for job in allocation.jobs
        if job.deadline_days and job.start_day + job.likely_days[1] > job.deadline_days
    ]
    risk = [f"Late at the slow end of the likely range: {', '.join(at_risk)}."] * bool(at_risk)
    return [EXPECTED_NOTE, *risk, *[DATASHEET_NOTE] * any(use.datasheet_only for use in allocation.fleet)]


def jobs_table(allocation: Allocation) -> Table:
    pools = {use.pool: marked(use.pool, use.datasheet_only) for use in allocation.fleet}
    has_deadlines, rows = any(job.deadline_days for job in allocation.jobs), []
    for job in sorted(allocation.jobs, key=lambda job: (job.start_day, job.end_day)):
        days = [number(job.start_day), number(job.end_day), *[number(job.deadline_days)] * has_deadlines]
        spend = number(job.cost if allocation.cost else job.gpu_hours)
        rows.append([job.name, pools[job.pool], f"{job.num_gpus:,}", *days, spend, str(job.plan_id)])
    spend = "cost" if allocation.cost else "GPU-hours"
    return Table(["job", "pool", "GPUs", "start", "end", *["due"] * has_deadlines, spend, "plan"], rows, (0, 1))


def use_text(use: PoolUse) -> str:
    return f"{marked(use.pool, use.datasheet_only)}: {use.num_gpus:,} GPUs, {percent(use.busy_share)} busy"


def report_html(allocation: Allocation) -> str:
    from .templates import render

    lanes, height = _lanes(allocation)
    last_day = allocation.makespan_days or 1.0
    # A deadline far beyond the last job would squeeze the bars.
    last_day = max([last_day, *(due for job in allocation.jobs if (due := job.deadline_days) and due < 1.5 * last_day)])
    return render(
        "gantt.html.mako",
        command="allocate",
        name=allocation.name,
        allocation=allocation,
        lanes=lanes,
        height=height,
        last_day=last_day,
        ticks=_ticks(last_day),
        x=_day_axis(last_day),
    )


def label(job: Booking) -> str:
    name = job.name if len(job.name) <= LONGEST_LABEL else f"{job.name[: LONGEST_LABEL - 1]}…"
    return f"{name} ({job.num_gpus:,})"


def tooltip(job: Booking) -> str:
    quick, slow = map(number, job.likely_days)
    when = f"day {number(job.start_day)} to {number(job.end_day)}; likely to take {quick} to {slow} days"
    return f"{job.name}: {job.num_gpus:,} x {job.gpu}, plan {job.plan_id}\n{when}"


def _lanes(allocation: Allocation) -> tuple[list[Lane], int]:
    lanes, top = [], 0
    for use in allocation.fleet:
        jobs = sorted((job for job in allocation.jobs if job.pool == use.pool), key=lambda job: job.start_day)
        changes = sorted(each for job in jobs for each in ((job.start_day, job.num_gpus), (job.end_day, -job.num_gpus)))
        busy = accumulate(gpus for _, gpus in changes)
        corners = [
            (day, gpus / use.num_gpus)
            for (day, change), now in zip(changes, busy, strict=True)
            for gpus in (now - change, now)
        ]
        first_row = top + HEADING + USE_HEIGHT + 6
        lanes.append(Lane(use, top, corners, [(first_row + ROW * row, job) for row, job in enumerate(jobs)]))
        top = first_row + ROW * len(jobs) + 6
    return lanes, top


def _day_axis(last_day: float) -> Callable[[float], float]:
    return lambda day: round(LEFT + (RIGHT - LEFT) * day / last_day, 1)


def _ticks(last_day: float) -> list[float]:
    decade = 10.0 ** floor(log10(last_day / MOST_TICKS))
    step = next(lead * decade for lead in (1, 2, 5, 10, 20) if last_day / (lead * decade) <= MOST_TICKS)
    return [step * count for count in range(floor(last_day / step) + 1)]
