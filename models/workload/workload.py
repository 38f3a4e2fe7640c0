"""One model, trained one way, on one kind of GPU: everything about an estimate but the layout."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, wraps
from math import log, sqrt
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..architecture.blocks import Block
from ..architecture.counts import TRAINING_FLOPS_PER_FORWARD_FLOP, forward_flops_per_token
from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, Value
from ..base.values import CURRENT_YEAR, ScheduleName
from ..frameworks import FRAMEWORKS
from ..frameworks.base import Framework
from ..frameworks.features import Features, Situation, Stack
from ..frameworks.rules import Candidate, Rule, common_rules
from ..frameworks.state import State
from ..graph.build import block_graph
from ..graph.ops import BlockGraph, Style
from ..graph.retention import Retention, keep_everything, keep_input
from ..hardware.gpu import Gpu
from ..hardware.table import CostTable, builtin_table
from ..jobs.job import Job, Reliability, Software, Train
from ..layout.axes import FULL_RECOMPUTE, SELECTIVE_RECOMPUTE, Axes
from ..layout.layout import Layout
from ..layout.placement import Placement, place
from ..pipeline.shape import Pipeline, balanced_split
from .constants import DEFAULT_CONSTANTS, Constants

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
EXPANDABLE_SEGMENTS_YEAR = 2024
MOST_SHARED_RESULTS = 1000
OLDEST_YEAR = 2021  # older software is taken to be no slower than the oldest that the constants were fitted on


def per_workload(
    function: Callable[Concatenate["Workload", Arguments], Result],
) -> Callable[Concatenate["Workload", Arguments], Result]:
    """Memoise a function of a workload and hashable values. It must not read the constants, the batch or the price."""

    @wraps(function)
    def memoised(workload: "Workload", *arguments: Any) -> Result:
        key = (function, arguments)
        if (result := workload.memo.get(key)) is None:
            result = workload.memo.setdefault(key, function(workload, *arguments))  # type: ignore[call-arg]
        return result

    return memoised  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Workload:
    model: Architecture
    gpu: Gpu
    train: Train
    software: Software  # with the framework's practice filled in
    table: CostTable
    price_per_gpu_hour: float | None = None
    reliability: Reliability | None = None
    constants: Constants = DEFAULT_CONSTANTS
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def with_constants(self, constants: Constants) -> "Workload":
        other = replace(self, constants=constants)
        object.__setattr__(other, "memo", self.memo)
        return other

    @cached_property
    def framework(self) -> Framework:
        return FRAMEWORKS[self.software.framework]

    @cached_property
    def style(self) -> Style:
        return self.framework.style_on(self.framework.style(self.software, self.train.precision), self.model, self.gpu)

    @property
    def age_years(self) -> int:
        return CURRENT_YEAR - min(max(self.software.year, OLDEST_YEAR), CURRENT_YEAR)

    @property
    def expandable_segments(self) -> bool:
        return self.software.year >= EXPANDABLE_SEGMENTS_YEAR

    @property
    def fragmentation(self) -> float:
        return self.constants.fragmentation if self.expandable_segments else self.constants.early_fragmentation

    @property
    def mtp_layers(self) -> int:
        return self.model.mtp_layers if self.framework.trains_mtp else 0

    @property
    def step_flops(self) -> float:
        """Causal model FLOPs, forward and backward."""
        per_token = TRAINING_FLOPS_PER_FORWARD_FLOP * forward_flops_per_token(self.model, self.train.seq_len)
        return per_token * (self.train.global_batch_size * self.train.seq_len)

    @per_workload
    def graph(self, block: Block) -> BlockGraph:
        return block_graph(self.model, self.style, self.train.seq_len, block)

    @per_workload
    def retention(self, block: Block, recompute: int) -> Retention:
        graph = self.graph(block)
        if block.is_layer and recompute == FULL_RECOMPUTE:
            return keep_input(graph)
        if block.is_layer and recompute == SELECTIVE_RECOMPUTE:
            return self.framework.selective(graph, self.model, self.software)
        return keep_everything(graph)

    @per_workload
    def state(self, zero: int, pipelined: bool) -> State:
        return self.framework.state(zero, self.train.precision, pipelined)

    @per_workload
    def pipeline(
        self,
        schedule: ScheduleName,
        pp: int,
        vpp: int,
        stage_layers: tuple[int, ...] | None,
        recompute_layers: tuple[int, ...] | None,
    ) -> Pipeline:
        stage_layers = stage_layers or balanced_split(self.model.num_layers, pp * vpp)
        return Pipeline(self.model, self.mtp_layers, schedule, pp, vpp, stage_layers, recompute_layers or (0,) * pp)

    def pipeline_of(self, layout: Layout) -> Pipeline:
        return self.pipeline(layout.schedule, layout.pp, layout.vpp, layout.stage_layers, layout.recompute_layers)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        wanted = self.software.ep_overlap and self.framework.overlaps_experts(pipeline, fully_recomputed)
        return self.model.experts is not None and bool(wanted or pipeline.schedule.pairs_passes)

    def situations(self, pipeline: Pipeline, layouts: Sequence[Axes], placed: Sequence[Placement]) -> list[Situation]:
        pairs = [self.overlaps_experts(pipeline, full) for full in (False, True)]
        some_layers, batch, situations = any(pipeline.recompute_layers), self.train.global_batch_size, []
        for axes, at in zip(layouts, placed, strict=True):
            full = axes.recompute == FULL_RECOMPUTE
            paired = pairs[full] and axes.micro_batches(batch) > 1
            situations.append(Situation(*at[1:5], axes.sequence_parallel, axes.zero >= 2, full or some_layers, paired))
        return situations

    @per_workload
    def features(self, situation: Situation) -> Features:
        return self.framework.features(Stack(self.model, self.gpu, self.software, self.style), situation)

    def features_of(self, pipeline: Pipeline, axes: Axes) -> Features:
        return self.features(*self.situations(pipeline, [axes], [place(axes, pipeline.pp, self.gpu.gpus_per_node)]))

    def expert_load(self, ep: int) -> float:
        """The busiest rank's expert rows over the mean. With real routing, the fewer experts a rank has and the
        more ranks there are, the further its load strays: the expected maximum of ep sums of like variables."""
        experts = self.model.experts
        if experts is None or self.software.routing != "dropless":
            return 1.0
        ranks = min(1 << ep.bit_length() - 1, experts.count)
        return 1 + self.constants.dropless_imbalance * sqrt(2 * log(ranks) * ranks / experts.count)

    def expert_load_percent(self, math: Arithmetic, ep: Value) -> Value:
        percent = 100
        if self.model.experts and self.software.routing == "dropless":
            for ranks in (2**power for power in range(1, self.model.experts.count.bit_length())):
                percent = math.where(ep >= ranks, round(100 * self.expert_load(ranks)), percent)
        return percent

    def candidate(self, math: Arithmetic, pipeline: Pipeline, axes: Axes) -> Candidate:
        return Candidate(math, self.model, self.gpu, self.train, self.software, pipeline, axes)

    def rules(self, math: Arithmetic, pipeline: Pipeline, axes: Axes) -> Iterator[Rule]:
        """Every launch rule that applies."""
        framework, candidate = self.framework, self.candidate(math, pipeline, axes)
        yield from common_rules(candidate)
        offered = pipeline.schedule_name in framework.schedules
        yield Rule("schedule_exists", offered, f"{framework.name} has no {pipeline.schedule_name} schedule")
        if "selective" not in framework.recompute_modes:
            needs = f"{framework.name} has no selective recompute"
            yield Rule("recompute_exists", axes.recompute != SELECTIVE_RECOMPUTE, needs)
        if not framework.has_sequence_parallel:
            needs = f"{framework.name} has no sequence parallelism"
            yield Rule("sequence_parallel_exists", axes.sequence_parallel == 0, needs)
        yield from framework.rules(candidate)


def workload_of(job: Job, gpu_index: int = 0, table: CostTable | None = None) -> Workload:
    gpu, framework = job.cluster.gpus[gpu_index], FRAMEWORKS[job.software.framework]
    practice = framework.practice(job.software.year)
    unset = {name: value for name, value in practice._asdict().items() if getattr(job.software, name) is None}
    return Workload(
        job.model,
        gpu,
        job.train,
        framework.settled(job.software.model_copy(update=unset), job.model, gpu, job.train.precision),
        table or builtin_table(gpu),
        job.cluster.prices_per_gpu_hour[gpu_index],
        job.reliability,
    )


def shared_workload(job: Job, table: CostTable | None = None) -> Workload:
    """As `workload_of`, but jobs that differ only in layout, batch or price reuse what the earlier ones worked out."""
    workload = workload_of(job, 0, table)
    train = workload.train
    memos = _recent_memos(
        workload.model, workload.gpu, workload.software, train.seq_len, train.precision, workload.table
    )
    if not memos or len(memos[0]) > MOST_SHARED_RESULTS:
        memos[:] = [workload.memo]
    object.__setattr__(workload, "memo", memos[0])
    return workload


@lru_cache(maxsize=32)
def _recent_memos(*key: Hashable) -> list[dict[Hashable, Any]]:
    return []
