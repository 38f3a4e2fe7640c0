"""The software switches and ways to recompute that a space leaves open, from the quickest to the leanest."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import product

from ....models.base.arithmetic import SCALARS
from ....models.costs.step import LayoutPrices
from ....models.layout.axes import Axes, Mesh, MicroBatch, RecomputeMode, Sharding
from ....models.pipeline.shape import Pipeline
from ....models.workload.workload import launch_rules
from ..choices import Variant
from ..space import Space


class Recomputing(Enum):
    """Which counts of recomputed layers may be chosen."""

    NONE = "none"
    ALIKE = "one count for every chunk"
    FREE = "one count for each stage"


@dataclass(frozen=True, eq=False)
class Software:
    """A variant, with the space and the prices of its workload."""

    variant: Variant
    plain: Space
    plain_prices: LayoutPrices

    @cached_property
    def space(self) -> Space:
        return replace(self.plain, workload=self.variant.workload)

    @cached_property
    def prices(self) -> LayoutPrices:
        prices = LayoutPrices(self.variant.workload)
        prices.pricer.borrow_from(self.plain_prices.pricer)
        prices.groups, prices.sends = self.plain_prices.groups, self.plain_prices.sends
        return prices


@dataclass(frozen=True, eq=False)
class Recipe:
    """Given the same split, it is never quicker than a parent, apart from the time of offloaded activations."""

    software: Software
    mode: int  # of `recompute`
    recomputing: Recomputing
    parents: list["Recipe"] = field(default_factory=list)

    @property
    def memory_key(self) -> Hashable:
        """Equal for recipes whose layers take the same bytes. The experts' overlap only keeps more in flight."""
        return self.mode, *(item for item in self.software.variant.keys.items() if item[0] != "ep_overlap")

    def recomputes_more_than(self, parent: "Recipe") -> bool:
        own, other = (each.software.variant.keys.get("recompute_modules") for each in (self, parent))
        return (self.mode, self.recomputing, own) != (parent.mode, parent.recomputing, other)

    def differs_only_in_mode(self, parent: "Recipe") -> bool:
        return self.software is parent.software and self.recomputing is parent.recomputing


class Freedom:
    """What the framework's launch rules let a split do. They are asked about a pipeline of two stages."""

    def __init__(self, space: Space):
        self._space, self._layers = space, space.workload.model.num_layers

    @cached_property
    def edges(self) -> list[int]:
        """The numbers of layers that may lie before a cut."""
        return [edge for edge, broken in enumerate(self._broken_by_edge) if not broken & self.split_rules]

    @cached_property
    def split_rules(self) -> set[str]:
        """The names of those that one split breaks and another meets."""
        return set.union(*self._broken_by_edge) - set.intersection(*self._broken_by_edge)

    def ways(self, mode: int) -> list[Recomputing]:
        pinned = self._space.pins.recompute_layers
        if pinned:
            return [Recomputing.FREE if any(pinned) else Recomputing.NONE]
        if mode == RecomputeMode.full or self._layers < 2:
            return [Recomputing.NONE]
        counts = {Recomputing.FREE: (1, 0), Recomputing.ALIKE: (1, 1)}
        plain = self._broken(self._layers // 2, (0, 0), mode)
        open_ways = [way for way, each in counts.items() if self._broken(self._layers // 2, each, mode) <= plain]
        return [Recomputing.NONE, *open_ways[:1]]

    @cached_property
    def _broken_by_edge(self) -> list[set[str]]:
        return [self._broken(edge, (0, 0), RecomputeMode.none) for edge in range(self._layers + 1)]

    def _broken(self, edge: int, recomputed: tuple[int, int], mode: int) -> set[str]:
        setup = self._space.workload.setup
        pipeline = Pipeline(setup.blocks, setup.mtp_layers, "1f1b", 2, 1, (edge, self._layers - edge), recomputed)
        axes: Axes[int] = Axes(Mesh(), Sharding(), MicroBatch(recompute=mode))
        return {rule.name for rule in launch_rules(SCALARS, self._space.workload, pipeline, axes) if not rule.holds}


def recipes_of(space: Space, prices: LayoutPrices, root: Variant, ways: dict[int, list[Recomputing]]) -> list[Recipe]:
    """Each after its parents. `ways` has the space's modes of recompute."""
    ladders = root.menu.ladders
    sets = [{key for option in ladder for key in option.keys} for ladder in ladders]
    modules = next((index for index, keys in enumerate(sets) if "recompute_modules" in keys), None)
    none, recipes = RecomputeMode.none.value, dict[tuple[tuple[int, ...], int, Recomputing], Recipe]()
    # Offload comes last, so that the quicker recipes have set a ceiling by then.
    offloading = [index for index, keys in enumerate(sets) if "offload" in keys]
    every = product(*(range(len(ladder)) for ladder in ladders))
    for rungs in sorted(every, key=lambda rungs: (sum(rungs[index] for index in offloading), sum(rungs))):
        software = Software(replace(root, rungs=rungs) if any(rungs) else root, space, prices)
        named = modules is not None and rungs[modules] > 0
        for mode in sorted(ways):
            for way in ways[mode] if mode == RecomputeMode.selective or not named else ():
                parents = [(rungs, none, way), (rungs, none, Recomputing.NONE), (rungs, mode, Recomputing.NONE)]
                # Recomputed layers may cost CUDA graphs under one switch and not under the next.
                whole = mode == RecomputeMode.full or way is not Recomputing.NONE
                for index, rung in enumerate(rungs):
                    if rung and (index in offloading or index == modules or not whole):
                        above = (*rungs[:index], rung - 1, *rungs[index + 1 :])
                        parents.append((above, none if index == modules and rung == 1 else mode, way))
                known = [recipes[key] for key in dict.fromkeys(parents) if key in recipes]
                recipes[rungs, mode, way] = Recipe(software, mode, way, known)
    return list(recipes.values())
