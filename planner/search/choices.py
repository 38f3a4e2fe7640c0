"""The variants of a workload that a search tries: the settings that the job left unset and that keep its numerics.

Each framework's `Menu` sorts them into three kinds, so that few variants are needed:

- What costs no memory is picked for each layout, inside `features`, and needs no variant.
- Rivals, of which any may be the quickest, are the roots. Each is tried only on the meshes where it can win.
- What only saves memory hangs below a root as a tree, so a search descends only as far as it must.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ...models.base.arithmetic import ARRAYS, Arithmetic, N
from ...models.frameworks.menu import Menu, Option
from ...models.jobs.job import Job
from ...models.layout.axes import AXIS_NAMES, Axes, RecomputeMode, named_axes
from ...models.layout.rule import Rule
from ...models.layout.savings import Offload
from ...models.pipeline.shape import Pipeline
from ...models.workload.workload import Workload, launch_rules


@dataclass(frozen=True, eq=False)
class Variant:
    """At equal axes, nothing below a variant is quicker than it is without recompute, or leaner than `leanest`."""

    job: Job
    plain: Workload  # the job's own
    menu: Menu
    rivals: tuple[Option, ...]
    rungs: tuple[int, ...]  # one for each of the menu's ladders

    @cached_property
    def keys(self) -> dict[str, Any]:
        return _merged((*self.rivals, *self._steps))

    @property
    def offloads(self) -> bool:
        return "offload" in self.keys

    @cached_property
    def workload(self) -> Workload:
        return _with_keys(self.job, self.plain, self.keys, self.menu.per_layout)

    def scope(self, math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]) -> Iterator[Rule[N]]:
        """The meshes on which this variant's root can be the best."""
        return self._rules(self.rivals, math, pipeline, axes)

    def ties(self, math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]) -> Iterator[Rule[N]]:
        """Elsewhere it is another variant's twin, or never better than one."""
        yield from self._rules((*self.rivals, *self._steps), math, pipeline, axes)
        if "recompute_modules" in self.keys:
            needs = "modules are named only for selective recompute"
            yield Rule("modules_are_selective", axes.micro.recompute == RecomputeMode.selective, needs)
        if self.keys.get("ep_overlap") is False and not self.plain.framework.overlaps_experts(pipeline, False):
            yield Rule("overlap_is_a_choice", False, "this pipeline never overlaps its experts")

    @cached_property
    def leaner(self) -> tuple["Variant", ...]:
        """Ladders are descended in order, so one path leads to each combination of rungs."""
        return tuple(
            replace(self, rungs=(*self.rungs[:index], self.rungs[index] + 1, *self.rungs[index + 1 :]))
            for index in range(self._last_descended, len(self.rungs))
            if self.rungs[index] + 1 < len(self.menu.ladders[index])
        )

    @cached_property
    def leanest(self) -> Workload:
        first = self._last_descended
        rungs = (*self.rungs[:first], *(len(ladder) - 1 for ladder in self.menu.ladders[first:]))
        return self.workload if rungs == self.rungs else replace(self, rungs=rungs).workload

    def leanest_by_offload(self) -> list[Workload]:
        """Of a root, one for each way to offload: a host may lack the room, and a layout the right to launch."""
        ends = [
            range(len(ladder)) if any("offload" in option.keys for option in ladder) else [len(ladder) - 1]
            for ladder in self.menu.ladders
        ]
        ends = [sorted({rungs[0], rungs[-1]}, reverse=True) for rungs in ends]
        return [replace(self, rungs=rungs).workload for rungs in product(*ends)]

    def walk(self) -> Iterator["Variant"]:
        yield self
        for child in self.leaner:
            yield from child.walk()

    @property
    def _steps(self) -> list[Option]:
        return [ladder[rung] for ladder, rung in zip(self.menu.ladders, self.rungs, strict=True)]

    @property
    def _last_descended(self) -> int:
        return max((index for index, rung in enumerate(self.rungs) if rung), default=0)

    def _rules(
        self, options: Iterable[Option], math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]
    ) -> Iterator[Rule[N]]:
        for keys, where in options:
            if where:
                holds = where(self.plain.candidate(math, pipeline, axes))
                yield Rule(f"{'_'.join(keys)}_can_win", holds, f"another choice of {', '.join(keys)} is as good")


def variants_of(job: Job, workload: Workload) -> list[Variant]:
    """The roots. The first has every mesh in its scope."""
    menu = _open_menu(job, workload)
    return [Variant(job, workload, menu, rivals, (0,) * len(menu.ladders)) for rivals in product(*menu.rivals)]


def covered(job: Job) -> tuple[str, ...]:
    """The keys of `layout` that a search of this job chooses, on any of its GPUs."""
    from ...models.inputs.workloads import workload_of

    keys: list[str] = []
    for index in range(len(job.cluster.gpus)):
        menu = _open_menu(job, workload_of(job, index))
        keys += menu.per_layout
        keys += (key for options in (*menu.rivals, *menu.ladders) for option in options for key in option.keys)
    return tuple(dict.fromkeys(keys))


def _open_menu(job: Job, workload: Workload) -> Menu:
    """The framework's, less what the job states and what could launch in no layout."""
    menu, stated = workload.framework.menu(job, workload.stack, workload.gpu), _stated(job, workload)
    refused = always_broken(workload)

    def left(lists: tuple[list[Option], ...]) -> tuple[list[Option], ...]:
        unstated = (options for options in lists if all(stated.isdisjoint(option.keys) for option in options))
        launchable = (
            [
                option
                for option in options
                if not option.keys or always_broken(_with_keys(job, workload, option.keys, ())) <= refused
            ]
            for options in unstated
        )
        return tuple(options for options in launchable if any(option.keys for option in options))

    return Menu(tuple(key for key in menu.per_layout if key not in stated), left(menu.rivals), left(menu.ladders))


def _stated(job: Job, workload: Workload) -> set[str]:
    pins, stated = job.layout, set(workload.stack.stated)
    if pins.recompute_modules or (pins.recompute and "selective" not in pins.recompute):
        stated.add("recompute_modules")
    if pins.offload is not None:
        stated.add("offload")
    if pins.cp == (1,):
        stated.add("cp_kind")
    return stated


def always_broken(workload: Workload) -> set[str]:
    """A rule that reads no axis gives a plain truth, where any other gives an array."""
    axes: Axes[np.ndarray] = named_axes({name: np.ones(1, dtype=np.int64) for name in AXIS_NAMES})
    pipeline = workload.setup.pipeline("1f1b", 1, 1, None, None)
    return {rule.name for rule in launch_rules(ARRAYS, workload, pipeline, axes) if rule.holds is False}


def _merged(options: Iterable[Option]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for option in options:
        for key, value in option.keys.items():
            if isinstance(value, Offload) and key in keys:
                value = keys[key].model_copy(update=value.model_dump(exclude_defaults=True))
            keys[key] = value
    return keys


def _with_keys(job: Job, plain: Workload, keys: dict[str, Any], per_layout: tuple[str, ...]) -> Workload:
    stack = plain.framework.stack(job.model_copy(update={"layout": job.layout.model_copy(update=keys)}), plain.gpu)
    stack = stack._replace(searched=frozenset(keys), per_layout=frozenset(per_layout).difference(keys))
    return replace(plain, setup=plain.setup.variant(stack))
