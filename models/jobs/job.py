"""A validated job: what to train, on what, and how to search. Its sections take values as a job file writes them."""

from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

from ..architecture.model import Architecture
from ..base import limits
from ..base.fields import ONE_OR_SEVERAL, SEQUENCE, Flag, Section, choice, count, real
from ..base.values import CURRENT_YEAR, FrameworkName, Frozen, Objective, Precision, Recompute, Routing, ScheduleName
from ..hardware.gpu import Gpu

AttentionKernel = Literal["flash", "unfused"]
LossKernel = Literal["native", "te"]
Degrees = Literal["pow2", "any", "auto"]

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float8": "fp8", "float32": "fp32"}
_FRAMEWORKS = {"megatronlm": "megatron", "megatroncore": "megatron"}
_NO_RECOMPUTE = dict.fromkeys(("no", "off", "false"), "none")
_IN_SEQUENCES = "It counts sequences, not tokens: divide by seq_len."

Value = TypeVar("Value")
Several = Annotated[tuple[Value, ...], ONE_OR_SEVERAL, AfterValidator(lambda values: tuple(dict.fromkeys(values)))]
GpuCount = Annotated[int, count(1, limits.MAX_GPUS)]
GpuCounts = Several[GpuCount]
BatchSize = Annotated[int, count(1, limits.MAX_GLOBAL_BATCH_SIZE, fix=_IN_SEQUENCES)]
Price = Annotated[float, real(1e-6, 1e9)]
LayerCounts = Annotated[
    tuple[Annotated[int, count(0, limits.MAX_LAYERS)], ...], SEQUENCE, AfterValidator(lambda counts: counts or None)
]


class Cluster(Frozen):
    gpus: tuple[Gpu, ...]  # with the job's gpus_per_node and scaleout_gbps applied
    num_gpus: tuple[int, ...] = ()  # empty: 8, 16, ... up to search.max_gpus, or what an estimate's layout needs
    prices_per_gpu_hour: tuple[float | None, ...]  # one for each of `gpus`


class Train(Section):
    seq_len: Annotated[int, count(1, limits.MAX_SEQ_LEN)]
    global_batch_size: BatchSize
    total_tokens: Annotated[int, count(1, limits.MAX_TOTAL_TOKENS, binary=False)] | None = None
    precision: Annotated[Precision, choice(Precision, _PRECISIONS)] = "bf16"

    @property
    def total_steps(self) -> int | None:
        return -(-self.total_tokens // (self.seq_len * self.global_batch_size)) if self.total_tokens else None


class Software(Section):
    """None leaves a setting to the framework's tuned practice."""

    framework: Annotated[FrameworkName, choice(FrameworkName, _FRAMEWORKS)] = "megatron"
    year: Annotated[int, count(2017, 2100)] = CURRENT_YEAR
    attention: Annotated[AttentionKernel, choice(AttentionKernel)] = "flash"
    compiled: Flag = False
    tp_overlap: Flag | None = None
    dp_overlap: Flag | None = None
    ep_overlap: Flag | None = None
    fused_loss: Flag | None = None
    loss_kernel: Annotated[LossKernel, choice(LossKernel)] | None = None
    routing: Annotated[Routing, choice(Routing)] = "balanced"


class LayoutPins(Section):
    """The values that each axis may take. An empty one is searched, or takes its default in an estimate."""

    dp: GpuCounts = ()
    tp: GpuCounts = ()
    pp: Several[Annotated[int, count(1, limits.MAX_LAYERS)]] = ()
    cp: GpuCounts = ()
    ep: GpuCounts = ()
    etp: GpuCounts = ()
    vpp: Several[Annotated[int, count(1, limits.MAX_VPP)]] = ()
    zero: Several[Annotated[int, count(0, 3, fix="The stages are 0 to 3.")]] = ()
    shard_size: GpuCounts = ()
    micro_batch_size: Several[BatchSize] = ()
    recompute: Several[Annotated[Recompute, choice(Recompute, _NO_RECOMPUTE)]] = ()
    sequence_parallel: Several[Flag] = ()
    schedule: Several[Annotated[ScheduleName, choice(ScheduleName)]] = ()
    # These two are one value each, not a choice of values.
    recompute_layers: LayerCounts | None = None
    stage_layers: LayerCounts | None = None


class SearchSettings(Section):
    objective: Annotated[Objective, choice(Objective)] = "time"
    top: Annotated[int, count(1, limits.MAX_TOP)] = 10
    degrees: Annotated[Degrees, choice(Degrees)] = "auto"
    max_gpus: GpuCount = 16384
    max_memory_fraction: Annotated[float, real(0.001, 1, fix="It is a fraction: write 0.95 or 95%.")] = 0.95
    refine: Flag = False
    time_budget_s: Annotated[float, real(0, 10**9, thousands=True)] = 60.0
    seed: Annotated[int, count(0, 2**32 - 1, binary=False)] = 0


class Reliability(Section):
    failures_per_gpu_year: Annotated[float, real(0, 1000)]
    checkpoint_gb_per_s: Annotated[float, real(0.001, 10**7, thousands=True)]  # of the whole job
    restart_s: Annotated[float, real(0, 10**7, thousands=True)]


class Job(Frozen):
    name: str
    model: Architecture
    cluster: Cluster
    train: Train
    software: Software = Software()
    layout: LayoutPins = LayoutPins()
    search: SearchSettings = SearchSettings()
    reliability: Reliability | None = None
    notes: tuple[str, ...] = Field((), exclude=True)  # what loose or absent values were taken as

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def _content(self) -> tuple[object, ...]:
        """How a job was spelt does not make it another job."""
        return tuple(value for name, value in self if name != "notes")
