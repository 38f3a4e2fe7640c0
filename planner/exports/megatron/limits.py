"""What Megatron's stock layers cannot compute, whatever the flags."""

from collections.abc import Iterator
from math import isclose

from ....models.architecture.model import Architecture
from ....models.architecture.numerics import Numerics, Rope, Router
from ....models.base.errors import InputError
from ....models.frameworks.megatron_layers import needs_hybrid_model
from ....models.layers.moe import Experts
from .mixer_flags import COMPRESSED_SYMBOLS, INDEXER_LOSS_COEFFICIENT, index_sharing, symbols
from .model_flags import scores_sum_to_one

QUICK_GELU_ALPHA = 1.702
LLAMA3_RAMP = (1, 4, 8192)  # its low and high frequency factors, and its original length

Feature = tuple[str, object]  # a name, and whether the model has it


def refuse_unbuildable(model: Architecture, numerics: Numerics, seq_len: int) -> None:
    features = [*_blocks(model, numerics), *_attention(model, numerics), *_positions(model, numerics, seq_len)]
    features += [*_mixers(model), *(_hybrid(model, numerics) if needs_hybrid_model(model) else ())]
    if model.experts and numerics.router:
        features += _routing(model.experts, numerics.router)
    if missing := [name for name, present in features if present]:
        raise InputError(
            f"Megatron-LM cannot build this model, which has: {'; '.join(missing)}",
            field="model",
            fix="Plan it with another software.framework, or write a layer spec of your own and give it this layout.",
        )


def differences(model: Architecture, numerics: Numerics) -> Iterator[str]:
    """Where Megatron trains the same layers, but not quite as transformers does."""
    if numerics.embedding_dropout != numerics.residual_dropout:
        rates = f"{numerics.residual_dropout:g}, where the config has {numerics.embedding_dropout:g}"
        yield f"Megatron drops out embeddings at the layers' rate of {rates}."
    if model.mamba2 and (numerics.time_step_least or numerics.time_step_most):
        yield "Megatron does not clamp Mamba-2's time steps, as transformers does for this config."
    if any(attention.indexer for attention in model.attentions):
        yield f"The indexer trains by Megatron's sparse loss, at {INDEXER_LOSS_COEFFICIENT}: the config has no weight."
    if (experts := model.experts) and numerics.router and experts.top_groups < experts.groups:
        theirs, own = experts.top_k // experts.top_groups, 1 if numerics.router.score == "softmax" else 2
        if theirs != own:
            yield f"Megatron ranks a group of experts by its {theirs} best scores, where transformers takes {own}."


def _blocks(model: Architecture, numerics: Numerics) -> Iterator[Feature]:
    attention, experts, activation = model.attention, model.experts, model.activation
    yield "norms after attention and the MLP", model.norm_placement != "pre"
    yield "attention and the MLP in parallel", model.parallel_residual
    yield "LayerNorm without a bias", model.norm == "layer" and not model.norm_bias
    yield "RMSNorm with a bias", model.norm != "layer" and model.norm_bias
    yield "scaled embeddings", numerics.embedding_scale != 1
    yield "scaled additions to the residual stream", numerics.residual_scale != 1
    yield "scaled logits", numerics.logit_divisor != 1
    yield "soft-capped logits", model.logit_softcap
    yield "embeddings for each layer", model.per_layer_embedding
    yield "n-gram embeddings", model.ngram_embedding
    yield "gated residual streams", model.hyper_connections and model.hyper_connections.gate_rank
    yield "MLPs of several widths", any(layer.mlp_size not in (None, model.mlp_size) for layer in model.layer_kinds)
    yield "a clamped SwiGLU without experts", activation == "bounded_silu" and not experts
    yield "constants that were not read, as it came through transformers' modules", numerics.own_config
    if model.gated_mlp:
        exact = activation in ("silu", "bounded_silu") or numerics.swiglu_alpha == QUICK_GELU_ALPHA
    else:  # the tanh approximation exists only in the kernel that also adds a bias
        exact = activation in ("gelu", "relu2") or (activation in ("gelu_tanh", "gelu_new") and model.mlp_bias)
    yield f"the {'gated ' * model.gated_mlp}{activation} activation", not exact
    biases = {attention.output_bias, *([experts.bias, experts.router_bias] if experts else [])}
    if any(layer.dense for layer in model.layers):
        biases.add(model.mlp_bias)
    yield "biases in only some linear layers", len(biases) > 1 or (attention.output_bias and not attention.qkv_bias)
    yield "biases beside a shared expert", experts and experts.shared_mlp_size and (model.mlp_bias or any(biases))


def _attention(model: Architecture, numerics: Numerics) -> Iterator[Feature]:
    attention, windows = model.attention, {layer.window for layer in model.layers} - {None}
    yield "soft-capped attention scores", attention.softcap  # it has a flag, which Transformer Engine 2.17 fails on
    yield "chunked attention", attention.chunked and windows
    yield "windows of several sizes", len(windows) > 1
    yield "a query and key norm across all heads", attention.qk_norm == "full"
    yield "a query and key LayerNorm without a bias", attention.qk_norm == "head" and model.norm == "layer"
    yield "clipped queries, keys and values", numerics.clip_qkv
    yield "attention temperature tuning", numerics.temperature_tuning
    yield "queries scaled by their position", numerics.query_scaling
    yield "scaled values", numerics.value_scale != 1
    yield "values of another width than the keys", not attention.latent and attention.value_dim != attention.head_dim
    yield "keys that are also the values", any(each.keys_are_values for each in model.attentions)
    yield "a norm of the values", any(each.value_norm for each in model.attentions)
    yield "keys and values shared between layers", any(each.borrows_kv for each in model.attentions)
    kinds = {each.model_copy(update={"indexer": None, "compressed": None}) for each in model.attentions}
    yield "attention of several shapes", kinds - {attention.model_copy(update={"indexer": None, "compressed": None})}
    yield "attention scores scaled by the layer's number", numerics.attention_scale_by_layer
    usual = attention.head_dim**-0.5
    yield "an attention scale other than 1 / sqrt(head_dim)", not isclose(numerics.attention_scale or usual, usual)
    if latent := attention.latent:
        yield "latent attention without a query rank (Megatron adds a query norm)", not latent.query_rank
        yield "biases in latent attention", attention.qkv_bias
        yield "gated latent attention", attention.output_gate
        yield "latent attention without RoPE", not attention.rotary


def _mixers(model: Architecture) -> Iterator[Feature]:
    attention, last = model.attention, model.layers[-1]
    yield "Kimi delta attention (no flag sets kda_two_stage_gates, its low-rank gates)", model.kimi_delta
    if mamba := model.mamba2:
        yield "a Mamba-2 convolution other than 4 wide with a bias", (mamba.conv_kernel, mamba.conv_bias) != (4, True)
        yield "biases in Mamba-2's projections", mamba.bias
    indexed = any(each.indexer for each in model.attentions)
    if attention.compressed:
        ratios = {each.compressed.ratio for each in model.attentions if each.compressed}
        yield "keys compressed by other ratios than 4 and 128", ratios - set(COMPRESSED_SYMBOLS)
    elif indexed:
        yield "an indexer without latent attention", not attention.latent
        yield "indexers in an irregular pattern", attention.latent and not index_sharing(model)
        yield (
            "an indexer beside recurrent layers",
            attention.latent and (model.gated_delta or needs_hybrid_model(model)),
        )
    unlike = model.mtp_layers and (model.mtp_layer or last) != last
    yield "a prediction module unlike the last layer", unlike and not needs_hybrid_model(model)


def _hybrid(model: Architecture, numerics: Numerics) -> Iterator[Feature]:
    """HybridModel counts half layers, and takes fewer of RoPE's settings."""
    attention = model.attention
    yield "both whole layers and half layers", len({len(symbols(model, layer)) for layer in model.layers}) > 1
    if not attention.compressed:
        yield "windows in a hybrid", any(layer.window for layer in model.layers)
        yield "scaled RoPE in a hybrid", numerics.rope and numerics.rope.scaling and not attention.latent
        yield "RoPE in only some attention layers of a hybrid", numerics.rope and numerics.layers_without_rope


def _positions(model: Architecture, numerics: Numerics, seq_len: int) -> Iterator[Feature]:
    learned = model.learned_positions
    yield "ALiBi", numerics.alibi_max_bias
    yield f"{learned} learned positions for a train.seq_len of {seq_len}", 0 < learned < seq_len
    yield "multi-token prediction with learned positions", learned and model.mtp_layers
    yield "a second RoPE for the layers with a window", numerics.local_rope
    if numerics.compressed_rope:
        yield from _rope(numerics.compressed_rope.model_copy(update={"fraction": 1.0}), latent=True)
    elif numerics.rope:
        yield from _rope(numerics.rope, latent=model.attention.latent is not None)
        yield "latent attention with layers without RoPE", model.attention.latent and numerics.layers_without_rope


def _rope(rope: Rope, latent: bool) -> Iterator[Feature]:
    yield "a RoPE base that is not a whole number", rope.base % 1
    yield "partial RoPE in latent attention", latent and rope.fraction < 1
    if not (scaling := rope.scaling):
        return
    if scaling.kind == "yarn":
        ramp = scaling.beta_fast, scaling.beta_slow, scaling.truncate
        yield "latent attention with a YaRN ramp other than beta_fast 32, beta_slow 1", latent and ramp != (32, 1, True)
        yield "a YaRN attention_factor without scaling", scaling.factor <= 1 and (scaling.attention_factor or 1) != 1
    elif latent or scaling.kind not in ("llama3", "linear"):
        yield f"{scaling.kind} RoPE scaling", True
    elif scaling.kind == "linear":
        yield "a linear RoPE factor that is not a whole number", scaling.factor % 1
    else:
        stated = scaling.low_freq_factor, scaling.high_freq_factor, scaling.original_max_positions
        yield "llama3 RoPE scaling with a ramp other than Llama 3's", stated != LLAMA3_RAMP


def _routing(experts: Experts, router: Router) -> Iterator[Feature]:
    normalized, single = scores_sum_to_one(router), experts.top_k == 1
    yield "a router whose one chosen score is normalised", single and normalized
    raw = router.score != "softmax" and not (normalized or single)
    yield f"a {router.score} router whose scores are not normalised", raw
    yield "norms of the experts' own", experts.own_norms
    yield "a balancing bias in a softmax router", router.score == "softmax" and router.balancing_bias
    yield "scores on the inputs of several experts", router.weights_inputs and not single
