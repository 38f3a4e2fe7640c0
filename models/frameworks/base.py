"""The questions that the engine asks of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, Value
from ..base.values import FrameworkName, Precision, Recompute, ScheduleName
from ..graph.ops import BlockGraph, Style
from ..graph.retention import Retention
from ..hardware.gpu import Gpu
from ..jobs.job import Software
from ..pipeline.shape import Pipeline
from .features import Features, Situation, Stack
from .rules import Candidate, Rule
from .state import State

ShardPadding = Literal["nothing", "dense", "all"]


class Practice(NamedTuple):
    tp_overlap: bool
    dp_overlap: bool
    ep_overlap: bool
    fused_loss: bool


class Framework(ABC):
    name: FrameworkName
    zero_stages: tuple[int, ...]  # that a search offers
    default_zero: int
    schedules: tuple[ScheduleName, ...]
    recompute_modes: tuple[Recompute, ...] = ("none", "selective", "full")
    has_sequence_parallel = True
    vocabulary_multiple = 1  # the vocabulary is padded to this times tp
    trains_mtp = True
    pads_shards: ShardPadding = "nothing"  # along each weight's first dimension
    keeps_vocabulary_gathered = False  # the embedding and the head form one unit, gathered for the whole pass
    scatters_sends = False  # each tp rank sends its own part of a pipeline transfer
    staggers_steps = False  # zero-bubble schedules may skip the barrier before the optimizer
    optimizer_traffic_bytes: int  # through HBM, for each parameter that a rank updates
    attention_years: tuple[int, int]  # when it took up FlashAttention 2, and the vendor's kernels

    @abstractmethod
    def practice(self, year: int) -> Practice:
        """What a tuned job of that year turns on."""

    @abstractmethod
    def style(self, software: Software, precision: Precision) -> Style: ...

    @abstractmethod
    def state(self, zero: int, precision: Precision, pipelined: bool) -> State: ...

    @abstractmethod
    def selective(self, graph: BlockGraph, model: Architecture, software: Software) -> Retention: ...

    @abstractmethod
    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        """Its own launch rules, beyond `common_rules`."""

    def settled(self, software: Software, model: Architecture, gpu: Gpu, precision: Precision) -> Software:
        """The settings without what no layout of this job can have."""
        return software

    def style_on(self, style: Style, model: Architecture, gpu: Gpu) -> Style:
        """Every stack that runs on Blackwell moved to the vendor's attention for it."""
        return style._replace(attention_kernel="vendor") if gpu.generation == "blackwell" else style

    def features(self, stack: Stack, situation: Situation) -> Features:
        has_experts = stack.model.experts is not None
        return Features(
            tp_overlap=bool(stack.software.tp_overlap and situation.sequence_parallel and situation.tp.nodes == 1),
            ep_overlap=situation.pairs_passes,
            dispatcher="deepep" if has_experts and stack.style.deduplicates_dispatch else "alltoall",
            cuda_graphs=has_experts and stack.style.graphs_moe,
        )

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        """Whether this pipeline lets `ep_overlap` take effect."""
        return False

    def shares_nics(self, year: int) -> bool:
        """Whether a sharded collective spreads over all of a node's NICs."""
        return True

    def round_size(self, math: Arithmetic, micro_batches: Value, pp: int) -> Value:
        """Micro-batches that an interleaved stage runs before it changes chunk."""
        return pp

    def attention_kernel(self, year: int) -> Literal["flash1", "flash2", "vendor"]:
        flash2_year, vendor_year = self.attention_years
        return "vendor" if year >= vendor_year else "flash2" if year >= flash2_year else "flash1"
