"""What other splits could gain: all of them are tried where they are few, and bounded by CP-SAT where they are many."""

from collections.abc import Callable
from math import comb

import numpy as np

from .certify import contenders, least_step_s
from .cut import Cut
from .cutting import Cutting
from .frontier import Frontier, Goal

FEW_LAYERS = 16
FEW_SPLITS = 2000
MOST_SPLITS_TRIED = 1000  # in a whole search
MODEL_COST = 8  # splits that take as long to try as one layout's model to solve
SOUGHT_GAP = 0.02
MOST_CERTIFIED = 24
SLOWEST = 100  # times the bound, where there is no time to beat


class Sharpener:
    def __init__(self, frontier: Frontier, out_of_time: Callable[[], bool]):
        self._frontier, self._out_of_time = frontier, out_of_time
        self._effort, self._tried = MOST_SPLITS_TRIED, set[int]()
        self._floors: dict[int, float] = {}  # of the leaves whose every split is accounted for

    def is_exhausted(self, number: int) -> bool:
        return number in self._floors

    def exhaust_small(self, goal: Goal) -> bool:
        """Gives each leaf that could win its very best split, the most promising first. Tells whether it tried any."""
        frontier, before = self._frontier, len(self._tried)
        for number in sorted(frontier.cuts.keys() - self._tried, key=lambda n: (frontier.floors[n], frontier.place(n))):
            if self._effort <= 0 or self._out_of_time():
                break
            if _is_small(cutting := frontier.cutting(number)):
                ceiling = min(frontier.ceilings(goal)[frontier.meshes[number]], frontier.values[number])
                if frontier.floors[number] <= ceiling:
                    self._exhaust(number, cutting, min(frontier.step_s_at(number, ceiling), SLOWEST * cutting.least_s))
        return len(self._tried) > before

    def least(self, best: float) -> float:
        """A bound on the objective of every leaf under any split. The lowest are raised, while that lifts it."""
        frontier, enough, least, certified = self._frontier, best * (1 - SOUGHT_GAP), best, 0
        frontier.sweep_any_split(np.full(len(frontier.gpu_of_mesh), enough), self._out_of_time)
        numbers = np.flatnonzero(frontier.floors < best).tolist()
        for number in sorted(numbers, key=lambda n: (frontier.floors[n], frontier.place(n))):
            floor, cutting = float(frontier.floors[number]), frontier.cutting(number)
            if floor >= least:
                break
            if number in self._floors:
                floor = self._floors[number]
            elif cutting.footprint is None:
                floor = float(frontier.values[number]) if number in frontier.cuts else floor
            elif floor < enough and certified < MOST_CERTIFIED and not self._out_of_time():
                # A roomy leaf stands for its leaner recipes too, so its bound must not lean on its memory.
                enough_s = frontier.step_s_at(number, min(enough, least))
                floor = frontier.value_at(number, least_step_s(cutting, enough_s, not frontier.is_roomy(number)))
                certified += 1
            least = min(least, floor)
        return least

    def _exhaust(self, number: int, cutting: Cutting, to_beat_s: float) -> None:
        frontier, best = self._frontier, self._frontier.cuts[number]
        roomy = frontier.is_roomy(number)
        splits, complete = contenders(cutting, to_beat_s, not roomy, self._effort)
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
        frontier.settle(number, best._replace(roomy=roomy))
        if complete:
            self._floors[number] = frontier.value_at(number, min(best.step_s, to_beat_s))


def _is_small(cutting: Cutting) -> bool:
    layers, chunks = cutting.workload.model.num_layers, len(cutting.start.stage_layers)
    return cutting.footprint is not None and layers <= FEW_LAYERS and comb(layers + 1, chunks - 1) <= FEW_SPLITS
