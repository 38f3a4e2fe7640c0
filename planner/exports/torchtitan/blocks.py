"""Which of torchtitan's blocks compute a model."""

import math
from typing import NamedTuple

from ....models.architecture.model import Architecture
from ....models.architecture.numerics import Rope, RopeScaling

PACKAGES = {
    "DeepSeekV4": "deepseek_v4",
    "DeepSeekV3": "deepseek_v3",
    "GptOss": "gpt_oss",
    "Llama3": "llama3",
    "Qwen3": "qwen3",
    "Qwen35": "qwen3_5",
}


class RopeBlock(NamedTuple):
    kind: str  # the class
    arguments: dict[str, object]
    gain: float  # on cos and sin: the share of YaRN's attention factor that torchtitan's attention does not apply
    latent_mscale: float


def family_of(model: Architecture, rope: Rope) -> str:
    """Qwen3's classes are the most general. Llama 3's convert checkpoints to the rotation that its scaling needs."""
    attention = model.attention
    if attention.compressed:
        return "DeepSeekV4"
    if attention.latent:
        return "DeepSeekV3"
    if attention.sinks:
        return "GptOss"
    if attention.output_gate:
        return "Qwen35"
    plain = not (
        model.experts or model.mtp_layers or attention.qkv_bias or attention.output_bias or attention.qk_norm != "none"
    )
    return "Llama3" if plain and _has_llama3_scaling(rope) and not rope.interleaved else "Qwen3"


def rope_block(model: Architecture, rope: Rope) -> RopeBlock:
    """Only ComplexRoPE has Llama 3's scaling. It pairs neighbours: the same model, with each head's rows reordered."""
    kind = "ComplexRoPE" if rope.interleaved or _has_llama3_scaling(rope) else "CosSinRoPE"
    latent, scaling = model.attention.latent or model.attention.compressed, rope.scaling
    rotated = latent.rope_dim if latent else model.attention.head_dim
    arguments: dict[str, object] = {"dim": int(rotated * rope.fraction), "theta": rope.base}
    if scaling is None or scaling.kind not in ("llama3", "yarn"):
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
    applied = _yarn_magnitude(scaling) if model.attention.sinks and not latent else 1.0
    return RopeBlock(kind, arguments, _yarn_attention_factor(scaling) / applied, scaling.mscale_all_dim or 0.0)


def trains_router_bias(model: Architecture) -> bool:
    """ERNIE counts its balancing bias among its parameters, but no gradient reaches it."""
    return bool(model.experts and model.experts.router_bias) and model.family != "ernie4_5_moe"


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
