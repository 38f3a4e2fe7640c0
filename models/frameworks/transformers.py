"""Hugging Face transformers: eager model code, with FSDP2 around each layer and at the root, or DDP."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.values import FrameworkName, Precision
from ..graph.ops import BlockGraph, Style
from ..graph.retention import Retention, replay_modules
from ..jobs.job import Software
from .base import ShardPadding
from .fsdp import Fsdp
from .rules import Candidate, Rule, only_one
from .state import State

EAGER_ONLY_FAMILIES = ("mpt",)  # their model code has neither SDPA nor FlexAttention
STOCK_CODE_YEAR = 2026  # an earlier plan may mean the model's own code, which had a fused attention


def fused_attention_exists(candidate: Candidate) -> Rule:
    family, software = candidate.model.family, candidate.software
    lacking = family in EAGER_ONLY_FAMILIES and software.attention == "flash" and software.year >= STOCK_CODE_YEAR
    needs = f"transformers' {family} code has no fused attention, so software.attention must be unfused"
    return Rule("fused_attention_exists", not lacking, needs)


class Transformers(Fsdp):
    name: FrameworkName = "transformers"
    schedules = ("1f1b",)
    recompute_modes = ("none", "full")
    has_sequence_parallel = False
    trains_mtp = False
    pads_shards: ShardPadding = "all"
    keeps_vocabulary_gathered = True
    attention_years = (2024, 2026)

    def style(self, software: Software, precision: Precision) -> Style:
        return Style(
            precision,
            fused_elementwise=software.compiled,
            fused_norm=software.compiled,
            fused_projections=False,
            fused_attention=software.attention == "flash",
            loss="fused" if software.fused_loss else "plain",
            fused_routing=False,
            attention_kernel=self.attention_kernel(software.year),
            accumulates_in_gemm=False,
            deduplicates_dispatch=False,
            gathers_logits=True,
            runs_model_code=True,
        )

    def state(self, zero: int, precision: Precision, pipelined: bool) -> State:
        """Stage 0 is DDP under autocast: accelerate refuses FSDP2 with nothing to shard over."""
        state = super().state(zero, precision, pipelined)
        return state if zero else state._replace(buckets_all_gradients=True, autocasts=precision != "fp32")

    def selective(self, graph: BlockGraph, model: Architecture, software: Software) -> Retention:
        return replay_modules(graph, ["core_attention"])

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        for axis in ("tp", "cp", "ep", "etp"):
            yield only_one(candidate, axis)
        yield fused_attention_exists(candidate)
        yield Rule("no_pipeline", candidate.pipeline.pp == 1, "the framework has no pipeline, so pp must be 1")
        yield Rule("no_zero_1", candidate.axes.zero != 1, "FSDP has no ZeRO stage 1", ("zero",))
        whole = not any(candidate.pipeline.recompute_layers)
        yield Rule("all_layers_or_none", whole, "checkpointing takes all layers or none, so no recompute_layers")
