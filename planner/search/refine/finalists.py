"""Which layouts are refined, and the ranking that results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....models.costs.step import LayoutPrices, layout_costs
from ....models.layout.axes import axes_of
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload
from ..candidates import FEATURES, Candidates, bounded, mesh_of, objective_value
from ..solve import Feasible, feasible_layouts
from ..space import Space
from .layout import LEAST_GAIN, Refiner, Variant

NEAR_MISS = 0.25  # over the memory limit, as a share of it
TIME_FOR_MEMORY = 0.5  # a guess at what freeing memory costs, share for share; it only orders the near misses
HOPEFULS = 12  # beside the finalists: as many layouts that fit, and as many near misses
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
    rescued: int  # near misses that now fit
    out_of_time: bool


class _Start(NamedTuple):
    value: float  # infinite for a near miss
    workload: Workload
    layout: Layout


def refine_finalists(
    spaces: Sequence[Space],
    candidates: Candidates | None,
    finalists: list[int],
    out_of_time: Callable[[], bool],
    report: Callable[[str, int, int], None],
) -> Ranking:
    """Every finalist stays or gives way to a better variant of itself, so no place in the ranking gets worse."""
    settings, refiners = spaces[0].settings, {space.workload: Refiner(space) for space in spaces}
    starts = [_Start(candidates.value(number), *candidates.layout(number)) for number in finalists if candidates]
    if not (starts and out_of_time()):
        hopefuls = [*_hopefuls(candidates, finalists), *_near_misses(spaces, report)]
        cutoff = starts[-1].value if len(starts) == settings.top else np.inf
        starts += [start for promise, start in sorted(hopefuls, key=lambda pair: pair[0]) if promise < cutoff]

    variants: dict[_Start, list[Variant]] = {}
    for done, start in enumerate(starts):
        if done and out_of_time():
            break
        report("refine", done, len(starts))
        pipeline, axes = start.workload.setup.pipeline_of(start.layout), axes_of(start.layout)
        variants[start] = refiners[start.workload].variants(pipeline, axes)

    def entry(start: _Start, variant: Variant) -> Entry:
        step_s, num_gpus = np.array([variant.step_s]), np.array([start.layout.num_gpus])
        value = float(objective_value(settings.objective, start.workload, step_s, num_gpus)[0])
        return Entry(value, start.workload, start.workload.layout(variant.pipeline, variant.axes), start.layout)

    ranked = sorted(_one_each(starts, variants, entry), key=lambda choice: choice[0].value)
    if settings.distinct:  # each mesh's best goes before any mesh's second
        meshes = [mesh_of(chosen.workload, chosen.layout.pp, chosen.layout) for chosen, _, _ in ranked]
        ranked = [ranked[at] for at in sorted(range(len(ranked)), key=lambda at: meshes.index(meshes[at]) < at)]
    entries = []
    for place, (chosen, start, variant) in enumerate(ranked[: settings.top]):
        # A hybrid may gain from single moves, though the solver found no better split.
        if (variant or start.workload.model.is_hybrid) and place < MOST_POLISHED and not out_of_time():
            refiner, pipeline = refiners[start.workload], start.workload.setup.pipeline_of(start.layout)
            rough = variant or refiner.simulated(pipeline, axes_of(start.layout))
            chosen = chosen if (polished := refiner.polished(rough)) is rough else entry(start, polished)
        entries.append(chosen)
    rescued = sum(start.value == np.inf for _, start, _ in ranked)
    return Ranking(sorted(entries, key=lambda entry: entry.value), rescued, len(variants) < len(starts))


def _one_each(
    starts: list[_Start], variants: dict[_Start, list[Variant]], entry: Callable[[_Start, Variant], Entry]
) -> Iterator[tuple[Entry, _Start, Variant | None]]:
    """Layouts that differ only in `recompute` share variants. The one that recomputes least has the first claim."""
    taken = set()
    for start in sorted(starts, key=lambda start: axes_of(start.layout).micro.recompute):
        shape = (start.workload, start.layout.schedule, start.layout.pp, start.layout.vpp)
        variant = next((each for each in variants.get(start, ()) if (shape, each.axes) not in taken), None)
        if variant and (refined := entry(start, variant)).value < start.value * (1 - LEAST_GAIN):
            taken.add((shape, variant.axes))
            yield refined, start, variant
        elif start.value < np.inf:
            taken.add((shape, axes_of(start.layout)))
            yield Entry(*start), start, None


def _promises(candidates: Candidates) -> np.ndarray:
    """The bounds, if every stage had the mean one's work."""
    return candidates.bounds * (1 - candidates.features[:, FEATURES.index("imbalance")])


def _hopefuls(candidates: Candidates | None, finalists: list[int]) -> list[tuple[float, _Start]]:
    """Layouts that fit, and that an uneven pipeline may have kept out of the finals."""
    if candidates is None:
        return []
    promises = _promises(candidates)
    promises[finalists] = np.inf
    numbers = np.argsort(promises, kind="stable")[:HOPEFULS].tolist()
    return [(promises[n], _Start(candidates.value(n), *candidates.layout(n))) for n in numbers if n not in finalists]


def _near_misses(spaces: Sequence[Space], report: Callable[[str, int, int], None]) -> list[tuple[float, _Start]]:
    misses = []
    for space in spaces:
        settings, prices = space.settings, LayoutPrices(space.workload)
        roomier = settings.model_copy(update={"max_memory_fraction": settings.max_memory_fraction * (1 + NEAR_MISS)})
        for done, feasible in enumerate(feasible_layouts(replace(space, settings=roomier))):
            report("near misses", done, len(space.pipelines))
            excess = feasible.peak_bytes / space.memory_limit_bytes - 1
            if not len(over := np.flatnonzero(excess > 0)):
                continue
            layouts = Feasible(feasible.pipeline, [feasible.layouts[n] for n in over], feasible.peak_bytes[over])
            candidates = Candidates([bounded(prices, layouts, settings.objective)], settings.objective)
            promises = _promises(candidates) * (1 + TIME_FOR_MEMORY * excess[over])
            numbers = np.argsort(promises, kind="stable")[:HOPEFULS].tolist()
            misses += [(promises[number], _Start(np.inf, *candidates.layout(number))) for number in numbers]
    return sorted(misses, key=lambda pair: pair[0])[:HOPEFULS]
