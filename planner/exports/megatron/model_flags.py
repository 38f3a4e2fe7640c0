"""The flags that say what a model computes. They are exact for a model in which `limits` finds nothing."""

from collections.abc import Iterator
from math import log

from ....models.architecture.model import Architecture
from ....models.architecture.numerics import Numerics, RopeScaling, Router
from ....models.frameworks.megatron_layers import hash_layers, needs_hybrid_model
from ....models.layers.moe import Experts
from .mixer_flags import mixer_flags, symbols
from .table import flags_for, flags_of
from .words import Flag, layer_pattern


def model_flags(model: Architecture, numerics: Numerics, seq_len: int, padded_vocab_size: int) -> Iterator[Flag]:
    hybrid = needs_hybrid_model(model)
    yield "--num-layers", sum(len(symbols(model, layer)) for layer in model.layers) if hybrid else model.num_layers
    if hybrid:
        yield "--spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"
    yield from flags_of("model", model, "hidden_size", "mlp_size", "vocab_size")
    yield "--padded-vocab-size", padded_vocab_size  # or the tokenizer's size would count
    yield from _positions(model, numerics)
    yield "--max-position-embeddings", model.learned_positions or max(model.max_positions or 0, seq_len)
    yield "--normalization", "LayerNorm" if model.norm == "layer" else "RMSNorm"
    yield from flags_of("numerics", numerics, "norm_epsilon", "zero_centered_norm")
    yield from _activation(model, numerics)
    yield from flags_of("attention", model.attention, "output_bias")  # one switch gives every linear layer a bias
    if not model.tied_embeddings:
        yield ("--untie-embeddings-and-output-weights",)
    yield from flags_of("numerics", numerics, "init_std", "residual_dropout")
    yield from flags_for("model.mtp_layers", model.mtp_layers or None)
    yield from _attention(model, numerics)
    yield from mixer_flags(model, numerics, hybrid)
    if model.experts and numerics.router:
        yield from _experts(model, model.experts)
        yield from _router(numerics.router)


def _activation(model: Architecture, numerics: Numerics) -> Iterator[Flag]:
    if model.activation == "clamped_silu":
        yield from (("--quick-geglu",), ("--glu-linear-offset", 1.0))
    elif model.gated_mlp:
        yield ("--swiglu",)
    elif model.activation == "relu2":
        yield ("--squared-relu",)
    elif model.activation == "gelu":  # the fused kernel is the tanh approximation
        yield ("--no-bias-gelu-fusion",)
    yield from flags_of("numerics", numerics, "swiglu_limit")


def _positions(model: Architecture, numerics: Numerics) -> Iterator[Flag]:
    if not (rope := numerics.rope):
        yield "--position-embedding-type", "learned_absolute" if model.learned_positions else "none"
        return
    # Under compressed attention only the layers that compress scale their RoPE, and a width says how much rotates.
    scaling, latent = (numerics.compressed_rope or rope).scaling, model.attention.latent or model.attention.compressed
    yarn = scaling if scaling and scaling.kind == "yarn" else None
    yield "--position-embedding-type", "yarn" if yarn and not latent else "rope"
    yield "--rotary-base", round(rope.base)
    if rope.fraction < 1 and not model.attention.compressed:
        yield "--rotary-percent", rope.fraction
    if latent:  # its fused kernel takes only YaRN, which is plain RoPE at the default factor of 1
        yield "--rope-type", "yarn"
    elif rope.interleaved:
        yield ("--rotary-interleaved",)
    if yarn:
        yield from _yarn(yarn, latent is not None)
    elif scaling and scaling.kind == "llama3":
        yield from (("--use-rope-scaling",), ("--rope-scaling-factor", scaling.factor))
    elif scaling and scaling.kind == "linear":
        yield "--rotary-seq-len-interpolation-factor", round(scaling.factor)
    if numerics.layers_without_rope:
        yield "--no-rope-freq", layer_pattern(at in numerics.layers_without_rope for at in range(model.num_layers))


def _yarn(yarn: RopeScaling, latent: bool) -> Iterator[Flag]:
    """Megatron scales cos and sin by g(mscale) / g(mscale_all_dim), where g(m) = 1 + m * slope."""
    all_dim, slope = yarn.mscale_all_dim or 0.0, 0.1 * log(yarn.factor)
    mscale = yarn.mscale
    if slope > 0 and (yarn.attention_factor or not (mscale and all_dim)):  # transformers then takes another factor
        wanted = yarn.attention_factor or 1 + slope
        mscale = round((wanted * (1 + all_dim * slope) - 1) / slope, 9)
    yield from (("--rotary-scaling-factor", yarn.factor), ("--mscale", 1.0 if mscale is None else mscale))
    yield "--mscale-all-dim", all_dim
    if latent:
        yield "--original-max-position-embeddings", yarn.original_max_positions
        return
    yield "--yarn-original-max-position-embeddings", yarn.original_max_positions
    yield from (("--yarn-beta-fast", yarn.beta_fast), ("--yarn-beta-slow", yarn.beta_slow))
    if not yarn.truncate:
        yield ("--no-yarn-correction-range-round-to-int",)


def _attention(model: Architecture, numerics: Numerics) -> Iterator[Flag]:
    attention = model.attention
    yield from flags_of("attention", attention, "num_heads")
    yield "--kv-channels", attention.value_dim
    yield from flags_of("numerics", numerics, "attention_dropout")
    if attention.compressed:
        return
    yield from flags_of("attention", attention, "output_gate")
    if latent := attention.latent:
        yield ("--multi-latent-attention",)
        yield from flags_of("latent", latent, "query_rank", "kv_rank")
        yield "--qk-head-dim", attention.head_dim - latent.rope_dim
        yield from flags_of("latent", latent, "rope_dim", "value_dim")
    elif attention.num_kv_heads != attention.num_heads:
        yield from (("--group-query-attention",), ("--num-query-groups", attention.num_kv_heads))
    if attention.latent or attention.qk_norm == "head":  # under MLA, it adds the norms of the two latents
        yield ("--qk-layernorm",)
    elif attention.qk_norm == "unweighted":
        yield ("--qk-l2-norm",)
    if attention.qkv_bias and not attention.output_bias:
        yield ("--add-qkv-bias",)
    if attention.sinks:
        yield "--softmax-type", "learnable"
    yield from flags_of("numerics", numerics, "fp32_attention_scores")
    if windows := [layer.window for layer in model.layers if layer.window]:
        yield "--window-size", f"{max(windows) - 1},0"  # keys to the left and right of the query's own
        if len(windows) < model.num_layers:
            yield "--window-attn-skip-freq", layer_pattern(bool(layer.window) for layer in model.layers)


def _experts(model: Architecture, experts: Experts) -> Iterator[Flag]:
    yield from flags_of("experts", experts, "count", "top_k", "mlp_size")
    if not needs_hybrid_model(model):
        is_moe = [layer.moe for layer in model.layers]
        yield "--moe-layer-freq", 1 if all(is_moe) else layer_pattern(is_moe)
    yield from flags_of("experts", experts, "latent_size")
    if hashed := hash_layers(model):
        yield "--moe-num-hash-layers", hashed
    if experts.top_groups < experts.groups:
        yield from flags_of("experts", experts, "groups", "top_groups")
    yield from flags_for("experts.shared_mlp_size", experts.shared_mlp_size or None)
    yield from flags_of("experts", experts, "shared_gate")
    if experts.bias:  # the grouped experts refuse that fusion when they have biases
        yield ("--no-bias-dropout-fusion",)


def scores_sum_to_one(router: Router) -> bool:
    return router.normalize_top_k or (router.score == "softmax" and not router.score_before_top_k)


def _router(router: Router) -> Iterator[Flag]:
    yield from flags_of("router", router, "score")
    if router.score == "softmax" and not scores_sum_to_one(router):
        yield ("--moe-router-pre-softmax",)
    if router.scale != 1:
        yield from flags_of("router", router, "scale")
    yield from flags_for("router.balancing_bias", router.balancing_bias and router.score != "softmax")
    yield from flags_of("router", router, "weights_inputs")
    if router.fp32_logits:
        yield "--moe-router-dtype", "fp32"
    yield from flags_for("router.jitter", router.jitter or None)
    if router.aux_loss_coefficient:
        yield "--moe-router-load-balancing-type", "seq_aux_loss" if router.aux_loss_per_sequence else "aux_loss"
        yield from flags_of("router", router, "aux_loss_coefficient")
    else:
        yield "--moe-router-load-balancing-type", "none"
