"""torchtitan: plain PyTorch modules under FSDP2, optionally compiled."""

from collections.abc import Iterator
from math import gcd

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, Value
from ..base.values import FrameworkName, Precision
from ..graph.build import LOSS_CHUNKS
from ..graph.ops import BlockGraph, CoreAttention, Linear, Style
from ..graph.retention import Retention, keep_outputs
from ..jobs.job import Software
from .features import Features, Situation, Stack
from .fsdp import Fsdp
from .rules import Candidate, Rule, divides_kv_heads, only_one

FUSED_NORM_YEAR = 2025  # torch.nn.RMSNorm became one kernel
REMAT_YEAR = 2026  # release 0.4: `activation_remat` replaced per-op checkpointing, and MXFP8 replaced Float8
FLEX_BLOCK_TOKENS = 128  # context parallelism runs on FlexAttention, and gives each rank whole blocks of its mask


class Torchtitan(Fsdp):
    name: FrameworkName = "torchtitan"
    schedules = ("1f1b", "interleaved", "gpipe", "zbv", "dualpipev")
    pads_shards = "dense"  # experts move to their second dimension when the first is too short
    attention_years = (2023, 2026)

    def style(self, software: Software, precision: Precision) -> Style:
        compiles_loss = software.compiled and software.year >= FUSED_NORM_YEAR
        return Style(
            precision,
            fused_elementwise=software.compiled,
            fused_norm=software.compiled or software.year >= FUSED_NORM_YEAR,
            fused_projections=False,
            fused_attention=software.attention == "flash",
            loss="chunked" if software.fused_loss else "fused" if compiles_loss else "plain",
            fused_routing=software.compiled,
            attention_kernel=self.attention_kernel(software.year),
            accumulates_in_gemm=False,
            deduplicates_dispatch=False,
        )

    def features(self, stack: Stack, situation: Situation) -> Features:
        features = super().features(stack, situation)
        if stack.software.year < REMAT_YEAR:
            return features
        return features._replace(full_cp_kind="all_gather", window_cp_kind="all_gather")  # 0.4 has no ring

    def selective(self, graph: BlockGraph, model: Architecture, software: Software) -> Retention:
        """Keeps attention and every second matmul; since 0.4, every matmul but the routed experts' first."""
        attention = [index for index, op in enumerate(graph.ops) if isinstance(op.work, CoreAttention)]
        matmuls = [index for index, op in enumerate(graph.ops) if isinstance(op.work, Linear)]
        if software.year >= REMAT_YEAR:
            return keep_outputs(graph, attention + [i for i in matmuls if graph.ops[i].module != "experts_up"])
        return keep_outputs(graph, attention + matmuls[::2])

    def round_size(self, math: Arithmetic, micro_batches: Value, pp: int) -> Value:
        return math.maximum(micro_batches // math.maximum(micro_batches // pp, 1), pp)

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        math, model, axes, pipeline = candidate.math, candidate.model, candidate.axes, candidate.pipeline
        software, train = candidate.software, candidate.train
        yield divides_kv_heads(candidate)
        yield only_one(candidate, "etp")
        yield Rule("no_zero_1", axes.zero != 1, "FSDP has no ZeRO stage 1", ("zero",))
        yield Rule(
            "sequence_splits",
            math.divides(axes.tp * axes.cp * math.where(axes.cp > 1, 2, 1), train.seq_len),
            f"tp * cp, doubled when cp > 1, must divide the {train.seq_len} tokens of a sequence",
            ("tp", "cp"),
        )
        yield Rule("shards_span_cp", math.divides(axes.cp, axes.shard_size), "cp must divide shard_size", ("cp",))
        needs = "context-parallel ranks always shard the weights, so cp > 1 needs zero 2 or 3"
        yield Rule("cp_always_shards", math.any_of(axes.zero != 0, axes.cp == 1), needs, ("zero", "cp"))
        yield Rule("no_fp16", train.precision != "fp16", "the framework trains in bf16, fp8 or fp32")
        if software.year >= REMAT_YEAR:
            has_mxfp8 = train.precision != "fp8" or candidate.gpu.generation == "blackwell"
            yield Rule("fp8_needs_blackwell", has_mxfp8, f"its only fp8 since {REMAT_YEAR} is MXFP8, for Blackwell")
            yield from _even_weights(candidate)
            yield from _even_tokens(candidate)
        yield Rule("fused_attention_only", software.attention == "flash", "the framework has no unfused attention")
        yield Rule("all_layers_or_none", not any(pipeline.recompute_layers), "the framework has no recompute_layers")
        if model.experts:
            yield Rule("ep_covers_tp", axes.ep >= axes.tp, "ep must be at least tp", ("ep", "tp"))
            within_shards = math.divides(axes.ep, _shards(candidate) * axes.tp)
            yield Rule("ep_within_shards", within_shards, "ep must divide shard_size * tp", ("ep", "shard_size", "tp"))
        if pipeline.pp > 1:
            untied = not model.tied_embeddings and not pipeline.mtp_layers
            needs = "a pipeline takes neither tied embeddings nor multi-token prediction"
            yield Rule("pipeline_needs_untied_ends", untied, needs)
            count = candidate.micro_batches
            yield Rule("micro_batches_fill_stages", count >= pipeline.pp, "there must be pp micro-batches or more")
            if pipeline.schedule_name == "interleaved":
                even = math.divides(math.maximum(count // pipeline.pp, 1), count)
                needs = "the micro-batches must split evenly into micro-batches // pp rounds"
                yield Rule("rounds_are_even", even, needs, holds_at_smaller_micro_batches=False)


def _shards(candidate: Candidate) -> Value:
    axes = candidate.axes
    return candidate.math.where(axes.zero == 0, 1, axes.shard_size)


def _even_weights(candidate: Candidate) -> Iterator[Rule]:
    """tp pads nothing, and FSDP pads only a first dimension. Stacked gate and up weights are cut along their second."""
    math, model, axes = candidate.math, candidate.model, candidate.axes
    ranks = _shards(candidate) * axes.tp
    needs = f"tp must divide the vocabulary of {model.vocab_size}"
    yield Rule("tp_divides_vocabulary", math.divides(axes.tp, model.vocab_size), needs, ("tp",))
    widths = {model.mlp_size for layer in model.layers if not layer.moe}
    if model.experts and model.experts.shared_mlp_size:
        widths.add(model.experts.shared_mlp_size)
    for width in sorted(widths):
        needs = f"shard_size * tp must divide the MLP width of {width}"
        yield Rule("shards_divide_mlp", math.divides(ranks, width), needs, ("shard_size", "tp"))
    if experts := model.experts:
        common = gcd(experts.mlp_size, model.hidden_size)
        even = math.any_of(ranks <= experts.count, math.divides(math.maximum(ranks // axes.ep, 1), common))
        needs = (
            f"with more shards than experts, shard_size * tp / ep must divide both the expert width of "
            f"{experts.mlp_size} and the hidden size of {model.hidden_size}"
        )
        yield Rule("shards_divide_experts", even, needs, ("shard_size", "tp", "ep"))


def _even_tokens(candidate: Candidate) -> Iterator[Rule]:
    math, axes = candidate.math, candidate.axes
    tokens, quoted = axes.micro_batch_size * candidate.train.seq_len, ("cp", "micro_batch_size")
    holds = math.any_of(axes.cp == 1, math.divides(FLEX_BLOCK_TOKENS * axes.cp, tokens))
    needs = f"with cp > 1, {FLEX_BLOCK_TOKENS} * cp must divide a micro-batch's tokens"
    yield Rule("cp_holds_whole_blocks", holds, needs, quoted, holds_at_smaller_micro_batches=False)
    if candidate.software.fused_loss:
        holds = math.divides(LOSS_CHUNKS * axes.cp, tokens)
        needs = f"the chunked loss needs {LOSS_CHUNKS} * cp to divide a micro-batch's tokens"
        yield Rule("loss_chunks_are_even", holds, needs, quoted, holds_at_smaller_micro_batches=False)
