"""What torchtitan's blocks cannot compute."""

import math
from collections.abc import Iterator

from pydantic import BaseModel

from ....models.architecture.model import Architecture
from ....models.architecture.numerics import Numerics
from ....models.base.errors import InputError
from .blocks import rope_block

DELTA_HEAD_DIMS = (64, 128)  # of attn-gym's kernels, for keys and values alike
# Neither moves a result by more than rounding does.
HARMLESS_FAMILY_KEYS = frozenset({"moe_norm_min", "enable_moe_fp32_combine"})

# The fields that the recipe builds, or that a check below reads. Any other is refused unless it has its default, so
# that a field which is added later cannot be dropped silently.
KNOWN_FIELDS = {
    "Architecture": "name family hidden_size vocab_size layers attention mlp_size gated_mlp activation mlp_bias "
    "experts norm norm_bias norm_placement parallel_residual residual_dropout tied_embeddings learned_positions "
    "logit_softcap mtp_layers mtp_layer max_positions numerics gated_delta",
    "Layer": "moe window mixer feed_forward",
    "Attention": "num_heads num_kv_heads head_dim qkv_bias output_bias qk_norm sinks rotary fused_qkv softcap dropout "
    "chunked latent output_gate",
    "Experts": "count top_k mlp_size shared_mlp_size shared_gate bias router_bias groups top_groups",
    "GatedDelta": "key_heads value_heads key_dim value_dim conv_kernel",
    "Numerics": "norm_epsilon zero_centered_norm init_std embedding_scale padding_token rope local_rope "
    "layers_without_rope alibi_max_bias attention_scale attention_scale_by_layer fp32_attention_scores "
    "temperature_tuning clip_qkv attention_softcap logit_softcap attention_dropout residual_dropout embedding_dropout "
    "swiglu_limit swiglu_alpha router family_keys not_carried assumed",
}
# DeepSeek-V4's blocks add these.
COMPRESSED_FIELDS = "attention_variants variant hyper_connections indexer compressed compressed_rope"
COMPRESSED_FAMILY_KEYS = frozenset({"num_hash_layers", "hc_eps"})
INDEXED_RATIO = 4  # layers of this compression have an indexer, and no others
FIELD_MEANINGS = {
    "attention_variants": "attention of several shapes",
    "variant": "attention of several shapes",
    "kimi_delta": "Kimi-Linear's delta attention (torchtitan's is Kimi K3's, with a bounded decay and another gate)",
    "mamba2": "Mamba-2",
    "hyper_connections": "hyper-connections",
    "ngram_embedding": "n-gram embeddings",
    "ngram_rows": "n-gram embeddings",
    "per_layer_embedding": "per-layer embeddings",
    "mlp_size": "dense MLPs of several widths",
    "value_head_dim": "values of another width than the keys",
    "keys_are_values": "keys that are also the values",
    "value_norm": "a norm on the values",
    "borrows_kv": "keys and values from an earlier layer",
    "indexer": "sparse attention with an indexer",
    "compressed": "compressed attention",
    "compressed_rope": "compressed attention",
    "latent_size": "latent experts",
    "own_norms": "experts with norms of their own",
    "sigmoid_gate": "a sigmoid gate on Gated DeltaNet",
    "residual_scale": "scaled residual branches",
    "logit_divisor": "scaled logits",
    "query_scaling": "queries scaled by their position",
    "value_scale": "scaled values",
    "own_config": "a family that was read from transformers' modules",
}


def refuse_missing_features(model: Architecture, numerics: Numerics) -> None:
    features = _block_features(model, numerics) | _attention_features(model, numerics)
    features |= _position_features(model, numerics) | _expert_features(model, numerics)
    features |= _compressed_features(model, numerics) if model.attention.compressed else _hybrid_features(model)
    missing = [*_unknown_fields(model, numerics), *(feature for feature, present in features.items() if present)]
    if missing:
        raise InputError(
            f"the torchtitan recipe cannot build this model. It lacks: {'; '.join(dict.fromkeys(missing))}",
            field="model",
            fix="Search again with another software.framework. With transformers, the model's own code runs.",
        )


def _unknown_fields(model: Architecture, numerics: Numerics) -> Iterator[str]:
    compressed = bool(model.attention.compressed)
    parts: list[BaseModel | None] = [model, *model.layer_kinds, *model.attentions, model.experts, model.gated_delta]
    for part in filter(None, [*parts, numerics]):
        known = KNOWN_FIELDS[type(part).__name__].split() + COMPRESSED_FIELDS.split() * compressed
        for name, field in type(part).model_fields.items():
            if name not in known and getattr(part, name) != field.default:
                yield FIELD_MEANINGS.get(name, name)
    keys = HARMLESS_FAMILY_KEYS | COMPRESSED_FAMILY_KEYS if compressed else HARMLESS_FAMILY_KEYS
    if not numerics.own_config:
        yield from (f"the config's {key}" for key, _ in numerics.family_keys if key not in keys)


def _compressed_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    """DeepSeek-V4's blocks come as a set, in which only the compression varies by layer."""
    experts, streams, layers, first = model.experts, model.hyper_connections, model.layer_kinds, model.attention
    shapes = {
        each.model_copy(update={"indexer": None, "compressed": each.compressed.model_copy(update={"ratio": 0})})
        if each.compressed
        else None
        for each in (first, *model.attentions)
    }
    ratios = {(each.compressed.ratio, each.indexer) for each in model.attentions if each.compressed}
    indexers = {indexer for _, indexer in ratios if indexer}
    last = model.attention_of(model.mtp_layer or model.layers[-1])
    ropes = filter(None, (numerics.rope, numerics.compressed_rope))
    return {
        "compressed attention of several shapes": len(shapes) > 1 or len(indexers) > 1,
        f"an indexer at another compression than {INDEXED_RATIO}, or none there": any(
            (ratio == INDEXED_RATIO) != bool(indexer) or ratio == 1 for ratio, indexer in ratios
        ),
        "a shared or pooling indexer": any(each.borrowed or each.pooling > 1 for each in indexers),
        "compressed attention without sinks, a window and experts in every layer": not first.sinks
        or not all(layer.window and layer.moe for layer in layers),
        "compressed attention with biases or Gated DeltaNet": first.qkv_bias or first.output_bias or model.gated_delta,
        "compressed attention without DeepSeek-V4's hyper-connections": not streams or streams.gate_rank,
        "compressed attention beside expert groups, a router's bias or another shared expert": experts
        and (
            experts.top_groups < experts.groups
            or experts.router_bias
            or experts.shared_gate
            or experts.shared_mlp_size % experts.mlp_size
        ),
        "YaRN's factor in compressed attention": any(not math.isclose(rope_block(model, r).gain, 1) for r in ropes),
        "multi-token prediction over compressed keys": model.mtp_layers
        and last
        and last.compressed
        and last.compressed.ratio,
    }


def _hybrid_features(model: Architecture) -> dict[str, object]:
    """Qwen3.5's blocks come as a set: gated attention, Gated DeltaNet, and norms that scale by 1 + weight."""
    attention, delta, layers = model.attention, model.gated_delta, model.layer_kinds
    predicting = model.mtp_layer or model.layers[-1]
    extras = attention.qkv_bias or attention.output_bias or attention.sinks or any(layer.window for layer in layers)
    return {
        "layers with only a mixer or only a feed-forward": not all(each.mixer and each.feed_forward for each in layers),
        "Gated DeltaNet without gated attention": delta and not attention.output_gate,
        "Gated DeltaNet whose keys and values are not both 64 or both 128 wide": delta
        and not (delta.key_dim == delta.value_dim and delta.key_dim in DELTA_HEAD_DIMS),
        "gated attention with biases, sinks or windows, or without a norm on each head": attention.output_gate
        and (extras or attention.qk_norm != "head"),
        "multi-token prediction with sinks, Gated DeltaNet or a layer of its own kind": model.mtp_layers
        and (attention.sinks or predicting.mixer != "attention" or predicting not in model.layers),
    }


def _is_gpt_oss(model: Architecture) -> bool:
    """Its blocks come as a set: sinks, and clamped experts with biases."""
    return model.attention.sinks and not model.attention.compressed


def _block_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    sinks, gated = _is_gpt_oss(model), model.attention.output_gate
    activation = "bounded_silu" if model.attention.compressed else "clamped_silu" if sinks else "silu"
    dropouts = (numerics.attention_dropout, numerics.residual_dropout, numerics.embedding_dropout)
    return {
        "LayerNorm": model.norm == "layer",
        "norms with a bias": model.norm_bias and model.norm != "layer",
        "norms that scale by 1 + weight": numerics.zero_centered_norm and not gated,
        "gated attention with plain norms": gated and not numerics.zero_centered_norm,
        "norms after attention and the MLP": model.norm_placement != "pre",
        "attention and the MLP in parallel": model.parallel_residual,
        "an MLP without a gate": not model.gated_mlp,
        f"the {model.activation} activation": model.activation != activation,
        "MLP biases": model.mlp_bias and not sinks,
        "dropout": model.residual_dropout or model.attention.dropout or any(dropouts),
        "scaled embeddings": numerics.embedding_scale != 1,
        "soft-capped logits": model.logit_softcap,
    }


def _attention_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    attention, scale = model.attention, numerics.attention_scale
    normed, windows = attention.qk_norm != "none", {layer.window for layer in model.layers} - {None}
    return {
        "soft-capped attention scores": attention.softcap,
        "chunked attention": attention.chunked,
        "sliding windows of several sizes": len(windows) > 1,
        "a query and key norm across all heads": attention.qk_norm == "full",
        "a query and key norm without weights": attention.qk_norm == "unweighted",
        "clipped queries, keys and values": numerics.clip_qkv,
        "attention temperature tuning": numerics.temperature_tuning,
        "an attention scale other than head_dim ** -0.5": numerics.attention_scale_by_layer
        or (scale and not math.isclose(scale, attention.head_dim**-0.5)),
        "latent attention with biases, windows, sinks or a query and key norm": attention.latent
        and (attention.qkv_bias or attention.output_bias or windows or attention.sinks or normed),
        "attention sinks with a query and key norm, or with dense layers": attention.sinks
        and (normed or not all(layer.moe for layer in model.layers)),
    }


def _position_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    rope, attention = numerics.rope, model.attention
    always_rotates = attention.latent or attention.sinks or attention.output_gate
    features: dict[str, object] = {
        "learned positions": model.learned_positions,
        "ALiBi": numerics.alibi_max_bias,
        "layers without RoPE": (numerics.layers_without_rope and always_rotates)
        or not (rope or model.learned_positions or numerics.alibi_max_bias),
        "another RoPE in the layers with a window": numerics.local_rope,
        "RoPE on part of a head": rope and rope.fraction != 1 and not attention.output_gate,
    }
    if rope and (scaling := rope.scaling):
        features[f"{scaling.kind} RoPE scaling"] = scaling.kind not in ("llama3", "yarn")
        features["YaRN with a factor below 1"] = scaling.kind == "yarn" and scaling.factor < 1
    return features


def _expert_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    experts, router = model.experts, numerics.router
    if not experts:
        return {}
    assert router is not None
    # The balancing bias came with DeepSeek-V3, as did ranking a group by its two best experts.
    by_best_expert = not router.balancing_bias or experts.count // experts.groups < 2
    return {
        "expert biases without attention sinks, or the reverse": experts.bias != _is_gpt_oss(model),
        "a shared expert beside attention sinks": experts.shared_mlp_size and _is_gpt_oss(model),
        "router scores on the experts' inputs": router.weights_inputs,
        f"{router.score} router scores": router.score == "sqrtsoftplus" and not model.attention.compressed,
        "router jitter": router.jitter,
        "expert groups ranked by their best expert": experts.top_groups < experts.groups and by_best_expert,
    }
