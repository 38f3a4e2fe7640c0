"""CP-SAT chooses each job's option and start. Its objects stay in this module.

Time is counted in whole ticks. Lengths round up and deadlines down, so what the solver finds also holds in exact days.
"""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import ceil, floor
from typing import NamedTuple

from ortools.sat.python import cp_model

from ...models.jobs.fleet import AllocationStatus, FleetObjective
from .problem import Option, Problem, Schedule, first_come, in_turn, makespan_days, spend

TICKS = 10**5  # in the shortest deadline, or in the least that the longest job takes
SPEND_UNITS = 10**8  # in the least that all jobs spend
LARGEST_SUM = 2**58  # the solver's sums must fit 64 bits
PROVEN_GAP = 1e-4  # as fine as the ticks warrant
SOLVER_THREADS = 8  # each has its own strategy, so they pay on fewer cores too
TIE_BREAK_SHARE = 0.15  # of the time budget


class Outcome(NamedTuple):
    status: AllocationStatus
    schedule: Schedule | None = None
    gap: float | None = None


def best_schedule(problem: Problem, objective: FleetObjective, seconds: float) -> Outcome:
    """The least makespan and, of those, the least spend; or the other way round."""
    ends = time.monotonic() + seconds
    measure = makespan_days if objective == "makespan" else spend
    known = min(filter(problem.is_met_by, _quick_schedules(problem)), key=measure, default=None)
    model = _Model(problem, horizon_days=makespan_days(known) if known and objective == "makespan" else None)
    first, second = (model.makespan, model.spend) if objective == "makespan" else (model.spend, model.makespan)
    if known:
        model.hint(known)
    solved = model.minimize(first, seconds * (1 - TIE_BREAK_SHARE))
    if solved.schedule is None and known is None:
        return Outcome(solved.status)
    schedule = solved.schedule or known
    if solved.schedule:
        model.keep_solution(first)
        schedule = model.minimize(second, min(ends - time.monotonic(), seconds * TIE_BREAK_SHARE)).schedule or schedule
    assert schedule
    if solved.status == "proven":
        return Outcome("proven", schedule, 0.0)
    # Each job was rounded up by less than one unit.
    unit = model.tick_days if objective == "makespan" else model.spend_unit
    least = max(model.bounds[0] - len(problem.options), 0) * unit
    return Outcome("budget", schedule, max(1 - least / measure(schedule), 0.0))


def any_schedule(problem: Problem, seconds: float) -> Outcome:
    return _Model(problem).minimize(0, seconds)


def least_spend(problem: Problem, seconds: float) -> Outcome:
    model = _Model(replace(problem, max_spend=None))
    return model.minimize(model.spend, seconds)


def least_delay(problem: Problem, movable: Collection[int], seconds: float) -> Outcome:
    """The deadlines of the `movable` jobs may pass, and the worst of them by as little as can be."""
    kept = {job: days for job, days in problem.deadlines.items() if job not in movable}
    model = _Model(replace(problem, deadlines=kept), finest_days=min(problem.deadlines.values()))
    return model.minimize(model.delay({job: problem.deadlines[job] for job in movable}), seconds)


def fewest_gpus(problem: Problem, pool: int, step: int, seconds: float) -> int | None:
    """The least multiple of `step` that the pool can shrink to. None if even its capacity will not do."""
    model = _Model(problem, shrinking=(pool, step))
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


class _Model:
    def __init__(
        self,
        problem: Problem,
        *,
        horizon_days: float | None = None,
        finest_days: float = float("inf"),
        shrinking: tuple[int, int] | None = None,
    ):
        self.problem, self.model, self.solver = problem, cp_model.CpModel(), cp_model.CpSolver()
        self.bounds: list[float] = []  # on each objective that was minimised
        self._choose_units(horizon_days, finest_days)
        self.capacities: list[cp_model.LinearExprT] = list(problem.capacities)
        if shrinking:
            pool, step = shrinking
            self.capacities[pool] = step * self.model.new_int_var(0, problem.capacities[pool] // step, "domains")
        self.makespan = self.model.new_int_var(0, self.horizon, "makespan")
        self.starts = [self.model.new_int_var(0, self.horizon, f"start {job}") for job in range(len(problem.options))]
        self.ends = [self.model.new_int_var(0, self.horizon, f"end {job}") for job in range(len(problem.options))]
        self.chosen = [
            {option: self.model.new_bool_var(f"job {job} takes {option}") for option in options}
            for job, options in enumerate(problem.options)
        ]
        self.spend = sum(
            ceil(option.spend / self.spend_unit) * taken for chosen in self.chosen for option, taken in chosen.items()
        )
        self._each_job_takes_one_option()
        self._demands_are_met()
        for pool in range(len(problem.capacities)):
            self._pool_is_not_overbooked(pool)
            self._work_fits_before_its_deadline(pool)

    def minimize(self, objective: cp_model.LinearExprT, seconds: float) -> Outcome:
        self.model.minimize(objective)
        parameters = self.solver.parameters
        parameters.max_time_in_seconds, parameters.relative_gap_limit = max(seconds, 0.0), PROVEN_GAP
        parameters.num_workers, parameters.catch_sigint_signal = SOLVER_THREADS, False
        with ThreadPoolExecutor(1) as thread:  # the main thread stays free to hear Ctrl-C
            try:
                status = thread.submit(self.solver.solve, self.model).result()
            except KeyboardInterrupt:
                self.solver.stop_search()
                raise
        assert status != cp_model.MODEL_INVALID, self.model.validate()
        self.bounds.append(self.solver.best_objective_bound)
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return Outcome("proven" if status == cp_model.OPTIMAL else "budget", self._exact_schedule())
        return Outcome("infeasible" if status == cp_model.INFEASIBLE else "unknown")

    def hint(self, schedule: Schedule) -> None:
        in_ticks = [[slot.option._replace(days=self._ticks(slot.option))] for slot in schedule]
        turns = sorted(range(len(schedule)), key=lambda job: schedule[job].start_day)
        slots = in_turn(replace(self.problem, options=in_ticks), turns, lambda job, slot: ())
        self.model.add_hint(self.makespan, int(makespan_days(slots)))
        for job, slot in enumerate(slots):
            self.model.add_hint(self.starts[job], int(slot.start_day))
            self.model.add_hint(self.ends[job], int(slot.end_day))
            for option, taken in self.chosen[job].items():
                self.model.add_hint(taken, option == schedule[job].option)

    def keep_solution(self, objective: cp_model.LinearExprT) -> None:
        """The next solution starts from this one, and is no worse by `objective`."""
        self.model.add(objective <= self.solver.value(objective))
        self.model.clear_hints()
        for index, value in enumerate(self.solver.response_proto.solution):
            self.model.add_hint(self.model.get_int_var_from_proto_index(index), value)

    def delay(self, deadlines: dict[int, float]) -> cp_model.IntVar:
        delay = self.model.new_int_var(0, self.horizon, "delay")
        for job, days in deadlines.items():
            self.model.add(self.ends[job] <= self._tick_of(days) + delay)
        return delay

    def _choose_units(self, horizon_days: float | None, finest_days: float) -> None:
        options = self.problem.options
        one_by_one_days = sum(max(option.days for option in each) for each in options)
        longest_job_days = max(min(option.days for option in each) for each in options)
        finest_days = min(finest_days, longest_job_days, *self.problem.deadlines.values())
        all_gpus = sum(self.problem.capacities) + sum(option.num_gpus for each in options for option in each)
        self.tick_days = max(finest_days / TICKS, one_by_one_days * all_gpus / LARGEST_SUM)
        self.horizon = ceil((horizon_days or one_by_one_days) / self.tick_days) + len(options)
        least, most = (sum(pick(option.spend for option in each) for each in options) for pick in (min, sum))
        self.spend_unit = max(least / SPEND_UNITS, most / LARGEST_SUM)

    def _each_job_takes_one_option(self) -> None:
        for job, chosen in enumerate(self.chosen):
            self.model.add_exactly_one(chosen.values())
            length = sum(self._ticks(option) * taken for option, taken in chosen.items())
            self.model.add(self.ends[job] == self.starts[job] + length)
            self.model.add(self.ends[job] <= self.makespan)

    def _demands_are_met(self) -> None:
        for job, days in self.problem.deadlines.items():
            self.model.add(self.ends[job] <= self._tick_of(days))
        for earlier, later in self.problem.order:
            self.model.add(self.ends[earlier] <= self.starts[later])
        if self.problem.max_spend is not None:  # a unit for each job, so that a cost may equal its limit
            units = floor(self.problem.max_spend / self.spend_unit) + len(self.chosen)
            self.model.add(self.spend <= min(units, 2 * LARGEST_SUM))

    def _pool_is_not_overbooked(self, pool: int) -> None:
        uses = [(job, option) for job, chosen in enumerate(self.chosen) for option in chosen if option.pool == pool]
        intervals = [
            self.model.new_optional_fixed_size_interval_var(
                self.starts[job], self._ticks(option), self.chosen[job][option], f"job {job} runs as {option}"
            )
            for job, option in uses
        ]
        self.model.add_cumulative(intervals, [option.num_gpus for _, option in uses], self.capacities[pool])

    def _work_fits_before_its_deadline(self, pool: int) -> None:
        """Capacity implies this. Stated as sums, it gives the solver its lower bounds."""
        deadlines, every_job = self.problem.deadlines, range(len(self.chosen))
        self.model.add(self._gpu_ticks(pool, every_job) <= self.problem.capacities[pool] * self.makespan)
        for days in set(deadlines.values()):
            due = [job for job in deadlines if deadlines[job] <= days]
            self.model.add(self._gpu_ticks(pool, due) <= self.capacities[pool] * self._tick_of(days))

    def _gpu_ticks(self, pool: int, jobs: Sequence[int]) -> cp_model.LinearExprT:
        return sum(
            option.num_gpus * self._ticks(option) * taken
            for job in jobs
            for option, taken in self.chosen[job].items()
            if option.pool == pool
        )

    def _ticks(self, option: Option) -> int:
        return max(ceil(option.days / self.tick_days), 1)

    def _tick_of(self, day: float) -> int:
        return min(floor(day / self.tick_days), self.horizon)

    def _exact_schedule(self) -> Schedule:
        """Placed in the order of the solver's starts, at their exact lengths, no job starts later than it did."""
        options = [[option for option in chosen if self.solver.value(chosen[option])] for chosen in self.chosen]
        capacities = [self.solver.value(capacity) for capacity in self.capacities]
        turns = sorted(range(len(options)), key=lambda job: self.solver.value(self.starts[job]))
        return in_turn(replace(self.problem, options=options, capacities=capacities), turns, lambda job, slot: ())
