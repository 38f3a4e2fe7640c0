"""A linear program over one layout's splits, in which slots may hold fractions of layers."""

from collections import deque
from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np
from ortools.linear_solver import pywraplp

from ....models.base.values import GIB
from .cutting import Cutting
from .paths import Chain, Chains
from .recipes import Recomputing

TOLERANCE = 1 - 1e-6  # of the solver
SETTINGS = "use_preprocessing: false, use_dual_simplex: true, max_number_of_iterations: 5000"
KEPT_CHAINS = 100  # beyond one for each count
RECENT_SOLUTIONS = 32

Ranges = Mapping[int, tuple[float, float]]  # by the number of a sum in `Fractional.sums`


class Fractional:
    """It minimises the longest of the chains that it has been given. Counts of layers are by slot and piece."""

    def __init__(self, cutting: Cutting, chains: Chains, minds_memory: bool):
        probe, most = cutting.probe, cutting.most_layers()
        self._chains, self._free, self._most = chains, most > 0, most[most > 0].tolist()
        self._recent = deque[np.ndarray](maxlen=RECENT_SOLUTIONS)  # counts, and last the step's time
        limits: list[tuple[np.ndarray, float, float]] = []

        slots, every = np.eye(len(most))[..., None], np.ones(most.shape[1])
        stages = slots.reshape(probe.pp, -1, len(most), 1).sum(axis=1)
        kinds = np.array([[piece.block == kind for piece in probe.layer_pieces] for kind in probe.kinds])
        recomputed = np.array([piece.recomputed for piece in probe.layer_pieces])
        for of_kind, count in zip(kinds, probe.kinds.values(), strict=True):
            for route in probe.routes:
                limits.append((slots[route].sum(axis=0) * of_kind, count, count))
        for slot, chunk in enumerate(probe.chunk_of_slot):
            if pinned := cutting.space.pins.stage_layers:
                limits.append((slots[slot] * every, pinned[chunk], pinned[chunk]))
            if probe.inner_slots[slot]:
                needed = recomputed if cutting.recipe.recomputing is Recomputing.ALIKE else every
                limits.append((slots[slot] * needed, 1, inf))
        if minds_memory and cutting.footprint:
            each_gib = cutting.layer_bytes(cutting.footprint.held) / GIB
            for stage in range(probe.pp):
                limits.append((stages[stage] * each_gib, -inf, cutting.room_bytes(stage, probe.kinds) / GIB))
        self._limits = limits
        self._start_anew()

        # Sums of counts that are whole in any real split. Those of stages decide the most, so they come first.
        pieces = np.unique([every, *kinds, recomputed], axis=0)[::-1]
        self.tiers = [len(places) for places in (stages, slots) for _ in pieces]
        self.sums = np.concatenate([places * each for places in (stages, slots) for each in pieces])

    def add(self, chain: Chain) -> None:
        if (key := chain.tobytes()) not in self._chain_rows:
            layer_s, fixed_s = self._chains.length(chain)
            self._chain_rows[key] = chain, (row := self._row(layer_s, -inf, -fixed_s))
            row.SetCoefficient(self._step, -1)

    def solve(self, ranges: Ranges) -> tuple[float, np.ndarray | None]:
        """There are no counts if nothing fits, or if the solver fails."""
        if self._recent and len(self._chain_rows) > 2 * (kept := KEPT_CHAINS + len(self._most)):
            self._keep_longest(kept)
        for number in ranges.keys() - self._sum_rows.keys():
            self._sum_rows[number] = self._row(self.sums[number], -inf, inf)
        for number, row in self._sum_rows.items():
            row.SetBounds(*ranges.get(number, (-inf, inf)))
        if (status := self._solver.Solve()) != pywraplp.Solver.OPTIMAL:
            return inf if status == pywraplp.Solver.INFEASIBLE else 0.0, None
        counts = np.zeros(self._free.shape)
        counts[self._free] = [count.solution_value() for count in self._counts]
        self._recent.append(np.append(counts, step_s := self._step.solution_value()))
        return step_s * TOLERANCE, counts

    def binding(self) -> list[Chain]:
        """The chains that decided the last solution."""
        return [chain for chain, row in self._chain_rows.values() if row.dual_value()]

    def _start_anew(self) -> None:
        self._solver = pywraplp.Solver.CreateSolver("GLOP")
        self._solver.SetSolverSpecificParametersAsString(SETTINGS)
        self._step = self._solver.NumVar(0, inf, "step_s")
        self._counts = [self._solver.NumVar(0, count, "") for count in self._most]
        self._chain_rows: dict[bytes, tuple[Chain, Any]] = {}
        self._sum_rows: dict[int, Any] = {}
        self._solver.Minimize(self._step)
        for limit in self._limits:
            self._row(*limit)

    def _keep_longest(self, kept: int) -> None:
        """Those nearest to deciding a recent solution. Thousands slow the solver, and fewer still give a bound."""
        chains, recent = [chain for chain, _ in self._chain_rows.values()], np.array(self._recent)
        layer_s, fixed_s = map(np.array, zip(*map(self._chains.length, chains), strict=True))
        slack_s = recent[:, -1] - layer_s.reshape(len(chains), -1) @ recent[:, :-1].T - fixed_s[:, None]
        self._start_anew()
        for index in np.argsort(slack_s.min(axis=1), kind="stable")[:kept].tolist():
            self.add(chains[index])

    def _row(self, factors: np.ndarray, least: float, most: float) -> Any:
        row = self._solver.Constraint(least, most)
        for count, factor in zip(self._counts, factors[self._free].tolist(), strict=True):
            if factor:
                row.SetCoefficient(count, float(factor))
        return row
