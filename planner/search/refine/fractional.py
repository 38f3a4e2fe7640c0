"""A linear program over one layout's splits, in which slots may hold fractions of layers."""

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

Ranges = Mapping[int, tuple[float, float]]  # by the number of a sum in `Fractional.sums`


class Fractional:
    """It minimises the longest of the chains that it has been given. Counts of layers are by slot and piece."""

    def __init__(self, cutting: Cutting, chains: Chains, minds_memory: bool):
        probe, most = cutting.probe, cutting.most_layers()
        self._chains, self._solver = chains, pywraplp.Solver.CreateSolver("GLOP")
        self._solver.SetSolverSpecificParametersAsString(SETTINGS)
        self._free, self._step = most > 0, self._solver.NumVar(0, inf, "step_s")
        self._counts = [self._solver.NumVar(0, count, "") for count in most[self._free].tolist()]
        self._chain_rows: dict[bytes, tuple[Chain, Any]] = {}
        self._sum_rows: dict[int, Any] = {}
        self._solver.Minimize(self._step)

        slots, every = np.eye(len(most))[..., None], np.ones(most.shape[1])
        stages = slots.reshape(probe.pp, -1, len(most), 1).sum(axis=1)
        kinds = np.array([[piece.block == kind for piece in probe.layer_pieces] for kind in probe.kinds])
        recomputed = np.array([piece.recomputed for piece in probe.layer_pieces])
        for of_kind, count in zip(kinds, probe.kinds.values(), strict=True):
            for route in probe.routes:
                self._row(slots[route].sum(axis=0) * of_kind, count, count)
        for slot, chunk in enumerate(probe.chunk_of_slot):
            if pinned := cutting.space.pins.stage_layers:
                self._row(slots[slot] * every, pinned[chunk], pinned[chunk])
            if probe.inner_slots[slot]:
                self._row(
                    slots[slot] * (recomputed if cutting.recipe.recomputing is Recomputing.ALIKE else every), 1, inf
                )
        if minds_memory and cutting.footprint:
            each_gib = cutting.layer_bytes(cutting.footprint.held) / GIB
            for stage in range(probe.pp):
                self._row(stages[stage] * each_gib, -inf, cutting.room_bytes(stage, probe.kinds) / GIB)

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
        for number in ranges.keys() - self._sum_rows.keys():
            self._sum_rows[number] = self._row(self.sums[number], -inf, inf)
        for number, row in self._sum_rows.items():
            row.SetBounds(*ranges.get(number, (-inf, inf)))
        if (status := self._solver.Solve()) != pywraplp.Solver.OPTIMAL:
            return inf if status == pywraplp.Solver.INFEASIBLE else 0.0, None
        counts = np.zeros(self._free.shape)
        counts[self._free] = [count.solution_value() for count in self._counts]
        return self._step.solution_value() * TOLERANCE, counts

    def binding(self) -> list[Chain]:
        """The chains that decided the last solution."""
        return [chain for chain, row in self._chain_rows.values() if row.dual_value()]

    def _row(self, factors: np.ndarray, least: float, most: float) -> Any:
        row = self._solver.Constraint(least, most)
        for count, factor in zip(self._counts, factors[self._free].tolist(), strict=True):
            if factor:
                row.SetCoefficient(count, float(factor))
        return row
