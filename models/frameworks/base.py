"""The questions that the engine asks of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, N, Value
from ..base.values import CURRENT_YEAR, FrameworkName, Recompute, ScheduleName
from ..graph.policy import Policy
from ..graph.style import Style
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.axes import RecomputeMode
from ..layout.rule import Rule
from ..layout.savings import Offload
from ..pipeline.shape import Pipeline
from .habits import Habits
from .menu import Menu
from .rank_order import Reordering
from .rules import Candidate, common_rules
from .stack import Features, Optimizer, Situation, Stack
from .state import State

ShardPadding = Literal["nothing", "dense", "all"]

EXPANDABLE_SEGMENTS_YEAR = 2024
ALL_TO_ALL_CP_YEAR = 2025
TORCHAO_YEAR = 2024  # until then, PyTorch models took their fp8 layers from Transformer Engine
OLDEST_YEAR = 2021  # older software is taken to be no slower than the oldest that the constants were fitted on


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
    reorders_ranks: Reordering = "never"  # so that the replicas, and not the stages, lie furthest apart
    habits: Habits
    attention_years: tuple[int, int]  # when it took up FlashAttention 2, and the vendor's kernels

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        """A switch means the same in the job's `layout` as in its `software`."""
        if not (switches := job.layout.switches()):
            return self.preset(job, gpu)
        switched = job.model_copy(update={"software": job.switched_software})
        return self.preset(switched, gpu)._replace(switches=tuple(switches.items()))

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        """What the job states, and for the rest what a tuned job of its year had. Each framework builds on this."""
        software, train = job.software, job.train
        year, (flash2_year, vendor_year) = software.year, self.attention_years
        vendor = year >= vendor_year or gpu.generation == "blackwell"  # every stack moved to it for Blackwell
        style = Style(
            train.precision,
            software.fp8_recipe or "tensorwise",
            quantizes_in_torchao=year >= TORCHAO_YEAR,
            fused_elementwise=software.compiled,
            fused_norm=software.compiled,
            fused_attention=software.attention == "flash",
            fused_scan=software.attention == "flash",
            fused_sparse=software.attention == "flash",
            attention_kernel="vendor" if vendor else "flash2" if year >= flash2_year else "flash1",
            loss="fused" if software.fused_loss else "plain",
        )
        return Stack(
            style,
            Optimizer(
                train.optimizer,
                train.optimizer_state_dtype,
                train.gradient_dtype,
                train.master_weights,
            ),
            selective=Policy(frozenset({"core_attention"})),
            routing=software.routing,
            compiled=software.compiled,
            age_years=CURRENT_YEAR - min(max(year, OLDEST_YEAR), CURRENT_YEAR),
            current_release=year >= CURRENT_YEAR,
            expandable_segments=year >= EXPANDABLE_SEGMENTS_YEAR,
            tp_overlap=bool(software.tp_overlap),
            dp_overlap=software.dp_overlap is not False,
            ep_overlap=bool(software.ep_overlap),
            dispatcher=software.dispatcher or "alltoall",
            cuda_graphs=software.cuda_graphs or "none",
            cp_kind=software.cp_kind,
            may_deal_heads=year >= ALL_TO_ALL_CP_YEAR,
            stated=frozenset(name for name, value in software if value is not None),
            lora=train.lora,
            mean_document_len=train.mean_document_len,
            recompute_modules=job.layout.recompute_modules,
            offload=job.layout.offload or Offload(),
            pipeline_micro_batches=job.layout.pipeline_micro_batches,
        )

    def features(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation) -> Features:
        splits_sequence_in_node = bool(situation.micro.sequence_parallel) and situation.groups.tp.nodes == 1
        return Features(
            tp_overlap=stack.tp_overlap and splits_sequence_in_node,
            ep_overlap=situation.pairs_passes,
            dispatcher=stack.dispatcher if model.experts else "alltoall",
            cuda_graphs=stack.cuda_graphs if model.experts or "cuda_graphs" in stack.stated else "none",
            full_cp_kind=stack.cp_kind or "ring",
            window_cp_kind=stack.cp_kind or "ring",
        )

    @abstractmethod
    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        """What a search may choose, of what the release of the job's year has."""

    def quickest(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features) -> Features:
        """`has`, with the best value that launches for each of `stack.per_layout`."""
        return has

    def may_use_hybridep(self, stack: Stack, gpu: Gpu) -> bool:
        """Its buffer counts in memory, whose terms cannot ask for one layout's features."""
        return stack.dispatcher == "hybridep"

    @abstractmethod
    def state(self, stack: Stack, zero: int, pipelined: bool) -> State: ...

    def rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        """Every launch rule that applies."""
        micro, schedule = candidate.axes.micro, candidate.pipeline.schedule_name
        yield from common_rules(candidate)
        yield Rule("schedule_exists", schedule in self.schedules, f"{self.name} has no {schedule} schedule")
        if "selective" not in self.recompute_modes:
            needs = f"{self.name} has no selective recompute"
            yield Rule("recompute_exists", micro.recompute != RecomputeMode.selective, needs)
        if not self.has_sequence_parallel:
            needs = f"{self.name} has no sequence parallelism"
            yield Rule("sequence_parallel_exists", micro.sequence_parallel == 0, needs)
        yield from self.own_rules(candidate)

    @abstractmethod
    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]: ...

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        """Whether this pipeline lets `ep_overlap` take effect."""
        return False

    def round_size(self, math: Arithmetic[N], micro_batches: Value[N], pp: int) -> Value[N]:
        """Micro-batches that an interleaved stage runs before it changes chunk."""
        return pp
