"""The questions put to CP-SAT: the best schedule, any schedule, and the least remedy."""

import time
from collections.abc import Collection
from dataclasses import replace

from ...models.jobs.fleet import FleetObjective
from .model import Model, Outcome, fine_tick_days
from .problem import Problem, Schedule, first_come, in_turn, makespan_days, spend

# Shares of the time budget.
FIRST_TRY_SHARE, COARSE_SHARE, PROBE_SHARE, BOUND_SHARE, TIE_BREAK_SHARE = 0.15, 0.15, 0.06, 0.25, 0.08
COARSE_TICKS = (150, 250, 400)  # in the makespan, for one try each
PROBE_TICKS = 1000
PROBE_RESOLUTION = 0.002


class _Search:
    """The best schedule so far, and a bound on all others."""

    def __init__(self, problem: Problem, objective: FleetObjective, seconds: float):
        self.problem, self.objective, self.seconds = problem, objective, seconds
        self.measure = makespan_days if objective == "makespan" else spend
        self.ends = time.monotonic() + seconds * (1 - TIE_BREAK_SHARE)
        self.best: Schedule | None = None
        self.least = 0.0
        for schedule in _quick_schedules(problem):
            self.offer(schedule)

    def offer(self, schedule: Schedule | None) -> None:
        if schedule and self.problem.is_met_by(schedule):
            self.best = min(self.best or schedule, schedule, key=self.measure)

    def share_s(self, share: float) -> float:
        return min(self.seconds * share, self.ends - time.monotonic())

    def exactly(self, share: float) -> Outcome:
        """Only this can prove a schedule best, or that there is none."""
        by_days = self.objective == "makespan"
        model = Model(self.problem, to_beat=self.best if by_days else None)
        objective, unit = (model.makespan, model.tick_days) if by_days else (model.spend, model.spend_unit)
        if self.best and not by_days:
            model.hint(self.best)
        outcome = model.minimize(objective, self.share_s(share))
        if outcome.schedule:
            self.best = min(self.best or outcome.schedule, outcome.schedule, key=self.measure)
            self.least = max(self.least, model.least(unit))
        return outcome

    def shorten(self) -> None:
        """With few ticks the solver finds good packings much sooner."""
        for ticks in COARSE_TICKS:
            if self.best and self.share_s(COARSE_SHARE) > 0:
                model = Model(self.problem, tick_days=makespan_days(self.best) / ticks, to_beat=self.best)
                self.offer(model.minimize(model.makespan, self.share_s(COARSE_SHARE)).schedule)

    def raise_the_bound(self) -> None:
        """By bisection. Against a fixed last day, the solver rules out far more than while it minimises one."""
        ends, open_days = time.monotonic() + self.share_s(BOUND_SHARE), makespan_days(self.best) if self.best else 0
        while open_days - self.least > PROBE_RESOLUTION * open_days and (left_s := ends - time.monotonic()) > 0:
            days = (self.least + open_days) / 2
            model = Model(self.problem, tick_days=days / PROBE_TICKS, relaxed_within=PROBE_TICKS)
            outcome = model.minimize(0, min(self.seconds * PROBE_SHARE, left_s))
            self.offer(outcome.schedule)
            self.least, open_days = (days, open_days) if outcome.status == "infeasible" else (self.least, days)

    def break_ties(self) -> None:
        assert self.best
        model = Model(self.problem)
        model.keep(self.best, self.objective)
        other = model.spend if self.objective == "makespan" else model.makespan
        self.best = model.minimize(other, self.seconds * TIE_BREAK_SHARE).schedule or self.best


def best_schedule(problem: Problem, objective: FleetObjective, seconds: float) -> Outcome:
    """The least makespan and, of those, the least spend; or the other way round."""
    search = _Search(problem, objective, seconds)
    status = search.exactly(FIRST_TRY_SHARE if objective == "makespan" else 1).status
    if status in ("budget", "unknown") and objective == "makespan":
        search.shorten()
        search.raise_the_bound()
        status = search.exactly(1).status
    if search.best is None:
        return Outcome(status)
    search.break_ties()
    if status in ("proven", "infeasible"):  # infeasible in ticks: the best meets a deadline by less than one
        return Outcome("proven", search.best, 0.0)
    return Outcome("budget", search.best, max(1 - search.least / search.measure(search.best), 0.0))


def any_schedule(problem: Problem, seconds: float) -> Outcome:
    return Model(problem).minimize(0, seconds)


def least_spend(problem: Problem, seconds: float) -> Outcome:
    model = Model(replace(problem, max_spend=None))
    return model.minimize(model.spend, seconds)


def least_delay(problem: Problem, movable: Collection[int], seconds: float) -> Outcome:
    """The deadlines of the `movable` jobs may pass, and the worst of them by as little as can be."""
    kept = {job: days for job, days in problem.deadlines.items() if job not in movable}
    model = Model(replace(problem, deadlines=kept), tick_days=fine_tick_days(problem))
    return model.minimize(model.delay({job: problem.deadlines[job] for job in movable}), seconds)


def fewest_gpus(problem: Problem, pool: int, step: int, seconds: float) -> int | None:
    """The least multiple of `step` that the pool can shrink to. None if even its capacity will not do."""
    model = Model(problem, shrinking=(pool, step))
    found = model.minimize(model.capacities[pool], seconds).schedule
    return model.solver.value(model.capacities[pool]) if found else None


def _quick_schedules(problem: Problem) -> list[Schedule]:
    """For the solver to start from, and to answer with if it gets no time."""
    urgent_first = sorted(range(len(problem.options)), key=lambda job: problem.deadlines.get(job, float("inf")))

    def lateness(job: int, end_day: float) -> float:
        return max(end_day - problem.deadlines.get(job, end_day), 0.0)

    return [
        first_come(problem),
        in_turn(problem, urgent_first, lambda job, slot: (slot.end_day,)),
        in_turn(problem, urgent_first, lambda job, slot: (lateness(job, slot.end_day), slot.option.spend)),
    ]
