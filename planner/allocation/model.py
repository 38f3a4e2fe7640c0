"""The schedule as a CP-SAT model, whose objects stay in this module.

Time is counted in whole ticks. Lengths round up and deadlines down, so what the solver finds also holds in exact days.
In a relaxed model lengths round down, so what it rules out is also impossible in exact days.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import ceil, floor
from typing import NamedTuple

from ortools.sat.python import cp_model

from ...models.jobs.fleet import AllocationStatus, FleetObjective
from .problem import Option, Problem, Schedule, in_turn, makespan_days

TICKS = 10**5  # in the shortest deadline, or in the least that the longest job takes
SPEND_UNITS = 10**8  # in the least that all jobs spend
LARGEST_SUM = 2**58  # the solver's sums must fit 64 bits
PROVEN_GAP = 1e-4  # as fine as the ticks warrant
SOLVER_THREADS = 8  # each has its own strategy, so they pay on fewer cores too
PROVING_STRATEGIES = ("default_lp", "max_lp")  # the others mostly look for solutions
MOST_IN_A_ROW = 8
SHORT_SHARES = (0.03, 0.06, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45)  # of the horizon


class Outcome(NamedTuple):
    status: AllocationStatus
    schedule: Schedule | None = None
    gap: float | None = None


def fine_tick_days(problem: Problem) -> float:
    options = problem.options
    one_by_one_days = sum(max(option.days for option in each) for each in options)
    longest_job_days = max(min(option.days for option in each) for each in options)
    all_gpus = sum(problem.capacities) + sum(option.num_gpus for each in options for option in each)
    return max(min([longest_job_days, *problem.deadlines.values()]) / TICKS, one_by_one_days * all_gpus / LARGEST_SUM)


class Model:
    def __init__(
        self,
        problem: Problem,
        *,
        tick_days: float | None = None,
        to_beat: Schedule | None = None,
        relaxed_within: int | None = None,
        shrinking: tuple[int, int] | None = None,
    ):
        """It ends no later than `to_beat`, or is relaxed and ends within so many ticks.

        `shrinking` is a pool whose capacity is a variable, and the GPUs that this is a multiple of.
        """
        self.problem, self.model, self.solver = problem, cp_model.CpModel(), cp_model.CpSolver()
        self.tick_days, self._is_relaxed = tick_days or fine_tick_days(problem), bool(relaxed_within)
        one_by_one = sum(max(map(self._ticks, each)) for each in problem.options)
        self.horizon = relaxed_within or (int(makespan_days(self._in_ticks(to_beat))) if to_beat else one_by_one)
        least, most = (sum(pick(option.spend for option in each) for each in problem.options) for pick in (min, sum))
        self.spend_unit = max(least / SPEND_UNITS, most / LARGEST_SUM)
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
            if relaxed_within or to_beat:
                self._long_jobs_leave_gaps(pool)
        if to_beat:
            self.hint(to_beat)

    def least(self, unit: float) -> float:
        """The solver's bound on the last objective, less what rounding each job up to a whole `unit` may have added."""
        return max(self.solver.best_objective_bound - len(self.chosen), 0) * unit

    def minimize(self, objective: cp_model.LinearExprT, seconds: float) -> Outcome:
        self.model.minimize(objective)
        parameters = self.solver.parameters
        parameters.max_time_in_seconds, parameters.relative_gap_limit = max(seconds, 0.0), PROVEN_GAP
        parameters.num_workers, parameters.catch_sigint_signal = SOLVER_THREADS, False
        if self._is_relaxed:
            parameters.num_workers = parameters.num_full_subsolvers = len(PROVING_STRATEGIES)
            parameters.subsolvers.extend(PROVING_STRATEGIES)
        with ThreadPoolExecutor(1) as thread:  # the main thread stays free to hear Ctrl-C
            try:
                status = thread.submit(self.solver.solve, self.model).result()
            except KeyboardInterrupt:
                self.solver.stop_search()
                raise
        assert status != cp_model.MODEL_INVALID, self.model.validate()
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return Outcome("proven" if status == cp_model.OPTIMAL else "budget", self._exact_schedule())
        return Outcome("infeasible" if status == cp_model.INFEASIBLE else "unknown")

    def hint(self, schedule: Schedule) -> None:
        slots = self._in_ticks(schedule)
        self.model.add_hint(self.makespan, int(makespan_days(slots)))
        for job, slot in enumerate(slots):
            self.model.add_hint(self.starts[job], int(slot.start_day))
            self.model.add_hint(self.ends[job], int(slot.end_day))
            for option, taken in self.chosen[job].items():
                self.model.add_hint(taken, option == schedule[job].option)

    def keep(self, schedule: Schedule, objective: FleetObjective) -> None:
        """Solutions start from this schedule, and are no worse by `objective`."""
        if objective == "makespan":
            self.model.add(self.makespan <= int(makespan_days(self._in_ticks(schedule))))
        else:
            self.model.add(self.spend <= sum(ceil(slot.option.spend / self.spend_unit) for slot in schedule))
        self.hint(schedule)

    def delay(self, deadlines: dict[int, float]) -> cp_model.IntVar:
        delay = self.model.new_int_var(0, self.horizon, "delay")
        for job, days in deadlines.items():
            self.model.add(self.ends[job] <= self._tick_of(days) + delay)
        return delay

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
        self.model.add(self._work(pool, every_job) <= self.problem.capacities[pool] * self.makespan)
        for days in set(deadlines.values()):
            due = [job for job in deadlines if deadlines[job] <= days]
            self.model.add(self._work(pool, due) <= self.capacities[pool] * self._tick_of(days))

    def _long_jobs_leave_gaps(self, pool: int) -> None:
        """Implied too: the sums of work again, with lengths weighed by Fekete and Schepers' dual feasible functions."""
        whole, gpus, every_job = self.horizon, self.capacities[pool], range(len(self.chosen))
        for most in range(1, MOST_IN_A_ROW + 1):  # a GPU runs at most so many jobs that each take over 1 / (most + 1)
            parts = self._work(pool, every_job, lambda ticks, most=most: max((most + 1) * ticks - 1, 0) // whole)
            self.model.add(parts <= most * gpus)
        for short in (
            int(share * whole) for share in SHORT_SHARES
        ):  # only short jobs fit beside one that leaves so little
            work = self._work(
                pool, every_job, lambda ticks, short=short: whole if ticks > whole - short else ticks * (ticks >= short)
            )
            self.model.add(work <= whole * gpus)

    def _work(self, pool: int, jobs: Sequence[int], weighed: Callable[..., int] = int) -> cp_model.LinearExprT:
        """GPUs times ticks."""
        return sum(
            option.num_gpus * weighed(self._ticks(option)) * taken
            for job in jobs
            for option, taken in self.chosen[job].items()
            if option.pool == pool
        )

    def _ticks(self, option: Option) -> int:
        return floor(option.days / self.tick_days) if self._is_relaxed else max(ceil(option.days / self.tick_days), 1)

    def _in_ticks(self, schedule: Schedule) -> Schedule:
        """Its days count ticks."""
        options = [[slot.option._replace(days=self._ticks(slot.option))] for slot in schedule]
        turns = sorted(range(len(schedule)), key=lambda job: schedule[job].start_day)
        return in_turn(replace(self.problem, options=options), turns, lambda job, slot: ())

    def _tick_of(self, day: float) -> int:
        return min(floor(day / self.tick_days), self.horizon)

    def _exact_schedule(self) -> Schedule:
        """In the order of the solver's starts, at exact lengths. No job then starts later, unless it was relaxed."""
        options = [[option for option in chosen if self.solver.value(chosen[option])] for chosen in self.chosen]
        capacities = [self.solver.value(capacity) for capacity in self.capacities]
        turns = sorted(range(len(options)), key=lambda job: self.solver.value(self.starts[job]))
        return in_turn(replace(self.problem, options=options, capacities=capacities), turns, lambda job, slot: ())
