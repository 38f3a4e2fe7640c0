"""The layouts that a search covers: the values of each axis, and the ties between axes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, isqrt

from ...models.base.arithmetic import Arithmetic, N, Value, ceil_div
from ...models.base.errors import InputError
from ...models.base.values import GIB, Recompute
from ...models.costs.step import MAX_TIMELINE_PASSES
from ...models.jobs.job import LayoutPins, SearchSettings
from ...models.layout.axes import Axes, RecomputeMode
from ...models.layout.rule import Rule
from ...models.layout.schedules import SCHEDULES
from ...models.pipeline.shape import Pipeline
from ...models.workload.resolve import checked_pipeline
from ...models.workload.workload import Workload, launch_rules

MAX_TP = 16
MAX_PP = 64
MIN_TOKENS_PER_CP_RANK = 2048
MAX_VPP = 16
ALWAYS_TRIED_VPP = (2, 4, 8)
MAX_MICRO_BATCH_TOKENS = 32768
MAX_EXPERTS_FOR_ETP = 16
SERVER_GPUS = 8  # larger scale-up domains are still bought by the server or tray


Domains = dict[str, Sequence[int]]  # the values of each axis, and of num_gpus


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    small = [candidate for candidate in range(1, isqrt(number) + 1) if number % candidate == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def odd_factor(number: int) -> int:
    return number // (number & -number)


@dataclass(frozen=True, eq=False)
class Space:
    workload: Workload
    pins: LayoutPins
    settings: SearchSettings
    num_gpus: tuple[int, ...]

    @property
    def memory_limit_bytes(self) -> int:
        return int(self.workload.gpu.memory_gib * GIB * self.settings.max_memory_fraction)

    @cached_property
    def pipelines(self) -> list[Pipeline]:
        """Raises the first pipeline's fault when the pins leave none that can be built."""
        pipelines, faults = [], []
        for pp in self.pins.pp or self._degrees(MAX_PP, odd_factors=self.settings.degrees != "pow2"):
            for schedule in self.pins.schedule or self.workload.framework.schedules:
                if pp == 1 and schedule != "1f1b" and not self.pins.schedule:
                    continue
                fixed = SCHEDULES[schedule].vpp
                for vpp in self.pins.vpp or ((fixed,) if fixed else self._interleavings(pp)):
                    try:
                        pipelines.append(checked_pipeline(self.workload, self.pins, schedule, pp, vpp))
                    except InputError as fault:
                        faults.append(fault)
        if faults and not pipelines:
            raise faults[0]
        return pipelines

    @property
    def has_pipelines(self) -> bool:
        """Pins may suit only some GPU counts."""
        try:
            return bool(self.pipelines)
        except InputError:
            return False

    def can_use(self, count: int) -> bool:
        """The odd factor that dp cannot take from the batch must go to pp, unless other axes may have one."""
        if self.settings.degrees == "any" or self.pins.tp or self.pins.cp:
            return True
        left = odd_factor(count // gcd(count, self.workload.train.global_batch_size))
        return left <= max(self.pins.pp, default=MAX_PP)

    def domains(self, pp: int) -> Domains:
        """An axis that is left with no value means that the pipeline has no layout."""
        workload, pins = self.workload, self.pins
        experts, train, framework = workload.model.experts, workload.train, workload.framework
        odd = self.settings.degrees == "any"
        counts = [count for count in self.num_gpus if count % pp == 0]
        tp = pins.tp or self._degrees(min(MAX_TP, workload.gpu.gpus_per_node), odd)
        cp = pins.cp or self._degrees(max(train.seq_len // MIN_TOKENS_PER_CP_RANK, 1), odd)
        rest = {
            count // (pp * one * other)
            for count in counts
            for one in tp
            for other in cp
            if count % (pp * one * other) == 0
        }
        dp = pins.dp or sorted(value for value in rest if self.settings.degrees != "pow2" or is_power_of_two(value))
        ep = [value for value in self._degrees(experts.count, odd) if experts.count % value == 0] if experts else [1]
        largest = max(MAX_MICRO_BATCH_TOKENS // train.seq_len, 1)
        sizes = [size for size in divisors(train.global_batch_size) if size <= largest]
        splits = (0, 1) if framework.has_sequence_parallel else (0,)
        modes: Sequence[Recompute] = ("selective",) if pins.recompute_modules else framework.recompute_modes
        return {
            "num_gpus": counts,
            "dp": dp,
            "tp": tp,
            "cp": cp,
            "ep": pins.ep or ep,
            "etp": pins.etp or (sorted({1, *tp}) if experts and experts.count <= MAX_EXPERTS_FOR_ETP else [1]),
            "zero": pins.zero or framework.zero_stages,
            "shard_size": pins.shard_size,  # unless pinned, it follows from the other axes
            "sequence_parallel": sorted({0, *map(int, pins.sequence_parallel)}) if pins.sequence_parallel else splits,
            "micro_batch_size": pins.micro_batch_size or sizes,
            "recompute": [RecomputeMode[mode].value for mode in pins.recompute or modes],
        }

    def shard_sizes(self, math: Arithmetic[N], dp: Value[N], tp: Value[N], cp: Value[N]) -> list[Value[N]]:
        """All of dp * cp, then the part of them in one scale-up domain: of 72 GPUs, in all 72 or in 64."""
        domain = self.workload.gpu.gpus_per_node
        return [dp * cp, *(math.maximum(size // tp, 1) for size in sorted({domain, 1 << domain.bit_length() - 1}))]

    def ties(self, math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]) -> Iterator[Rule[N]]:
        """What keeps the axes' values within the space. These are no launch rules: a pin lifts them."""
        pins = self.pins
        if not pins.etp:
            yield Rule(
                "etp_is_1_or_tp", math.any_of(axes.mesh.etp == 1, axes.mesh.etp == axes.mesh.tp), "etp is 1 or tp"
            )
        if not pins.shard_size:
            whole, *parts = self.shard_sizes(math, axes.mesh.dp, axes.mesh.tp, axes.mesh.cp)
            within_domain = math.any_of(*(axes.sharding.shard_size == size for size in parts))
            hybrid = math.all_of(axes.sharding.zero == 3, within_domain, axes.sharding.shard_size > 1)
            yield Rule(
                "shards_all_or_domain", math.any_of(axes.sharding.shard_size == whole, hybrid), "ZeRO shards over all"
            )
        wanted = pins.sequence_parallel or (self.workload.framework.has_sequence_parallel,)
        allowed = [axes.micro.sequence_parallel == math.where(axes.mesh.tp > 1, int(value), 0) for value in wanted]
        yield Rule("sequence_parallel_follows_tp", math.any_of(*allowed), "sequence parallelism is on when tp > 1")

    def rules(self, math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]) -> Iterator[Rule[N]]:
        yield from launch_rules(math, self.workload, pipeline, axes)
        most = MAX_TIMELINE_PASSES // len(pipeline.stage_layers)
        holds = axes.micro_batches(self.workload.train.global_batch_size) <= most
        needs = f"a step may have at most {MAX_TIMELINE_PASSES:,} passes: chunks times micro-batches"
        yield Rule("timeline_limit", holds, needs, holds_at_smaller_micro_batches=False)

    def _degrees(self, most: int, odd_factors: bool) -> list[int]:
        """Unless only powers of two are wanted, those that tile a rack are among them."""
        gpu = self.workload.gpu
        tiles = gpu.has_racks and self.settings.degrees != "pow2"
        rack = (self.workload.arrangement.gpus_per_rack or gpu.gpus_per_node) if tiles else 1
        values = (value for value in self._count_divisors if value <= most)
        return [value for value in values if odd_factors or is_power_of_two(value) or rack % value == 0]

    @cached_property
    def _count_divisors(self) -> Sequence[int]:
        return sorted({divisor for count in self.num_gpus for divisor in divisors(count)})

    def _interleavings(self, pp: int) -> Iterable[int]:
        if self.pins.stage_layers:
            return [len(self.pins.stage_layers) // pp or 1]
        stage_layers = ceil_div(self.workload.model.num_layers, pp)
        return sorted({*ALWAYS_TRIED_VPP, *(value for value in divisors(stage_layers) if 1 < value <= MAX_VPP)})
