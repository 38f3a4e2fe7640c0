"""Megatron-LM with Transformer Engine."""

from collections.abc import Iterator

from ..architecture import Architecture
from ..graph.ops import BlockGraph, Module, Style
from ..graph.retention import Retention, replay_modules
from ..job import Software
from ..pipeline.shape import Pipeline
from ..rules import Candidate, Rule, kv_heads_share_evenly, rounds_are_whole, sequence_splits_for_ring
from ..values import FrameworkName, Precision, ScheduleName
from .base import Framework, Practice
from .state import Holding, State

OVERLAP_YEAR = 2024  # overlapped collectives and the fused loss became usual
FUSED_MOE_YEAR = 2025  # fused permutation, and dispatch through DeepEP
GRAPHED_MOE_YEAR = 2026


class Megatron(Framework):
    name: FrameworkName = "megatron"
    zero_stages: tuple[int, ...] = (0, 1)
    default_zero = 1
    schedules: tuple[ScheduleName, ...] = ("1f1b", "interleaved")
    vocabulary_multiple = 128
    scatters_sends = True
    staggers_steps = True
    optimizer_traffic_bytes = 46  # the gradient's norm and clipping, Adam, and the copy back to 16 bits
    attention_years = (2023, 2024)

    def practice(self, year: int) -> Practice:
        tuned = year >= OVERLAP_YEAR
        return Practice(tp_overlap=tuned, dp_overlap=tuned, ep_overlap=False, fused_loss=tuned)

    def style(self, software: Software, precision: Precision) -> Style:
        return Style(
            precision,
            fused_elementwise=True,
            fused_norm=True,
            fused_projections=True,
            fused_attention=software.attention == "flash",
            loss="fused" if software.fused_loss else "plain",
            fused_routing=True,
            attention_kernel=self.attention_kernel(software.year),
            accumulates_in_gemm=True,
            deduplicates_dispatch=software.year >= FUSED_MOE_YEAR or bool(software.ep_overlap),
            graphs_moe=software.year >= GRAPHED_MOE_YEAR,
        )

    def state(self, zero: int, precision: Precision, pipelined: bool) -> State:
        """Stages 2 and 3 stand for Megatron's FSDP modes, as an approximation."""
        weight_bytes = 4 if precision == "fp32" else 2
        # fp32 weights are their own master copy. fp16 gradients get an fp32 copy beside the optimizer's state.
        master = Holding(0 if precision == "fp32" else 4).sharded_if(zero >= 1)
        gradients = Holding(4)
        if precision == "fp16":
            gradients = Holding(2, 4) if zero >= 1 else Holding(6)
        # fp8 keeps a copy in each orientation. The distributed optimizer gathers those, and needs no 16-bit weights.
        fp8_copies = 2 if precision == "fp8" and zero == 0 else 0
        return State(
            Holding(weight_bytes + fp8_copies).sharded_if(zero >= 3),
            gradients.sharded_if(zero >= 2),
            master,
            Holding(8).sharded_if(zero >= 1),
            reduce_bytes=2 if precision == "fp16" else 4,
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
        )

    def selective_modules(self, model: Architecture, software: Software) -> list[Module]:
        """Core attention by default. MLA and MoE recipes name what is cheap to redo instead, unless scores are kept."""
        modules: list[Module] = ["latent_up"] if model.attention.latent else []
        if model.experts:
            modules += ["norm", "expert_activation"]
        if not modules or software.attention == "unfused":
            modules.append("core_attention")
        return modules

    def selective(self, graph: BlockGraph, model: Architecture, software: Software) -> Retention:
        return replay_modules(graph, self.selective_modules(model, software))

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        if fully_recomputed or any(pipeline.recompute_layers) or pipeline.mtp_layers > min(pipeline.pp - 1, 1):
            return False
        return pipeline.pp == 1 or pipeline.vpp > 1

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        yield from self.model_rules(candidate)
        math, model, axes, pipeline = candidate.math, candidate.model, candidate.axes, candidate.pipeline
        if pipeline.pp > 1 or model.tied_embeddings:
            needs = "Megatron's FSDP modes take neither a pipeline nor tied embeddings"
            yield Rule("fsdp_without_pipeline", axes.zero <= 1, needs, ("zero",))
        if model.experts:
            yield Rule(
                "moe_needs_sequence_parallel",
                math.any_of(axes.tp == 1, axes.sequence_parallel == 1),
                "MoE with tp > 1 needs sequence parallelism",
                ("tp",),
            )
            if model.experts.bias:
                yield Rule("expert_biases_need_etp_1", axes.etp == 1, "experts with biases need etp = 1", ("etp",))
        if any(pipeline.recompute_layers):
            yield Rule(
                "one_recompute_setting",
                math.all_of(axes.recompute != 1, _recomputes_alike(pipeline)),
                "recompute_layers must be the same number of layers in every chunk, and without selective recompute",
            )

    def model_rules(self, candidate: Candidate) -> Iterator[Rule]:
        yield kv_heads_share_evenly(candidate)
        yield sequence_splits_for_ring(candidate)
        if candidate.pipeline.schedule_name == "interleaved":
            yield rounds_are_whole(candidate)


def _recomputes_alike(pipeline: Pipeline) -> bool:
    """Megatron takes one count, and recomputes that many layers at the start of each chunk."""
    stages = [
        [pipeline.stage_layers[pipeline.chunk_of_slot[slot]] for slot in pipeline.slots_of(stage)]
        for stage in range(pipeline.pp)
    ]
    return any(
        tuple(sum(min(count, layers) for layers in chunks) for chunks in stages) == pipeline.recompute_layers
        for count in range(1, max(pipeline.stage_layers) + 1)
    )
