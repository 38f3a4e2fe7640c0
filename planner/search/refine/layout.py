"""The best variant of one layout. CP-SAT proposes; the launch rules, the exact memory terms and the timeline judge."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

from ....models.base.arithmetic import SCALARS
from ....models.costs.step import LayoutPrices, StepCosts
from ....models.layout.axes import Axes, RecomputeMode
from ....models.pipeline.shape import Pipeline
from ..solve import host_rules
from ..space import Space
from .moves import moves
from .slopes import MemorySlopes, piece_seconds, stage_peak_bytes
from .split import Recomputing, SplitModel

MOST_PROPOSALS = 6  # for one variant: each that is over the limit makes the memory constraints more exact
MOST_MOVES_TRIED = 40
LEAST_GAIN = 0.001  # worth an uneven layout


class Variant(NamedTuple):
    step_s: float
    pipeline: Pipeline
    axes: Axes[int]


class Refiner:
    """For one GPU type. Layouts that differ only in `recompute` share their variants, so it remembers them."""

    def __init__(self, space: Space):
        self.space, self._prices = space, LayoutPrices(space.workload)
        self._known: dict[tuple[object, ...], list[Variant]] = {}

    def variants(self, pipeline: Pipeline, axes: Axes[int]) -> list[Variant]:
        """Those that launch and fit, fastest first. With some whole layers recomputed, the rest may keep more."""
        variants, modes = [], self.space.domains(pipeline.pp)["recompute"]
        for mode in modes:
            if mode <= axes.micro.recompute:
                lighter = axes._replace(micro=axes.micro._replace(recompute=mode))
                key = (pipeline.schedule_name, pipeline.pp, pipeline.vpp, lighter)
                if key not in self._known:
                    self._known[key] = list(self._variants(pipeline, lighter))
                variants += self._known[key]
        if RecomputeMode.full in modes and not self.space.pins.recompute_layers:  # which says the same more plainly
            variants = [each for each in variants if each.pipeline.recompute_layers != _every_layer(each.pipeline)]
        return sorted(variants, key=lambda variant: variant.step_s)

    def polished(self, variant: Variant) -> Variant:
        """The solver weighs each stage's work, but not how its chunks wait for each other. So move single layers,
        while the timeline shows a gain."""
        if self.space.pins.stage_layers:
            return variant
        workload, axes = self.space.workload, variant.axes
        untried = self._moves(variant)
        for _ in range(MOST_MOVES_TRIED):
            if (moved := next(untried, None)) is None:
                break
            trial = self.simulated(moved, axes)
            faster = trial.step_s < variant.step_s * (1 - LEAST_GAIN)
            if faster and max(stage_peak_bytes(workload, moved, axes)) <= self.space.memory_limit_bytes:
                variant, untried = trial, self._moves(trial)
        return variant

    def _moves(self, variant: Variant) -> Iterator[Pipeline]:
        _, split, axes = variant
        for giver, taker in moves(split, piece_seconds(self._prices, split, axes)):
            sizes = list(split.stage_layers)
            sizes[giver] -= 1
            sizes[taker] += 1
            moved = replace(split, stage_layers=tuple(sizes))
            valid = min(sizes) >= 0 and all(moved.layers_of(s) >= n for s, n in enumerate(split.recompute_layers))
            if valid and self._launches(moved, axes):
                yield moved

    def simulated(self, split: Pipeline, axes: Axes[int]) -> Variant:
        return Variant(StepCosts(self._prices, split, [axes]).simulate(0)[0], split, axes)

    def _variants(self, start: Pipeline, axes: Axes[int]) -> Iterator[Variant]:
        for recomputing, priced in self._ways_to_recompute(start, axes):
            model = SplitModel(start, self.space.pins, recomputing, piece_seconds(self._prices, priced, axes))
            micro_batches = axes.micro_batches(self.space.workload.train.global_batch_size)
            model.minimise_step(micro_batches)
            if (split := self._fitting_split(model, start, axes)) and self._launches(split, axes):
                yield self.simulated(split, axes)
                if self._has_room_for_a_layer(split, axes):  # memory does not bind, so recomputing cannot help
                    return

    def _fitting_split(self, model: SplitModel, start: Pipeline, axes: Axes[int]) -> Pipeline | None:
        workload, limit = self.space.workload, self.space.memory_limit_bytes
        split: Pipeline | None = start
        for _ in range(MOST_PROPOSALS + 1):
            if split is None:
                break
            peaks = stage_peak_bytes(workload, split, axes)
            if split is not start and max(peaks) <= limit:
                return split
            slopes = MemorySlopes(workload, split, axes)
            for stage, peak in enumerate(peaks):
                if split is start or peak > limit:
                    model.limit_memory(split, slopes.of(stage), limit - peak)
            split = model.solve()
        return None

    def _ways_to_recompute(self, start: Pipeline, axes: Axes[int]) -> Iterator[tuple[Recomputing, Pipeline]]:
        """Each with a pipeline to price by. The launch rules are asked what the framework offers."""
        pinned = self.space.pins.recompute_layers
        if not any(pinned or ()):
            yield Recomputing.NONE, start  # apart, since recomputing any layer may cost the experts' overlap
            if pinned or axes.micro.recompute == RecomputeMode.full:
                return
        fullest = max(range(start.pp), key=start.layers_of)
        one_layer = replace(start, recompute_layers=tuple(int(stage == fullest) for stage in range(start.pp)))
        every_layer = replace(start, recompute_layers=_every_layer(start))
        if self._launches(one_layer, axes):
            yield Recomputing.FREE, one_layer
        elif self._launches(every_layer, axes):
            yield Recomputing.ALIKE, every_layer

    def _has_room_for_a_layer(self, split: Pipeline, axes: Axes[int]) -> bool:
        """On every stage."""
        workload = self.space.workload
        slopes = MemorySlopes(workload, split, axes)
        return all(
            peak + max(max(slot.values()) for slot in slopes.of(stage).values()) <= self.space.memory_limit_bytes
            for stage, peak in enumerate(stage_peak_bytes(workload, split, axes))
        )

    def _launches(self, pipeline: Pipeline, axes: Axes[int]) -> bool:
        """And what it offloads fits its hosts."""
        if not all(rule.holds for rule in self.space.rules(SCALARS, pipeline, axes)):
            return False
        return all(rule.holds for rule in host_rules(self.space, pipeline, cast("Axes[Any]", axes)))


def _every_layer(pipeline: Pipeline) -> tuple[int, ...]:
    return tuple(map(pipeline.layers_of, range(pipeline.pp)))
