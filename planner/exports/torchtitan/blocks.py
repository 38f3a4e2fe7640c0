"""Which of torchtitan's blocks compute a model, and what they cannot compute."""

import math
from typing import NamedTuple

from ....models.architecture.model import Architecture
from ....models.architecture.numerics import Numerics, Rope, RopeScaling
from ....models.base.errors import InputError

PACKAGES = {"DeepSeekV3": "deepseek_v3", "GptOss": "gpt_oss", "Llama3": "llama3", "Qwen3": "qwen3"}


class RopeBlock(NamedTuple):
    kind: str  # the class
    arguments: dict[str, object]
    gain: float  # on cos and sin: the share of YaRN's attention factor that torchtitan's attention does not apply
    latent_mscale: float


def family_of(model: Architecture, rope: Rope) -> str:
    """Qwen3's classes are the most general. Llama 3's convert checkpoints to the rotation that its scaling needs."""
    attention = model.attention
    if attention.latent:
        return "DeepSeekV3"
    if attention.sinks:
        return "GptOss"
    plain = not (model.experts or attention.qkv_bias or attention.output_bias or attention.qk_norm != "none")
    return "Llama3" if plain and _has_llama3_scaling(rope) and not rope.interleaved else "Qwen3"


def rope_block(model: Architecture, rope: Rope) -> RopeBlock:
    """Only ComplexRoPE has Llama 3's scaling. It pairs neighbours: the same model, with each head's rows reordered."""
    kind = "ComplexRoPE" if rope.interleaved or _has_llama3_scaling(rope) else "CosSinRoPE"
    latent, scaling = model.attention.latent, rope.scaling
    arguments: dict[str, object] = {"dim": latent.rope_dim if latent else model.attention.head_dim, "theta": rope.base}
    if scaling is None:
        return RopeBlock(kind, arguments, 1.0, 0.0)
    if scaling.kind == "llama3":
        arguments |= {
            "scaling": "llama",
            "scaling_factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_max_positions,
        }
        return RopeBlock(kind, arguments, 1.0, 0.0)
    arguments |= {
        "scaling": "yarn",
        "rope_factor": scaling.factor,
        "beta_fast": scaling.beta_fast,
        "beta_slow": scaling.beta_slow,
        "original_seq_len": scaling.original_max_positions,
        "truncate": scaling.truncate,
    }
    applied = _yarn_magnitude(scaling) if model.attention.sinks else 1.0
    return RopeBlock(kind, arguments, _yarn_attention_factor(scaling) / applied, scaling.mscale_all_dim or 0.0)


def refuse_missing_features(model: Architecture, numerics: Numerics) -> None:
    features = _block_features(model, numerics) | _attention_features(model, numerics)
    features |= _position_features(model, numerics) | _expert_features(model, numerics)
    if missing := [feature for feature, present in features.items() if present]:
        raise InputError(
            f"torchtitan's blocks cannot build this model. They lack: {'; '.join(missing)}",
            field="model",
            fix="Search again with another software.framework. With transformers, the model's own code runs.",
        )


def _has_llama3_scaling(rope: Rope) -> bool:
    return rope.scaling is not None and rope.scaling.kind == "llama3"


def _yarn_magnitude(scaling: RopeScaling, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(max(scaling.factor, 1)) + 1


def _yarn_attention_factor(scaling: RopeScaling) -> float:
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return _yarn_magnitude(scaling, scaling.mscale) / _yarn_magnitude(scaling, scaling.mscale_all_dim)
    return _yarn_magnitude(scaling)


def _block_features(model: Architecture, numerics: Numerics) -> dict[str, object]:
    sinks = model.attention.sinks
    dropouts = (numerics.attention_dropout, numerics.residual_dropout, numerics.embedding_dropout)
    return {
        "LayerNorm": model.norm == "layer",
        "norms with a bias": model.norm_bias and model.norm != "layer",
        "norms that scale by 1 + weight": numerics.zero_centered_norm,
        "norms after attention and the MLP": model.norm_placement != "pre",
        "attention and the MLP in parallel": model.parallel_residual,
        "an MLP without a gate": not model.gated_mlp,
        f"the {model.activation} activation": model.activation != ("clamped_silu" if sinks else "silu"),
        "MLP biases": model.mlp_bias and not sinks,
        "dropout": model.residual_dropout or model.attention.dropout or any(dropouts),
        "scaled embeddings": numerics.embedding_scale != 1,
        "soft-capped logits": model.logit_softcap,
        "multi-token prediction without latent attention": model.mtp_layers and not model.attention.latent,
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
    rope = numerics.rope
    features: dict[str, object] = {
        "learned positions": model.learned_positions,
        "ALiBi": numerics.alibi_max_bias,
        "layers without RoPE": numerics.layers_without_rope
        or not (rope or model.learned_positions or numerics.alibi_max_bias),
        "another RoPE in the layers with a window": numerics.local_rope,
        "RoPE on part of a head": rope and rope.fraction != 1,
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
        "expert biases without attention sinks, or the reverse": experts.bias != model.attention.sinks,
        "a shared expert beside attention sinks": experts.shared_mlp_size and model.attention.sinks,
        "router scores on the experts' inputs": router.weights_inputs,
        "router jitter": router.jitter,
        "expert groups ranked by their best expert": experts.top_groups < experts.groups and by_best_expert,
    }
