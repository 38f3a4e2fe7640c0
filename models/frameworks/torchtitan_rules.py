"""What torchtitan refuses to launch."""

from collections.abc import Iterator
from math import gcd

from ..base.arithmetic import N, Value
from ..layers.ends import LOSS_CHUNKS
from ..layout.rule import Rule
from .rules import Candidate, divides_kv_heads, only_one
from .torchtitan_settings import settings_rules

FLEX_BLOCK_TOKENS = 128  # all-gather cp runs on FlexAttention, and gives each rank whole blocks of its mask


def torchtitan_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, model, pipeline, train = candidate.math, candidate.model, candidate.pipeline, candidate.train
    stack, mesh, sharding = candidate.stack, candidate.axes.mesh, candidate.axes.sharding
    yield divides_kv_heads(candidate)
    yield only_one(candidate, "etp")
    yield Rule("no_zero_1", sharding.zero != 1, "FSDP has no ZeRO stage 1", ("zero",))
    yield Rule(
        "sequence_splits",
        math.divides(mesh.tp * mesh.cp * math.where(mesh.cp > 1, 2, 1), train.seq_len),
        f"tp * cp, doubled when cp > 1, must divide the {train.seq_len} tokens of a sequence",
        ("tp", "cp"),
    )
    yield Rule("shards_span_cp", math.divides(mesh.cp, sharding.shard_size), "cp must divide shard_size", ("cp",))
    needs = "context-parallel ranks always shard the weights, so cp > 1 needs zero 2 or 3"
    yield Rule("cp_always_shards", math.any_of(sharding.zero != 0, mesh.cp == 1), needs, ("zero", "cp"))
    yield Rule("no_fp16", train.precision != "fp16", "the framework trains in bf16, fp8 or fp32")
    yield from settings_rules(candidate)
    if stack.current_release:
        yield from _even_weights(candidate)
        yield from _even_tokens(candidate)
    if model.attention.compressed:
        yield from _compressed_attention(candidate)
    yield Rule("fused_attention_only", stack.style.fused_attention, "the framework has no unfused attention")
    yield Rule("all_layers_or_none", not any(pipeline.recompute_layers), "the framework has no recompute_layers")
    if model.experts:
        yield Rule("ep_covers_tp", mesh.ep >= mesh.tp, "ep must be at least tp", ("ep", "tp"))
        within_shards = math.divides(mesh.ep, _shards(candidate) * mesh.tp)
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


def _compressed_attention(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """DeepSeek-V4's decoder runs all its layers itself, and reads one of their matrices past its module."""
    stack, mtp = candidate.stack, candidate.model.mtp_layers
    yield only_one(candidate, "cp")
    yield Rule("no_pp", candidate.pipeline.pp == 1, "a model with compressed attention cannot be cut into stages")
    needs = "compressed attention takes neither LoRA nor fp8 or fp4"
    yield Rule("compressed_attention_is_plain", not (stack.lora or stack.style.quantized), needs)
    needs = "with compressed attention, multi-token prediction cannot take the chunked loss"
    yield Rule("predictions_need_whole_loss", not (mtp and stack.style.loss == "chunked"), needs)


def _shards(candidate: Candidate[N]) -> Value[N]:
    sharding = candidate.axes.sharding
    return candidate.math.where(sharding.zero == 0, 1, sharding.shard_size)


def _even_weights(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """tp pads nothing, and FSDP pads only a first dimension. Stacked gate and up weights are cut along their second."""
    math, model, mesh = candidate.math, candidate.model, candidate.axes.mesh
    ranks = _shards(candidate) * mesh.tp
    needs = f"tp must divide the vocabulary of {model.vocab_size}"
    yield Rule("tp_divides_vocabulary", math.divides(mesh.tp, model.vocab_size), needs, ("tp",))
    widths = {layer.mlp_size or model.mlp_size for layer in model.layers if layer.dense}
    if model.experts and model.experts.shared_mlp_size:
        widths.add(model.experts.shared_mlp_size)
    for width in sorted(widths):
        needs = f"shard_size * tp must divide the MLP width of {width}"
        yield Rule("shards_divide_mlp", math.divides(ranks, width), needs, ("shard_size", "tp"))
    if experts := model.experts:
        common = gcd(experts.mlp_size, model.hidden_size)
        even = math.any_of(ranks <= experts.count, math.divides(math.maximum(ranks // mesh.ep, 1), common))
        needs = (
            f"with more shards than experts, shard_size * tp / ep must divide both the expert width of "
            f"{experts.mlp_size} and the hidden size of {model.hidden_size}"
        )
        yield Rule("shards_divide_experts", even, needs, ("shard_size", "tp", "ep"))


def _even_tokens(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, mesh, micro = candidate.math, candidate.axes.mesh, candidate.axes.micro
    tokens, quoted = micro.micro_batch_size * candidate.train.seq_len, ("cp", "micro_batch_size")
    if candidate.stack.cp_kind != "all_to_all":
        holds = math.any_of(mesh.cp == 1, math.divides(FLEX_BLOCK_TOKENS * mesh.cp, tokens))
        needs = f"with cp > 1, {FLEX_BLOCK_TOKENS} * cp must divide a micro-batch's tokens"
        yield Rule("cp_holds_whole_blocks", holds, needs, quoted, holds_at_smaller_micro_batches=False)
    if candidate.stack.style.loss == "chunked":
        holds = math.divides(LOSS_CHUNKS * mesh.cp, tokens)
        needs = f"the chunked loss needs {LOSS_CHUNKS} * cp to divide a micro-batch's tokens"
        yield Rule("loss_chunks_are_even", holds, needs, quoted, holds_at_smaller_micro_batches=False)
