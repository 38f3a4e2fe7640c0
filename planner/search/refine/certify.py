"""Which splits of one layout could beat a given time?

A linear program proposes the split that the chains known so far like best, and that split's longest chain joins them,
until the two agree. Where fractions of layers then promise too much, it branches on whole ones.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from itertools import count
from math import ceil, floor, inf

import numpy as np
from ortools.sat.python import cp_model

from ....models.pipeline.shape import Pipeline
from .cutting import Cutting
from .fractional import Fractional, Ranges
from .paths import Chain, Chains
from .split import SplitModel, split_solver

TIME_UNITS = 10**6  # in the time to beat
WORK_LIMIT = 1.0
MOST_ROUNDS = 60  # of proposals, before any branching
MOST_BRANCH_ROUNDS = 4
CLOSE = 1.001
WHOLE = 1e-6


class Certifier:
    """Remembers the chains that decided a bound, since they serve other layouts of the same pipeline."""

    def __init__(self, out_of_time: Callable[[], bool]):
        self._out_of_time = out_of_time  # a bound that is cut short still holds
        self._known = defaultdict[Hashable, dict[bytes, Chain]](dict)
        self.proposals = 0  # so far

    def least_step_s(self, cutting: Cutting, enough_s: float, minds_memory: bool, most_branches: int) -> float:
        """A lower bound on the step under any split, which need not rise past `enough_s`."""
        chains = Chains(cutting, with_copies=minds_memory)
        program, order = self._program(cutting, chains, minds_memory), count()
        least_s, counts = self._agreed(program, chains, {}, enough_s, cutting.counts_of(cutting.start))
        branches: list[tuple[float, int, Ranges, np.ndarray | None]] = [(least_s, next(order), {}, counts)]
        for _ in range(most_branches):
            least_s, _, ranges, counts = branches[0]
            if least_s >= enough_s or counts is None or self._out_of_time():
                break
            if not (halves := _halves(program, ranges, counts)):
                break
            heappop(branches)
            for half in halves:
                half_s, own = self._agreed(program, chains, half, enough_s, None)
                heappush(branches, (max(half_s, least_s), next(order), half, own))
        return min(max(branches[0][0], cutting.least_s), enough_s)

    def contenders(
        self, cutting: Cutting, to_beat_s: float, minds_memory: bool, most: int
    ) -> tuple[list[Pipeline], bool]:
        """Up to `most` of the splits that could beat the time, and whether there are no others. CP-SAT lists them."""
        if self.least_step_s(cutting, to_beat_s, minds_memory, 0) >= to_beat_s:
            return [], True
        chains, scale = Chains(cutting, with_copies=minds_memory), TIME_UNITS / to_beat_s
        split, solver = SplitModel(cutting, every_split=True), split_solver(WORK_LIMIT)
        if minds_memory:
            split.limit_memory()
        for layer_s, fixed_s in map(chains.length, self._first_chains(chains)):
            split.model.add(split.total(scale * layer_s) + floor(scale * fixed_s) <= TIME_UNITS)
        decisions = [count for count in (*split.sizes, *split.recomputed) if not isinstance(count, int)]
        split.model.add_decision_strategy(decisions, cp_model.CHOOSE_FIRST, cp_model.SELECT_MIN_VALUE)
        collector, parameters = _Collector(split, most), solver.parameters
        parameters.enumerate_all_solutions, parameters.search_branching = True, cp_model.FIXED_SEARCH
        parameters.cp_model_presolve, parameters.linearization_level = False, 0
        status = solver.solve(split.model, collector)
        return list(collector.splits.values()), status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)

    def _first_chains(self, chains: Chains) -> list[Chain]:
        return [*chains.of_stages(), *(self._known[chains.key].values() if chains.follows_schedule else ())]

    def _program(self, cutting: Cutting, chains: Chains, minds_memory: bool) -> Fractional:
        program = Fractional(cutting, chains, minds_memory)
        for chain in self._first_chains(chains):
            program.add(chain)
        return program

    def _agreed(
        self, program: Fractional, chains: Chains, ranges: Ranges, enough_s: float, start: np.ndarray | None
    ) -> tuple[float, np.ndarray | None]:
        """The program's bound and counts, once the chains of its proposals have little more to tell it."""
        best_s, best, binding = inf, start, []
        for _ in range(MOST_BRANCH_ROUNDS if ranges else MOST_ROUNDS):
            self.proposals += 1
            least_s, counts = program.solve(ranges)
            if counts is None or not chains.follows_schedule:
                break
            binding = [] if ranges else program.binding()
            if least_s >= enough_s or self._out_of_time():
                break
            # Proposals swing between extremes. Chains from near the best split so far calm them.
            for point in [counts, *(() if best is None else (best + share * (counts - best) for share in (0.5, 0.15)))]:
                step_s, chain = chains.longest(point)
                program.add(chain)
                if step_s < best_s and (point is counts or best is not start):
                    best_s, best = step_s, point
            if best_s <= least_s * CLOSE:
                break
        self._known[chains.key].update((chain.tobytes(), chain) for chain in binding)
        return least_s, counts


def _halves(program: Fractional, ranges: Ranges, counts: np.ndarray) -> list[Ranges]:
    """Either side of a sum that is not whole: of the first tier that has any, the furthest from whole."""
    sums = np.tensordot(program.sums, counts)
    parts, tiers = np.abs(sums - np.rint(sums)), np.repeat(np.arange(len(program.tiers)), program.tiers)
    number = int(np.where(parts > WHOLE, tiers - parts, inf).argmin())
    if parts[number] <= WHOLE:
        return []
    least, most = ranges.get(number, (-inf, inf))
    return [{**ranges, number: half} for half in ((least, floor(sums[number])), (ceil(sums[number]), most))]


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self, model: SplitModel, most: int):
        super().__init__()
        self._model, self._most, self.splits = model, most, dict[object, Pipeline]()

    def on_solution_callback(self) -> None:
        split = self._model.split_in(self)
        self.splits[split.stage_layers, split.recompute_layers] = split
        if len(self.splits) >= self._most:
            self.stop_search()
