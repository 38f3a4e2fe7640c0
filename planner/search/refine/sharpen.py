"""What other splits could gain: all of them are tried where they are few, and bounded by CP-SAT where they are many."""

from collections.abc import Callable
from math import comb, inf

import numpy as np

from .certify import Certifier
from .cut import Cut
from .cutting import Cutting
from .frontier import Frontier, Goal

FEW_LAYERS = 16
FEW_SPLITS = 2000
MOST_SPLITS_TRIED = 1000  # in a whole search
MODEL_COST = 8  # splits that take as long to try as one layout's model to solve
SOUGHT_GAP = 0.029
MOST_PROPOSALS = 6000  # of the certificate's linear programs, in a whole search
MOST_BRANCHES = 300  # for one layout
SLOWEST = 100  # times the bound, where there is no time to beat


class Sharpener:
    def __init__(self, frontier: Frontier, layers: int, out_of_time: Callable[[], bool]):
        self._frontier, self._out_of_time, self._certifier = frontier, out_of_time, Certifier(out_of_time)
        self._effort, self._tried = MOST_SPLITS_TRIED * (layers <= FEW_LAYERS), set[int]()
        self._floors: dict[int, float] = {}  # of the leaves whose every split is accounted for

    def is_exhausted(self, number: int) -> bool:
        return number in self._floors

    def exhaust_small(self, goal: Goal) -> bool:
        """Gives each leaf that could win its very best split, the most promising first. Tells whether it tried any."""
        frontier, before = self._frontier, len(self._tried)
        if self._effort <= 0:
            return False
        frontier.sweep_any_split(frontier.ceilings(goal), self._out_of_time)
        numbers = np.flatnonzero(frontier.floors <= frontier.ceilings(goal)[frontier.meshes]).tolist()
        for number in sorted(set(numbers) - self._tried, key=lambda n: (frontier.floors[n], frontier.place(n))):
            if self._effort <= 0 or self._out_of_time():
                break
            ceiling, cutting = frontier.ceilings(goal)[frontier.meshes[number]], frontier.cutting(number)
            if frontier.floors[number] <= ceiling and _is_small(cutting):
                to_beat_s = frontier.step_s_at(number, np.fmin(ceiling, frontier.values[number]))
                self._exhaust(number, cutting, min(to_beat_s, SLOWEST * cutting.least_s))
        return len(self._tried) > before

    def least(self, best: float) -> float:
        """A bound on the objective of every leaf under any split. The lowest are raised, while that lifts it."""
        frontier, least, seen = self._frontier, best, set[int]()
        while True:
            enough = min(best * (1 - SOUGHT_GAP), least)
            frontier.sweep_any_split(np.full(len(frontier.gpu_of_mesh), enough), self._out_of_time)
            if not (numbers := set(np.flatnonzero(frontier.floors < least).tolist()) - seen):
                return least
            seen |= numbers
            for number in sorted(numbers, key=lambda n: (frontier.floors[n], frontier.place(n))):
                if frontier.floors[number] < least:
                    least = min(least, self._floor(number, min(enough, least)))

    def _floor(self, number: int, enough: float) -> float:
        frontier, floor = self._frontier, float(self._frontier.floors[number])
        if number in self._floors:
            return self._floors[number]
        if (cutting := frontier.cutting(number)).footprint is None:
            return float(frontier.values[number]) if number in frontier.cuts else floor
        if floor >= enough or self._certifier.proposals > MOST_PROPOSALS or self._out_of_time():
            return floor
        # A roomy leaf stands for its leaner recipes too, unless its bound has to lean on its memory.
        enough_s, least_step_s = frontier.step_s_at(number, enough), self._certifier.least_step_s
        if not frontier.is_roomy(number) or least_step_s(cutting, enough_s, False, 0) < enough_s:
            frontier.release(number)
            enough_s = least_step_s(cutting, enough_s, True, MOST_BRANCHES)
        return frontier.value_at(number, enough_s)

    def _exhaust(self, number: int, cutting: Cutting, to_beat_s: float) -> None:
        frontier, best = self._frontier, self._frontier.cuts.get(number, Cut(inf, cutting.start, inf, False))
        roomy = frontier.is_roomy(number)
        splits, complete = self._certifier.contenders(cutting, to_beat_s, not roomy, self._effort)
        self._effort -= MODEL_COST + len(splits)
        self._tried.add(number)
        for step_s, split in sorted(((cutting.step_s(split), split) for split in splits), key=lambda pair: pair[0]):
            if step_s >= best.step_s:
                break
            if cutting.is_offered(split):
                if (peak_bytes := cutting.peak_bytes(split)) <= cutting.limit_bytes:
                    best = Cut(step_s, split, peak_bytes, roomy)
                    break
                roomy = False
        if best.step_s < inf:
            frontier.settle(number, best._replace(roomy=roomy))
            frontier.bounds[number] = frontier.floors[number]
        elif not roomy:
            frontier.release(number)
        if complete:
            self._floors[number] = frontier.value_at(number, min(best.step_s, to_beat_s))


def _is_small(cutting: Cutting) -> bool:
    layers, chunks = cutting.workload.model.num_layers, len(cutting.start.stage_layers)
    return cutting.footprint is not None and comb(layers + 1, chunks - 1) <= FEW_SPLITS
