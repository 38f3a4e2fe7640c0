"""Feasible layouts with their bounds and features, and their simulations, each run once."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.values import Objective
from ...models.costs.bound import lower_bound
from ...models.costs.step import LayoutPrices, StepCosts
from ...models.estimates.reliability import workload_goodput
from ...models.layout.axes import Mesh
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from .solve import Feasible
from .space import Space

# Each is a share of the bound, or lies between 0 and 1, and stands for time that the bound cannot see.
FEATURES = ("imbalance", "sends", "sync", "idle", "interleaving", "split_backward", "bubble", "squeeze", "overflow")


def objective_value(objective: Objective, workload: Workload, step_s: np.ndarray, num_gpus: np.ndarray) -> np.ndarray:
    """Proportional to what the objective minimises, and increasing in the step time."""
    step_s = step_s / workload.batch_scale
    if workload.reliability:
        goodput = {count: workload_goodput(workload, count)[1] for count in set(num_gpus.tolist())}
        step_s = step_s / np.array([goodput[count] for count in num_gpus.tolist()])
    if objective == "time":
        return step_s
    num_gpus = num_gpus + workload.arrangement.idle_gpus
    if objective == "cost":
        return step_s * num_gpus * checked_price(workload)
    return step_s * num_gpus * (step_s if objective == "balanced" else 1)


def peak_step_s(workload: Workload, num_gpus: np.ndarray) -> np.ndarray:
    """The model's FLOPs at the datasheet's peak, which no layout beats."""
    train, gpu = workload.train, workload.gpu
    peak_tflops = max(gpu.peak_tflops(train.precision) or 0, gpu.bf16_tflops)
    return workload.step_flops / (peak_tflops * 1e12) / num_gpus


def least_value(space: Space) -> float:
    """A bound on the objective that needs no layout."""
    counts, workload = np.array(space.num_gpus), space.workload
    values = objective_value(space.settings.objective, workload, peak_step_s(workload, counts), counts)
    return float(values.min(initial=np.inf))


def checked_price(workload: Workload) -> float:
    if workload.price_per_gpu_hour is None:
        problem = f"the objective `cost` needs a price for {workload.gpu.name}"
        raise InputError(problem, field="cluster.price_per_gpu_hour", fix="Give one, or use the objective gpu_hours.")
    return workload.price_per_gpu_hour


def mesh_of(workload: Workload, pp: int, degrees: Mesh[int] | Layout) -> Hashable:
    """What makes two plans different enough to both be listed."""
    return workload.gpu.name, degrees.dp, degrees.tp, pp, degrees.cp, degrees.ep


class Batch(NamedTuple):
    """The feasible layouts of one pipeline."""

    costs: StepCosts
    bounds: np.ndarray  # on the objective
    features: np.ndarray
    peak_bytes: np.ndarray


def bounded(prices: LayoutPrices, feasible: Feasible, objective: Objective) -> Batch:
    pipeline = feasible.pipeline
    costs = StepCosts(prices, pipeline, feasible.layouts)
    bound = lower_bound(costs)
    features = {
        "imbalance": 1 - bound.mean_busy_s / bound.busy_s,
        "sends": bound.send_s / bound.step_s,
        "sync": bound.sync_s / bound.step_s,
        "idle": 1 - bound.busy_s / bound.step_s,
        "interleaving": np.full_like(bound.step_s, 1 - 1 / pipeline.slots_per_stage),
        "split_backward": np.full_like(bound.step_s, pipeline.schedule.splits_backward),
    }
    bounds = objective_value(objective, costs.workload, bound.step_s, costs.stage_gpus * pipeline.pp)
    table = np.column_stack([features.get(name, np.zeros_like(bounds)) for name in FEATURES])
    return Batch(costs, bounds, table, feasible.peak_bytes)


class Candidates:
    """All of a search's feasible layouts, numbered in a fixed order that also breaks ties."""

    def __init__(self, batches: list[Batch], objective: Objective):
        self.objective = objective
        self.bounds = np.concatenate([batch.bounds for batch in batches])
        self.features = np.concatenate([batch.features for batch in batches])
        self.peak_bytes = np.concatenate([batch.peak_bytes for batch in batches])
        self.simulated: dict[int, float] = {}
        self._costs = [batch.costs for batch in batches]
        self._starts = np.cumsum([0, *(len(batch.bounds) for batch in batches)])

    @cached_property
    def gpu_types(self) -> np.ndarray:
        """A number for each candidate's."""
        names = [costs.workload.gpu.name for costs in self._costs]
        return np.repeat([names.index(name) for name in names], np.diff(self._starts))

    @cached_property
    def meshes(self) -> np.ndarray:
        """A number for each candidate's."""
        numbers: dict[Hashable, int] = {}
        keys = (
            mesh_of(costs.workload, costs.pipeline.pp, axes.mesh) for costs in self._costs for axes in costs.layouts
        )
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def value(self, number: int) -> float:
        """The objective, by the timeline."""
        if number not in self.simulated:
            costs, index = self._locate(number)
            step_s, num_gpus = costs.simulate(index)[0], costs.stage_gpus[index : index + 1] * costs.pipeline.pp
            self.simulated[number] = float(
                objective_value(self.objective, costs.workload, np.array([step_s]), num_gpus)[0]
            )
        return self.simulated[number]

    def rank(self, number: int) -> tuple[float, int]:
        return self.value(number), number

    def layout(self, number: int) -> tuple[Workload, Layout]:
        costs, index = self._locate(number)
        return costs.workload, costs.workload.layout(costs.pipeline, costs.layouts[index])

    def _locate(self, number: int) -> tuple[StepCosts, int]:
        batch = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self._costs[batch], number - int(self._starts[batch])
