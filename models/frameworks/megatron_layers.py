"""Megatron's two models, and the launch rules of its recurrent and sparse layers."""

from collections.abc import Iterator
from itertools import accumulate

from ..architecture.model import Architecture
from ..base.arithmetic import N
from ..layers.attention import Attention
from ..layout.axes import RecomputeMode
from ..layout.rule import Rule
from .rules import Candidate


def needs_hybrid_model(model: Architecture) -> bool:
    """HybridModel, which builds a pattern of mixers and feed-forwards. GPTModel builds the rest, and overlaps more."""
    halves = any(not (layer.mixer and layer.feed_forward) for layer in model.layer_kinds)
    return halves or any((model.mamba2, model.kimi_delta, model.hyper_connections, model.attention.compressed))


def is_sparse(attention: Attention) -> bool:
    """Such a layer has kernels and context parallelism of its own, and not Transformer Engine's."""
    return bool(attention.compressed or (attention.indexer and attention.latent))


def hash_layers(model: Architecture) -> int:
    """The first MoE layers, which choose experts by the token's id."""
    return int(dict(model.numerics.family_keys).get("num_hash_layers", 0)) if model.numerics else 0


def layer_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    model, stack, pipeline = candidate.model, candidate.stack, candidate.pipeline
    yield from _recurrent(candidate)
    if model.attention.compressed:
        yield from _compressed(candidate)
    elif is_sparse(model.attention):
        yield from _indexed(candidate)
    if (hashed := hash_layers(model)) > pipeline.stage_layers[0]:
        yield Rule("hash_layers_see_tokens", False, f"the first chunk must hold the {hashed} hash-routed layers")
    offloads = stack.offload.activations
    if needs_hybrid_model(model) and offloads and not isinstance(offloads, tuple):
        yield Rule("hybrids_offload_modules", False, "a hybrid offloads activations by module, and not by share")
    if model.hyper_connections and offloads and "cuda_graphs" in stack.stated and stack.cuda_graphs != "none":
        yield Rule("graphed_streams_stay", False, "hyper-connections under CUDA graphs cannot offload activations")


def _recurrent(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    model, style, projected = candidate.model, candidate.stack.style, 0
    if delta := model.gated_delta:
        projected = 2 * (delta.key_heads * delta.key_dim + delta.value_heads * (delta.value_dim + 1))
    elif mamba := model.mamba2:
        projected = mamba.heads * (2 * mamba.head_dim + 1) + 2 * mamba.groups * mamba.state_size
    multiple = 32 if style.fp8_recipe == "mxfp8" else 16
    if style.precision == "fp8" and projected % multiple:
        needs = f"in fp8 the recurrent mixer's {projected} projected values must be a multiple of {multiple}"
        yield Rule("fp8_aligns_mixer", False, needs)


def _indexed(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, model, pipeline = candidate.math, candidate.model, candidate.pipeline
    mesh, micro = candidate.axes.mesh, candidate.axes.micro
    holds = math.any_of(mesh.tp == 1, micro.sequence_parallel == 1)
    yield Rule("sparse_needs_sequence_parallel", holds, "sparse attention under tp needs sequence parallelism", ("tp",))
    if candidate.stack.cp_kind not in (None, "all_gather"):
        yield Rule("sparse_cp_gathers", mesh.cp == 1, "sparse attention has only cp_kind: all_gather", ("cp",))
    if model.mtp_layers and not pipeline.stage_layers[-1]:
        needs = "the last chunk must hold a layer, or its prediction module is built without the indexer"
        yield Rule("sparse_mtp_follows_a_layer", False, needs)
    starts = [start for start in accumulate(pipeline.stage_layers[:-1]) if start < model.num_layers]
    firsts = (model.attention_of(model.layers[start]) for start in starts)
    if any(attention and attention.indexer and attention.indexer.borrowed for attention in firsts):
        yield Rule("chunks_start_with_an_indexer", False, "a chunk cannot borrow an earlier chunk's choice of keys")


def _compressed(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, mesh = candidate.math, candidate.stack, candidate.axes.mesh
    needs = "compressed attention has no tp, and cp only under Megatron's packing scheduler, which is not planned"
    yield Rule("compressed_attention_is_whole", math.all_of(mesh.tp == 1, mesh.cp == 1), needs, ("tp", "cp"))
    if stack.style.fused_sparse and candidate.gpu.generation in ("ampere", "ada"):
        yield Rule("compressed_kernels_need_hopper", False, "compressed attention's kernels need Hopper or later")
    if "core_attn" in stack.recompute_modules:
        needs = "compressed attention cannot recompute core_attn"
        yield Rule("compressed_core_is_kept", candidate.axes.micro.recompute != RecomputeMode.selective, needs)
    if isinstance(stack.offload.activations, tuple) and "qkv_linear" in stack.offload.activations:
        yield Rule("compressed_inputs_stay", False, "compressed attention cannot offload qkv_linear")
