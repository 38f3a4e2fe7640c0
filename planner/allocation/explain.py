"""Why a fleet cannot meet its demands, and what would do, in words and as the fields of an `Allocation`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...models.base.limits import MAX_GPUS
from ...models.jobs.fleet import Clash, Fleet
from . import clashes, solver
from .clashes import Demand
from .menu import Menu
from .problem import Problem
from .sizes import Cell, cells_if_grown

GROWTHS = (2, 16)  # the second needs more searches, so it is tried only if the first will not do
LEAST_SECONDS = 5.0  # for each question to the solver
REMEDY_SHARE = 0.25  # of the time budget, for each remedy


def explain_infeasible(menu: Menu, cells: Sequence[Cell], problem: Problem) -> dict[str, Any]:
    fleet = menu.fleet
    seconds = max(fleet.time_budget_s * REMEDY_SHARE, LEAST_SECONDS)
    days, cost, gpus = dict[int, float](), None, dict[int, int]()
    if homeless := [job for job, options in enumerate(problem.options) if not options]:
        found = [Clash(demand="fit", job=fleet.jobs[job].name) for job in homeless]
        reasons = [reason for job in homeless for reason in _why_nowhere(menu, cells, job)]
    else:
        demands = clashes.clashing(problem, max(fleet.time_budget_s, LEAST_SECONDS))
        found = [_clash(fleet, demand) for demand in demands]
        together = "This demand cannot be met" if len(found) == 1 else "These demands cannot be met together"
        reasons = [f"{together}: {'; '.join(map(_demand_text, found))}."]
        days, cost = clashes.more_days(problem, demands, seconds), clashes.more_cost(problem, seconds)
    if [clash.demand for clash in found] != ["max_cost"]:
        gpus = _more_gpus(menu, cells, seconds)
    more_gpus = {fleet.pools[pool].name: more for pool, more in sorted(gpus.items())}
    more_days = {fleet.jobs[job].name: more for job, more in days.items()}
    return {
        "reasons": (*reasons, *_remedy_texts(fleet, more_gpus, more_days, cost)),
        "clashes": tuple(found),
        "more_gpus": more_gpus,
        "more_days": more_days,
        "more_cost": cost,
    }


def _more_gpus(menu: Menu, cells: Sequence[Cell], seconds: float) -> dict[int, int]:
    """By pool, each grown alone, by whole scale-up domains."""
    fleet, more = menu.fleet, dict[int, int]()
    for growth in GROWTHS:
        limits = {
            index: min(growth * pool.num_gpus, MAX_GPUS) for index, pool in enumerate(fleet.pools) if index not in more
        }
        grown = {pool: list(cells_if_grown(fleet, pool, most)) for pool, most in limits.items()}
        menu.search([cell for each in grown.values() for cell in each])
        for index, most in limits.items():
            problem = menu.problem([*(cell for cell in cells if cell.pool != index), *grown[index]])
            if all(problem.options):
                pool, capacities = fleet.pools[index], list(problem.capacities)
                capacities[index], step = most, min(pool.gpu.gpus_per_node, pool.num_gpus)
                if fewest := solver.fewest_gpus(replace(problem, capacities=capacities), index, step, seconds):
                    more[index] = max(fewest - pool.num_gpus, 1)
    return more


def _why_nowhere(menu: Menu, cells: Sequence[Cell], job: int) -> Iterator[str]:
    """For each pool, what kept the largest size from fitting."""
    entry = menu.fleet.jobs[job]
    yield f"{entry.name} fits in no pool."
    for index, pool in enumerate(menu.fleet.pools):
        if tried := [cell for cell in cells if (cell.job, cell.pool) == (job, index)]:
            yield f"{entry.name} in {pool.name}: {' '.join(menu.found[max(tried)].reasons)}"
        elif pool.name in entry.pools and not pool.gpu.peak_tflops(entry.job.train.precision):
            yield f"{entry.name} in {pool.name}: this GPU has no {entry.job.train.precision} matmuls."
        elif pool.name in entry.pools:
            yield f"{entry.name} in {pool.name}: it asks for {min(entry.num_gpus):,} GPUs, of {pool.num_gpus:,}."


def _clash(fleet: Fleet, demand: Demand) -> Clash:
    if demand.job is None:
        return Clash(demand="max_cost", value=fleet.max_cost)
    entry = fleet.jobs[demand.job]
    if demand.earlier is None:
        return Clash(demand="deadline_days", job=entry.name, value=entry.deadline_days)
    return Clash(demand="after", job=entry.name, value=fleet.jobs[demand.earlier].name)


def _demand_text(clash: Clash) -> str:
    if clash.demand == "after":
        return f"{clash.job} starts after {clash.value}"
    return f"{clash.job} ends by day {clash.value:,.10g}" if clash.job else f"all cost {clash.value:,.10g} at most"


def _remedy_texts(fleet: Fleet, gpus: dict[str, int], days: dict[str, float], cost: float | None) -> Iterator[str]:
    for pool in fleet.pools:
        if more := gpus.get(pool.name):
            yield f"{more:,} more GPUs in {pool.name} would do: {pool.num_gpus + more:,} in all."
    if days:
        yield f"More days would do: {', and '.join(f'{more:,.10g} for {job}' for job, more in days.items())}."
    if cost and fleet.max_cost:
        yield f"A max_cost of {fleet.max_cost + cost:,.10g} would do: {cost:,.10g} more."
    if not (gpus or days or cost):
        yield f"No single remedy was found among more days, more money and a pool up to {GROWTHS[-1]} times as large."
