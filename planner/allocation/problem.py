"""The scheduling problem in plain numbers, and schedules built one job at a time. Jobs and pools are indices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Option(NamedTuple):
    """One way to run a job."""

    pool: int
    num_gpus: int
    days: float
    spend: float  # its cost; GPU-hours in a fleet that is not all priced


class Slot(NamedTuple):
    option: Option
    start_day: float

    @property
    def end_day(self) -> float:
        return self.start_day + self.option.days


Schedule = list[Slot]  # by job


@dataclass(frozen=True)
class Problem:
    capacities: Sequence[int]  # GPUs, by pool
    options: Sequence[Sequence[Option]]  # by job
    deadlines: dict[int, float] = field(default_factory=dict)
    order: Sequence[tuple[int, int]] = ()  # the earlier job, then the later
    max_spend: float | None = None

    def earlier_than(self, job: int) -> list[int]:
        return [earlier for earlier, later in self.order if later == job]

    def late_jobs(self, schedule: Schedule) -> list[int]:
        return [job for job, days in self.deadlines.items() if schedule[job].end_day > days]

    def is_met_by(self, schedule: Schedule) -> bool:
        """Of a schedule that keeps capacity and order."""
        return not self.late_jobs(schedule) and (self.max_spend is None or spend(schedule) <= self.max_spend)


def makespan_days(schedule: Schedule) -> float:
    return max(slot.end_day for slot in schedule)


def spend(schedule: Schedule) -> float:
    return sum(slot.option.spend for slot in schedule)


def worthwhile(options: Iterable[Option]) -> list[Option]:
    """Without those for which fewer GPUs of the same pool are as fast."""
    kept: list[Option] = []
    for option in sorted(options):
        if not kept or kept[-1].pool != option.pool or option.days < kept[-1].days:
            kept.append(option)
    return kept


def first_come(problem: Problem) -> Schedule:
    """In the file's order, each job takes whatever ends it soonest, gaps included. It heeds only capacity and order."""
    return in_turn(problem, range(len(problem.options)), lambda job, slot: (slot.end_day, slot.option.spend))


def in_turn(problem: Problem, turns: Iterable[int], badness: Callable[[int, Slot], tuple[float, ...]]) -> Schedule:
    """Each job takes its least bad option, as early as it can start. One that waits for another goes once that has."""
    placed: dict[int, Slot] = {}
    waiting, earlier = list(turns), [problem.earlier_than(job) for job in range(len(problem.options))]
    while waiting:
        job = next(job for job in waiting if all(other in placed for other in earlier[job]))
        ready_day = max((placed[other].end_day for other in earlier[job]), default=0.0)
        slots = [
            Slot(option, _earliest_start(option, ready_day, problem.capacities[option.pool], placed.values()))
            for option in problem.options[job]
        ]
        placed[job] = min(zip((badness(job, slot) for slot in slots), slots, strict=True))[1]
        waiting.remove(job)
    return [placed[job] for job in sorted(placed)]


def _earliest_start(option: Option, ready_day: float, capacity: int, placed: Iterable[Slot]) -> float:
    changes = sorted(
        change
        for slot in placed
        if slot.option.pool == option.pool
        for change in ((slot.start_day, slot.option.num_gpus), (slot.end_day, -slot.option.num_gpus))
    )
    start_day, busy = ready_day, 0
    for day, gpus in changes:
        if busy + option.num_gpus > capacity:  # until this day
            start_day = max(start_day, day)
        elif day >= start_day + option.days:
            break
        busy += gpus
    return start_day
