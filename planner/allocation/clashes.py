"""When no schedule meets the demands: a few that clash, and what would let all be met."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, floor, log10
from typing import NamedTuple

from . import solver
from .problem import Problem, spend

MARGIN = 1e-3  # beyond the solver's rounding, so that a remedy holds when it is solved afresh


class Demand(NamedTuple):
    """A job's deadline; with `earlier`, its wait for that job; with neither, the limit on the cost."""

    job: int | None = None
    earlier: int | None = None


def clashing(problem: Problem, seconds: float) -> list[Demand]:
    """Of an infeasible problem. Each is needed for the clash, unless the solver ran out of time to show it is not."""
    kept = [Demand(job, earlier) for earlier, job in problem.order]
    kept += [Demand(job) for job in sorted(problem.deadlines, key=problem.deadlines.__getitem__, reverse=True)]
    kept += [Demand()] * (problem.max_spend is not None)
    each_s = seconds / len(kept)
    for demand in kept:  # one that cannot be met even alone is the plainest answer, and quickly found
        if demand.earlier is None and solver.any_schedule(_only(problem, [demand]), each_s).status == "infeasible":
            return [demand]
    for demand in list(kept):
        others = [other for other in kept if other != demand]
        if solver.any_schedule(_only(problem, others), each_s).status == "infeasible":
            kept = others
    return kept[::-1]


def more_days(problem: Problem, clash: Sequence[Demand], seconds: float) -> dict[int, float]:
    """By job. Only the deadlines that clash are moved, if that is enough."""
    in_clash = {demand.job for demand in clash if demand.job is not None and demand.earlier is None}
    for movable in dict.fromkeys(map(frozenset, (in_clash, problem.deadlines))):
        if movable and (schedule := solver.least_delay(problem, movable, seconds).schedule):
            return {
                job: _rounded_up(schedule[job].end_day * (1 + MARGIN) - problem.deadlines[job])
                for job in problem.late_jobs(schedule)
            }
    return {}


def more_cost(problem: Problem, seconds: float) -> float | None:
    if problem.max_spend is None or not (schedule := solver.least_spend(problem, seconds).schedule):
        return None
    return _rounded_up(spend(schedule) - problem.max_spend) if spend(schedule) > problem.max_spend else None


def _only(problem: Problem, demands: Sequence[Demand]) -> Problem:
    return replace(
        problem,
        deadlines={job: days for job, days in problem.deadlines.items() if Demand(job) in demands},
        order=[(earlier, job) for earlier, job in problem.order if Demand(job, earlier) in demands],
        max_spend=problem.max_spend if Demand() in demands else None,
    )


def _rounded_up(value: float) -> float:
    """To three digits."""
    decimals = 2 - floor(log10(value))
    return round(ceil(value * 10.0**decimals) / 10.0**decimals, decimals)
