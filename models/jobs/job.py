"""A validated job: what to train, on what, and how to search. Its sections take values as a job file writes them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from ..architecture.model import Architecture
from ..base import limits
from ..base.errors import InputError
from ..base.fields import ONE_OR_SEVERAL, SEQUENCE, Flag, Name, Section, choice, count, real
from ..base.messages import shown
from ..base.values import (
    CURRENT_YEAR,
    CpKind,
    CudaGraphs,
    Dispatcher,
    Fp8Recipe,
    FrameworkName,
    Frozen,
    GradientDtype,
    LossKernel,
    Objective,
    OptimizerName,
    Precision,
    Recompute,
    Routing,
    ScheduleName,
    StateDtype,
)
from ..hardware.gpu import Gpu
from ..layout.layout import SWITCHES
from ..layout.savings import OffloadSetting, RecomputedModules
from ..layout.seating import RankOrder

AttentionKernel = Literal["flash", "unfused"]
BaseDtype = Literal["bf16", "fp32", "nf4"]
Degrees = Literal["pow2", "any", "auto"]

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float8": "fp8", "float32": "fp32", "nvfp4": "fp4"}
_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
_FRAMEWORKS = {"megatronlm": "megatron", "megatroncore": "megatron"}
_RANK_ORDERS = {
    "tpdppp": "tp-cp-dp-pp", "tpcpepdppp": "tp-cp-dp-pp", "tpppdp": "tp-cp-pp-dp", "tpcpepppdp": "tp-cp-pp-dp",
}  # fmt: skip
_NONE = dict.fromkeys(("no", "off", "false"), "none")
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
LossKernelName = Annotated[LossKernel, choice(LossKernel)]
DispatcherName = Annotated[Dispatcher, choice(Dispatcher)]
CudaGraphsName = Annotated[CudaGraphs, choice(CudaGraphs, _NONE)]
CpKindName = Annotated[CpKind, choice(CpKind, {"ulysses": "all_to_all", "a2a": "all_to_all", "p2p": "ring"})]


class Cluster(Frozen):
    gpus: tuple[Gpu, ...]  # with the job's network and host memory applied
    num_gpus: tuple[int, ...] = ()  # empty: 8, 16, ... up to search.max_gpus, or what an estimate's layout needs
    prices_per_gpu_hour: tuple[float | None, ...]  # one for each of `gpus`


class Lora(Section):
    rank: Annotated[int, count(1, limits.MAX_WIDTH)]
    targets: Several[Name] = ("all",)  # all, attention, or Hugging Face's names of matrices
    base_dtype: Annotated[BaseDtype, choice(BaseDtype, _DTYPES | {"4bit": "nf4"})] = "bf16"


def _with_a_rank(value: object) -> object:
    if isinstance(value, Mapping | Lora):
        return value
    fix = "Write {rank: 16}, with targets and base_dtype if need be; to train every weight, leave lora out."
    raise InputError(f"expected the adapters' settings, got {shown(value)}", fix=fix)


class Train(Section):
    seq_len: Annotated[int, count(1, limits.MAX_SEQ_LEN)]
    global_batch_size: BatchSize
    total_tokens: Annotated[int, count(1, limits.MAX_TOTAL_TOKENS, binary=False)] | None = None
    precision: Annotated[Precision, choice(Precision, _PRECISIONS)] = "bf16"
    optimizer: Annotated[OptimizerName, choice(OptimizerName, {"adamw": "adam"})] = "adam"
    optimizer_state_dtype: Annotated[StateDtype, choice(StateDtype, _DTYPES | {"8bit": "int8"})] = "fp32"
    gradient_dtype: Annotated[GradientDtype, choice(GradientDtype, _DTYPES)] | None = None  # None: the framework's
    master_weights: Flag = True
    mean_document_len: Annotated[int, count(1, limits.MAX_SEQ_LEN)] | None = None  # None: one document a sequence
    lora: Annotated[Lora, BeforeValidator(_with_a_rank)] | None = None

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
    loss_kernel: LossKernelName | None = None
    routing: Annotated[Routing, choice(Routing)] = "balanced"
    fp8_recipe: Annotated[Fp8Recipe, choice(Fp8Recipe)] | None = None
    dispatcher: DispatcherName | None = None
    cuda_graphs: CudaGraphsName | None = None
    cp_kind: CpKindName | None = None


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
    recompute: Several[Annotated[Recompute, choice(Recompute, _NONE)]] = ()
    sequence_parallel: Several[Flag] = ()
    schedule: Several[Annotated[ScheduleName, choice(ScheduleName)]] = ()
    # These are one value each, not a choice of values.
    recompute_layers: LayerCounts | None = None
    stage_layers: LayerCounts | None = None
    recompute_modules: RecomputedModules = ()
    offload: OffloadSetting | None = None
    pipeline_micro_batches: BatchSize | None = None
    gpus_per_rack: GpuCount | None = None
    idle_gpus: Annotated[int, count(0, limits.MAX_GPUS)] | None = None
    rank_order: Annotated[RankOrder, choice(RankOrder, _RANK_ORDERS)] | None = None
    # As in `software`. A plan's layout has here what its search chose.
    tp_overlap: Flag | None = None
    dp_overlap: Flag | None = None
    ep_overlap: Flag | None = None
    fused_loss: Flag | None = None
    loss_kernel: LossKernelName | None = None
    dispatcher: DispatcherName | None = None
    cuda_graphs: CudaGraphsName | None = None
    cp_kind: CpKindName | None = None

    def switches(self) -> dict[str, Any]:
        """Those that it states."""
        return {name: value for name in SWITCHES if (value := getattr(self, name)) is not None}


class SearchSettings(Section):
    objective: Annotated[Objective, choice(Objective)] = "time"
    top: Annotated[int, count(1, limits.MAX_TOP)] = 10
    degrees: Annotated[Degrees, choice(Degrees)] = "auto"
    max_gpus: GpuCount = 16384
    max_memory_fraction: Annotated[float, real(0.001, 1, fix="It is a fraction: write 0.95 or 95%.")] = 0.95
    refine: Flag = True
    distinct: Flag = True
    use_all_gpus: Flag = True
    batch_tolerance: Annotated[float, real(0, 0.5, fix="It is a fraction: write 0.02 or 2%.")] = 0.0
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

    @property
    def switched_software(self) -> Software:
        """With the switches that the layout states."""
        return self.software.model_copy(update=switches) if (switches := self.layout.switches()) else self.software

    def settings(self) -> dict[str, Any]:
        """`train` and `software`, as plain values for a row of a table."""
        lora = self.train.lora
        parts = {f"lora_{name}": lora and getattr(lora, name) for name in Lora.model_fields}
        parts["lora_targets"] = lora and ",".join(lora.targets)
        return {name: value for name, value in (*self.train, *self.switched_software) if name != "lora"} | parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def _content(self) -> tuple[object, ...]:
        """How a job was spelt does not make it another job."""
        return tuple(value for name, value in self if name != "notes")
