"""What other splits could gain: all of them are tried where they are few, and bounded by CP-SAT where they are many."""

from collections.abc import Callable, Hashable
from math import comb, inf

import numpy as np

from .certify import contenders, least_step_s
from .cut import Cut
from .cutting import Cutting
from .frontier import Frontier, Goal

FEW_LAYERS = 16
FEW_SPLITS = 2000
MOST_SPLITS_TRIED = 1000  # in a whole search
MODEL_COST = 8  # splits that take as long to try as one layout's model to solve
SOUGHT_GAP = 0.029
MOST_SOLVES = 120  # for the certificate
SAME = 1 - 1e-9
SLOWEST = 100  # times the bound, where there is no time to beat


class Sharpener:
    def __init__(self, frontier: Frontier, layers: int, out_of_time: Callable[[], bool]):
        self._frontier, self._out_of_time = frontier, out_of_time
        self._effort, self._tried = MOST_SPLITS_TRIED * (layers <= FEW_LAYERS), set[int]()
        self._solves, self._row_floors_s = MOST_SOLVES, dict[Hashable, float]()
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
        frontier, enough, least = self._frontier, best * (1 - SOUGHT_GAP), best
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
            elif floor < enough:
                floor = max(floor, frontier.value_at(number, self._certified_s(number, min(enough, least))))
            least = min(least, floor)
        return least

    def _certified_s(self, number: int, enough: float) -> float:
        """Where even the quickest recipe of the row is slow enough, one proof serves all of its recipes."""
        frontier, (key, unhindered) = self._frontier, self._frontier.unhindered(number)
        enough_s, cutting = frontier.step_s_at(number, enough), frontier.cutting(number)
        if key not in self._row_floors_s:
            assert cutting.levelled
            split = cutting.with_split(tuple(cutting.levelled.sizes.tolist()), unhindered.start.recompute_layers)
            hopeful = min(unhindered.step_s(split), unhindered.step_s(unhindered.start)) >= enough_s
            self._row_floors_s[key] = self._solved_s(unhindered, enough_s, False) if hopeful else 0.0
        if (floor_s := self._row_floors_s[key]) >= enough_s * SAME:
            return floor_s
        # A roomy leaf stands for its leaner recipes too, so its bound must not lean on its memory.
        return max(floor_s, self._solved_s(cutting, enough_s, not frontier.is_roomy(number)))

    def _solved_s(self, cutting: Cutting, enough_s: float, minds_memory: bool) -> float:
        self._solves -= 1
        return 0.0 if self._solves < 0 or self._out_of_time() else least_step_s(cutting, enough_s, minds_memory)

    def _exhaust(self, number: int, cutting: Cutting, to_beat_s: float) -> None:
        frontier, best = self._frontier, self._frontier.cuts.get(number, Cut(inf, cutting.start, inf, False))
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
