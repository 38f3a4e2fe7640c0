"""Numerics as config keys: what numerics.py and rope.py do, backwards.

RoPE is written as `rope_theta` and `rope_scaling`, since transformers 4 would ignore `rope_parameters` in silence.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope, Router
from .rope import SCALING_KEYS

Keys = dict[str, Any]

_MPT_ALIBI_MAX_BIAS = 8


def numerics_keys(family: str, numerics: Numerics) -> Keys:
    keys: Keys = {"initializer_range": numerics.init_std, "pad_token_id": numerics.padding_token}
    for part in _PARTS[family]:
        keys |= part(numerics)
    return keys


def ignored_by_transformers(model: Architecture, numerics: Numerics) -> Iterator[str]:
    """What is written, and what the family's code in transformers does not act on."""
    family, router = model.family, numerics.router
    if model.mtp_layers:
        yield "multi-token prediction"
    if router and router.aux_loss_coefficient:
        if family in ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "llama4"):
            yield "the router's auxiliary loss"
        elif not router.outputs_logits:
            yield "the router's auxiliary loss (until output_router_logits is set)"
    if router and router.balancing_bias:
        yield "updates of the router's balancing bias"
    if router and router.jitter and family == "llama4":
        yield "the router's jitter"
    if numerics.embedding_dropout and family in ("phi3", "mpt"):
        yield "the embedding's dropout"
    if family == "mpt" and numerics.residual_dropout != numerics.attention_dropout:
        yield "a residual dropout other than the attention's"
    if family == "mpt" and numerics.alibi_max_bias != _MPT_ALIBI_MAX_BIAS:
        yield f"an alibi_bias_max other than {_MPT_ALIBI_MAX_BIAS}"


def _named(**fields: str) -> Callable[[Numerics], Keys]:
    return lambda numerics: {key: getattr(numerics, name) for key, name in fields.items()}


def _router(**fields: str) -> Callable[[Numerics], Keys]:
    def part(numerics: Numerics) -> Keys:
        router: Router | None = numerics.router
        named = fields | {"output_router_logits": "outputs_logits"}
        return {key: getattr(router, name) for key, name in named.items()} if router else {}

    return part


def _scaling(rope: Rope) -> Keys:
    if (scaling := rope.scaling) is None:
        return {"rope_type": "default"}
    values = scaling.model_dump(mode="json", exclude_none=True)
    stated = {key: values[name] for name, key in SCALING_KEYS[scaling.kind].items() if name in values}
    return {"rope_type": scaling.kind, "factor": scaling.factor, **stated}


def _rope(numerics: Numerics, base_key: str = "rope_theta", fraction_key: str = "partial_rotary_factor") -> Keys:
    rope = numerics.rope or Rope()
    keys: Keys = {base_key: rope.base}
    if rope.scaling:
        keys["rope_scaling"] = _scaling(rope)
        if rope.scaling.kind == "dynamic":
            keys["max_position_embeddings"] = rope.scaling.original_max_positions
    return keys | ({fraction_key: rope.fraction} if rope.fraction < 1 else {})


def _partial_rope(numerics: Numerics) -> Keys:
    return _rope(numerics) | {"partial_rotary_factor": (numerics.rope or Rope()).fraction}


def _phi3_rope(numerics: Numerics) -> Keys:
    """Its default for the key outside `rope_scaling` would overrule the one within."""
    keys, key = _partial_rope(numerics), "original_max_position_embeddings"
    return keys | ({key: keys["rope_scaling"][key]} if key in keys.get("rope_scaling", ()) else {})


def _gpt_neox_rope(numerics: Numerics) -> Keys:
    return _rope(numerics, "rotary_emb_base", "rotary_pct") | {"rotary_pct": (numerics.rope or Rope()).fraction}


def _gemma3_rope(numerics: Numerics) -> Keys:
    local = numerics.local_rope or numerics.rope or Rope()
    keys = _rope(numerics) | {"rope_local_base_freq": local.base}
    if local.scaling:  # the older keys cannot say this
        keys["rope_parameters"] = {"full_attention": {"rope_type": "default"}, "sliding_attention": _scaling(local)}
    return keys


def _gemma(numerics: Numerics) -> Keys:
    keys = _named(attn_logit_softcapping="attention_softcap", final_logit_softcapping="logit_softcap")(numerics)
    return keys | ({"query_pre_attn_scalar": round(numerics.attention_scale**-2)} if numerics.attention_scale else {})


def _gpt2(numerics: Numerics) -> Keys:
    return {
        "layer_norm_epsilon": numerics.norm_epsilon,
        "scale_attn_weights": numerics.attention_scale is None,
        "scale_attn_by_inverse_layer_idx": numerics.attention_scale_by_layer,
        "reorder_and_upcast_attn": numerics.fp32_attention_scores,
        "attn_pdrop": numerics.attention_dropout,
    }


def _mpt(numerics: Numerics) -> Keys:
    attention = {
        "alibi": True,
        "alibi_bias_max": round(numerics.alibi_max_bias or _MPT_ALIBI_MAX_BIAS),
        "softmax_scale": numerics.attention_scale,
        "clip_qkv": numerics.clip_qkv,
    }
    rates = {"resid_pdrop": numerics.residual_dropout, "emb_pdrop": numerics.embedding_dropout}
    return {"layer_norm_epsilon": numerics.norm_epsilon, "attn_config": attention, **rates}


def _deepseek_v3(numerics: Numerics) -> Keys:
    return {"rope_interleave": (numerics.rope or Rope()).interleaved}


def _gpt_oss(numerics: Numerics) -> Keys:
    """Without `rope_scaling`, it would take its default YaRN."""
    swiglu = _named(swiglu_limit="swiglu_limit", swiglu_alpha="swiglu_alpha")(numerics)
    return swiglu | {"rope_scaling": _scaling(numerics.rope or Rope())}


def _llama4(numerics: Numerics) -> Keys:
    if (tuning := numerics.temperature_tuning) is None:
        return {"attn_temperature_tuning": False}
    return {"attn_temperature_tuning": True, "attn_scale": tuning.scale, "floor_scale": tuning.floor_positions}


_DECODER = _named(rms_norm_eps="norm_epsilon", attention_dropout="attention_dropout")
_LLAMA = (_DECODER, _rope)
_DROPOUTS = _named(resid_pdrop="residual_dropout", embd_pdrop="embedding_dropout")
_GPT_NEOX = _named(
    layer_norm_eps="norm_epsilon", attention_dropout="attention_dropout", hidden_dropout="residual_dropout"
)
_AUX_LOSS = {"router_aux_loss_coef": "aux_loss_coefficient"}
_JITTERED_ROUTER = _router(router_jitter_noise="jitter", **_AUX_LOSS)
_QWEN_ROUTER = _router(norm_topk_prob="normalize_top_k", **_AUX_LOSS)
_DEEPSEEK_ROUTER = _router(
    scoring_func="score",
    norm_topk_prob="normalize_top_k",
    routed_scaling_factor="scale",
    aux_loss_alpha="aux_loss_coefficient",
    seq_aux="aux_loss_per_sequence",
)
_PARTS: dict[str, tuple[Callable[[Numerics], Keys], ...]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "olmo2"), _LLAMA),
    "gemma2": (*_LLAMA, _gemma),
    "gemma3": (_DECODER, _gemma3_rope, _gemma),
    "phi3": (_DECODER, _phi3_rope, _DROPOUTS),
    "nemotron": (_named(norm_eps="norm_epsilon", attention_dropout="attention_dropout"), _partial_rope),
    "gpt2": (_gpt2, _DROPOUTS),
    "gpt_neox": (_GPT_NEOX, _gpt_neox_rope),
    "mpt": (_mpt,),
    "mixtral": (*_LLAMA, _JITTERED_ROUTER),
    "olmoe": (*_LLAMA, _QWEN_ROUTER, _named(clip_qkv="clip_qkv")),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), (*_LLAMA, _QWEN_ROUTER)),
    "deepseek_v2": (*_LLAMA, _DEEPSEEK_ROUTER),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), (*_LLAMA, _DEEPSEEK_ROUTER, _deepseek_v3)),
    "glm4_moe": (_DECODER, _partial_rope, _DEEPSEEK_ROUTER),
    "gpt_oss": (*_LLAMA, _gpt_oss, _router(**_AUX_LOSS)),
    "llama4": (*_LLAMA, _llama4, _JITTERED_ROUTER),
}
