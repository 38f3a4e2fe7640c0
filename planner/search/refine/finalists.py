"""The ranking of the refined search: its proof, the places that meshes leave, and what another split could gain."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from ....models.costs.step import layout_costs
from ....models.jobs.job import Job
from ....models.jobs.results import Trial
from ....models.layout.layout import Layout
from ....models.pipeline.shape import Pipeline
from ....models.workload.workload import Workload
from ..best_first import ALWAYS_FILLED, Progress
from ..candidates import least_value
from ..rerank import best_weights, tune_order, work_order
from ..space import Space
from .frontier import HOPE, Frontier, Goal
from .grid import grids_of
from .leaves import ANY_SPLIT
from .moves import polished
from .sharpen import Sharpener

MOST_POLISHED = 10


class Entry(NamedTuple):
    value: float  # of the objective
    workload: Workload
    layout: Layout
    origin: Layout | None = None  # the balanced layout, if this one is refined

    @property
    def step_s(self) -> float:
        return layout_costs(self.workload, self.layout).simulate(0)[0]


class Ranking(NamedTuple):
    entries: list[Entry]  # best first
    gap: float | None = None  # None if proven
    feasible: int = 0
    simulated: int = 0
    trials: Sequence[Trial] = ()
    best_by_gpu: Sequence[Entry] = ()
    least: float | None = None  # the objective is no less under any split
    warnings: Sequence[str] = ()


class Leaves:
    """Some of a frontier's, numbered anew, as the rerank sees them."""

    def __init__(self, frontier: Frontier, numbers: np.ndarray):
        self.numbers, self.frontier = numbers, frontier
        self.bounds, self.features = frontier.bounds[numbers], frontier.features[numbers]
        self.meshes = frontier.meshes[numbers]

    def value(self, number: int) -> float:
        return self.frontier.value(int(self.numbers[number]))


class Refiner:
    """With a `seed`, Optuna tunes the `weights` further on this search's own leaves."""

    def __init__(
        self,
        job: Job,
        spaces: Sequence[Space],
        weights: Mapping[str, float],
        seed: int | None,
        out_of_time: Callable[[], bool],
        report: Progress,
    ):
        self._weights, self._seed, self._out_of_time, self._report = weights, seed, out_of_time, report
        self._settings, self._grids = job.search, grids_of(job, spaces, out_of_time, report)
        self.frontier, self.trials = Frontier(self._grids), list[Trial]()
        self._layouts: dict[tuple[int, Pipeline], Layout] = {}
        self._sharpener, self._cut_short = Sharpener(self.frontier, job.model.num_layers, out_of_time), False

    def ranking(self, certified: bool = True) -> Ranking:
        frontier, settings = self.frontier, self._settings
        meshes = np.arange(len(frontier.gpu_of_mesh))
        goal = Goal(settings.top, meshes) if settings.distinct else Goal(settings.top, None, every_mode=True)
        listed = self._unlike(goal, [])
        if not (listed or self._cut_short):
            listed = self._last_resort(goal)
        while certified and self._sharpener.exhaust_small(goal):
            listed = self._unlike(goal, [])
        if settings.distinct and listed:
            listed += self._seconds(listed)
        gap = self._gap(listed) if self._cut_short or not all(grid.complete for grid in self._grids) else None
        for number in listed[:MOST_POLISHED]:
            if certified and not (self._out_of_time() or self._sharpener.is_exhausted(number)):
                better = polished(frontier.cutting(number), frontier.cuts[number])
                if self._layout(number, better.split) not in map(self._layout, listed):
                    frontier.settle(number, better)
        listed.sort(key=lambda number: (frontier.values[number], frontier.place(number)))
        types = np.unique(frontier.gpu_of_mesh, return_inverse=True)[1]
        others = self._unlike(Goal(types.max() + 1, types), []) if types.any() else []
        least = self._least(frontier.values[listed[0]]) if listed and certified else None
        feasible, simulated = (
            int(np.count_nonzero(frontier.values != inf)),
            sum(frontier.values[n] != inf for n in frontier.tried),
        )
        entries, by_gpu = ([self._entry(number) for number in numbers] for numbers in (listed, others))
        return Ranking(entries, gap, feasible, simulated, self.trials, by_gpu, least)

    def prove(self, goal: Goal) -> list[int]:
        """The goal's winners. Once time is out, only leaves that are already there fill the first places."""
        frontier, places = self.frontier, min(goal.top, ALWAYS_FILLED)
        while True:
            priced = frontier.sweep(goal, self._stops)
            numbers = frontier.open_leaves(goal, HOPE)
            if not (priced or len(numbers)):
                return frontier.winners(goal)
            for done, number in enumerate(self._in_order(numbers)):
                self._report("simulate", done, len(numbers))
                if self._stops() and (len(frontier.winners(goal)) >= places or done >= 2 * places):
                    break
                for step in (frontier.try_out, frontier.value):
                    if frontier.bounds[number] <= frontier.ceilings(goal, HOPE)[frontier.meshes[number]]:
                        step(number)
            if self._cut_short:
                return frontier.winners(goal)

    def _stops(self) -> bool:
        """Asked only where work is left."""
        self._report("bound", len(self.frontier.cuts), len(self.frontier.bounds))
        self._cut_short = self._cut_short or self._out_of_time()
        return self._cut_short

    def _in_order(self, numbers: np.ndarray) -> list[int]:
        leaves = Leaves(self.frontier, numbers)
        if len(numbers) and self._seed is not None and not self.trials:
            self._report("rerank", 0, 1)
            self.trials = tune_order(leaves, self._weights, self._seed, self._out_of_time)
            self._weights = best_weights(self.trials)
        return numbers[work_order(leaves, self._weights)].tolist()

    def _unlike(self, goal: Goal, listed: list[int]) -> list[int]:
        """The goal's winners, less those whose layout is a listed or a better leaf's, as where a switch is idle."""
        while True:
            winners, firsts = self.prove(goal), dict[tuple[object, ...], int]()
            twins = [n for n in (*listed, *winners) if firsts.setdefault(self._identity(n), n) != n]
            if not twins:
                return winners
            goal = goal._replace(without=[*goal.without, *twins])

    def _last_resort(self, goal: Goal) -> list[int]:
        """No levelled split fits, so CP-SAT is asked about every leaf that some split might fit."""
        frontier = self.frontier
        while frontier.sweep_any_split(np.full(len(frontier.gpu_of_mesh), inf), self._stops) and not self._cut_short:
            pass
        frontier.bounds = np.where(np.isinf(frontier.bounds), frontier.floors, frontier.bounds)
        return self._unlike(goal, [])

    def _seconds(self, firsts: list[int]) -> list[int]:
        """Where the meshes run out: layouts that are slower but smaller, and last of all those that are neither."""
        frontier, listed, passed = self.frontier, list(firsts), list[int]()
        sizes, peaks = np.zeros((2, len(frontier.gpu_of_mesh)))
        found = firsts
        while found and self._has_places(listed):
            for number in found:
                sizes[frontier.meshes[number]] = frontier.sizes[number]
                if number in listed:
                    peaks[frontier.meshes[number]] = frontier.cuts[number].peak_bytes
            found = self._unlike(Goal(1, None, sizes, [*listed, *passed], every_mode=True), listed)
            for number in found:
                (listed if frontier.cuts[number].peak_bytes < peaks[frontier.meshes[number]] else passed).append(number)
        if self._has_places(listed):
            places = self._settings.top - len(listed)
            listed += self._unlike(Goal(places, None, None, list(listed), every_mode=True), listed)
        return listed[len(firsts) :]

    def _has_places(self, listed: list[int]) -> bool:
        return len(listed) < self._settings.top and not (len(listed) >= ALWAYS_FILLED and self._stops())

    def _gap(self, listed: list[int]) -> float:
        waiting = self.frontier.bounds[np.isnan(self.frontier.values)].min(initial=inf)
        last = self.frontier.values[listed].max(initial=0.0)
        return max(1 - min(waiting, self._least_unseen()) / last, 0.0) if listed else 0.0

    def _least(self, best: float) -> float:
        return min(self._sharpener.least(best), self._least_unseen(), best)

    def _least_unseen(self) -> float:
        unfinished = (grid.space for grid in self._grids if not grid.complete)
        return min([self.frontier.least_unseen(ANY_SPLIT), *map(least_value, unfinished)])

    def _identity(self, number: int) -> tuple[object, ...]:
        workload = self.frontier.cutting(number).workload
        return workload.gpu.name, workload.train.global_batch_size, self._layout(number)

    def _layout(self, number: int, split: Pipeline | None = None) -> Layout:
        cutting, split = self.frontier.cutting(number), split or self.frontier.cuts[number].split
        if (number, split) not in self._layouts:
            self._layouts[number, split] = cutting.workload.layout(split, cutting.axes)
        return self._layouts[number, split]

    def _entry(self, number: int) -> Entry:
        cutting, layout = self.frontier.cutting(number), self._layout(number)
        balanced = self._layout(number, cutting.start)
        return Entry(self.frontier.value(number), cutting.workload, layout, None if balanced == layout else balanced)
