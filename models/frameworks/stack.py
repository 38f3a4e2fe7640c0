"""The software that trains a job, as explicit features, and what one layout really gets of them.

A job's `framework` and `year` are presets that fill a `Stack`. Prices, memory, launch rules and exports all read it.
"""

from typing import Any, NamedTuple

from ..architecture.blocks import Block
from ..base.values import CpKind, CudaGraphs, Dispatcher, GradientDtype, OptimizerName, Routing, StateDtype
from ..graph.policy import KEEP_ALL, REPLAY_ALL, Policy, policy_of
from ..graph.style import Style
from ..jobs.job import Lora
from ..layout.axes import MicroBatch, RecomputeMode
from ..layout.placement import LayerGroups
from ..layout.savings import Offload, RecomputedModule


class Optimizer(NamedTuple):
    name: OptimizerName = "adam"
    state_dtype: StateDtype = "fp32"
    gradient_dtype: GradientDtype | None = None  # as kept and as reduced; None: the framework's
    master_weights: bool = True

    @property
    def state_bytes(self) -> int:
        """Of Adam's two moments."""
        return 2 * {"fp32": 4, "bf16": 2, "int8": 1}[self.state_dtype]


class Stack(NamedTuple):
    """The defaults are plain PyTorch's."""

    style: Style
    optimizer: Optimizer
    selective: Policy  # what `recompute: selective` means
    routing: Routing
    compiled: bool
    age_years: int  # older kernels and launches are slower
    current_release: bool  # the launch rules that were read in today's source apply
    expandable_segments: bool  # of the allocator

    # Asked for. `Features` says which of them a layout gets.
    tp_overlap: bool
    dp_overlap: bool
    ep_overlap: bool
    dispatcher: Dispatcher = "alltoall"
    cuda_graphs: CudaGraphs = "none"
    cp_kind: CpKind | None = None  # None: the framework chooses, layer by layer
    may_deal_heads: bool = True  # the release has all-to-all cp, so a run that states no kind may have used it
    stated: frozenset[str] = (
        frozenset()
    )  # the job's own `software` keys: a rule refuses these, where a preset gives way
    switches: tuple[tuple[str, Any], ...] = ()  # those of them that stand in its `layout`
    searched: frozenset[str] = frozenset()  # the keys of that layout that a search has filled in
    per_layout: frozenset[str] = frozenset()  # the switches that a search leaves to `Framework.quickest`

    lora: Lora | None = None
    mean_document_len: int | None = None
    # Of the job's layout. They are one value for a whole search, and change what every layout stores.
    recompute_modules: tuple[RecomputedModule, ...] = ()
    offload: Offload = Offload()
    pipeline_micro_batches: int | None = None

    heavy_launches: bool = False  # a kernel library does much in Python for each kernel
    launches_each_expert: bool = False  # a grouped GEMM is one kernel for each expert, and not one in all
    accumulates_in_gemm: bool = False  # the weight-gradient GEMM adds straight into the gradient buffer
    caches_head_gradient: bool = False  # a stand-in as large as the head's gradient lives throughout backward
    hides_tp_in_backward: bool = False  # the input gradient's collective runs beside the weight-gradient GEMM
    saves_input_shards: bool = False  # under sequence parallelism, so the weight gradient gathers its input again
    gathers_fp8_inputs: bool = False  # a layer casts a matmul's input before it gathers it
    casts_adapter_inputs: bool = False  # fp32 adapters under autocast: each saves a copy of its input
    saves_gathered_keys: bool = False  # all-gather cp keeps the whole sequence's keys and values for backward
    reorders_sequence_shards: bool = False  # sequence parallelism cuts the second dimension, so its collectives copy
    recomputes_mtp: bool = True

    def without_features(self) -> "Stack":
        """Less what only features, policies and launch rules read. Stacks that are equal in this have equal blocks."""
        return self._replace(
            tp_overlap=False,
            ep_overlap=False,
            dispatcher="allgather" if self.dispatcher == "allgather" else "alltoall",
            cuda_graphs="none",
            stated=frozenset(),
            switches=(),
            searched=frozenset(),
            per_layout=frozenset(),
            recompute_modules=(),
        )

    def policy(self, recompute: int) -> Policy:
        if recompute == RecomputeMode.selective:
            return policy_of(self.recompute_modules) if self.recompute_modules else self.selective
        return REPLAY_ALL if recompute == RecomputeMode.full else KEEP_ALL


class Situation(NamedTuple):
    """All of a layout that its features and its passes' times may depend on."""

    groups: LayerGroups
    micro: MicroBatch[int]
    shards_gradients: bool
    recomputes_layers: bool  # some or all of them, whole
    pairs_passes: bool  # one micro-batch's forward can run beside another's backward


class Features(NamedTuple):
    """What a layout gets, once the framework's limits have applied."""

    tp_overlap: bool
    ep_overlap: bool
    dispatcher: Dispatcher
    cuda_graphs: CudaGraphs
    full_cp_kind: CpKind = "ring"
    window_cp_kind: CpKind = "ring"  # of layers with a window

    def cp_kind(self, block: Block) -> CpKind:
        return self.window_cp_kind if block.has_window else self.full_cp_kind
