"""Numerics as config keys: what numerics.py and rope.py do, backwards.

RoPE is written as `rope_theta` and `rope_scaling`, since transformers 4 would ignore `rope_parameters` in silence.
"""

from collections.abc import Callable, Iterator

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope, Router
from .family import Keys
from .rope import SCALING_KEYS

_MPT_ALIBI_MAX_BIAS = 8


def ignored_by_transformers(model: Architecture, numerics: Numerics, takes_aux_loss: bool) -> Iterator[str]:
    """What is written, and what the family's code in transformers does not act on."""
    family, router = model.family, numerics.router
    if model.mtp_layers:
        yield "multi-token prediction"
    if router and router.aux_loss_coefficient:
        if not takes_aux_loss:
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


def named(**fields: str) -> Callable[[Numerics], Keys]:
    return lambda numerics: {key: getattr(numerics, name) for key, name in fields.items()}


def joined(*parts: Callable[[Numerics], Keys]) -> Callable[[Numerics], Keys]:
    return lambda numerics: {key: value for part in parts for key, value in part(numerics).items()}


def router_keys(**fields: str) -> Callable[[Numerics], Keys]:
    def part(numerics: Numerics) -> Keys:
        router: Router | None = numerics.router
        wanted = fields | {"output_router_logits": "outputs_logits"}
        return {key: getattr(router, name) for key, name in wanted.items()} if router else {}

    return part


def scaling_keys(rope: Rope) -> Keys:
    if (scaling := rope.scaling) is None:
        return {"rope_type": "default"}
    values = scaling.model_dump(mode="json", exclude_none=True)
    stated = {key: values[name] for name, key in SCALING_KEYS[scaling.kind].items() if name in values}
    return {"rope_type": scaling.kind, "factor": scaling.factor, **stated}


def whole_rope(numerics: Numerics, base_key: str = "rope_theta", fraction_key: str = "partial_rotary_factor") -> Keys:
    rope = numerics.rope or Rope()
    keys: Keys = {base_key: rope.base}
    if rope.scaling:
        keys["rope_scaling"] = scaling_keys(rope)
        if rope.scaling.kind == "dynamic":
            keys["max_position_embeddings"] = rope.scaling.original_max_positions
    return keys | ({fraction_key: rope.fraction} if rope.fraction < 1 else {})


def partial_rope(numerics: Numerics) -> Keys:
    return whole_rope(numerics) | {"partial_rotary_factor": (numerics.rope or Rope()).fraction}


def phi3_rope(numerics: Numerics) -> Keys:
    """Its default for the key outside `rope_scaling` would overrule the one within."""
    keys, key = partial_rope(numerics), "original_max_position_embeddings"
    return keys | ({key: keys["rope_scaling"][key]} if key in keys.get("rope_scaling", ()) else {})


def gpt_neox_rope(numerics: Numerics) -> Keys:
    return whole_rope(numerics, "rotary_emb_base", "rotary_pct") | {"rotary_pct": (numerics.rope or Rope()).fraction}


def gemma3_rope(numerics: Numerics) -> Keys:
    local = numerics.local_rope or numerics.rope or Rope()
    keys = whole_rope(numerics) | {"rope_local_base_freq": local.base}
    if local.scaling:  # the older keys cannot say this
        keys["rope_parameters"] = {"full_attention": {"rope_type": "default"}, "sliding_attention": scaling_keys(local)}
    return keys


def gemma(numerics: Numerics) -> Keys:
    keys = named(attn_logit_softcapping="attention_softcap", final_logit_softcapping="logit_softcap")(numerics)
    return keys | ({"query_pre_attn_scalar": round(numerics.attention_scale**-2)} if numerics.attention_scale else {})


def gpt2(numerics: Numerics) -> Keys:
    return {
        "layer_norm_epsilon": numerics.norm_epsilon,
        "scale_attn_weights": numerics.attention_scale is None,
        "scale_attn_by_inverse_layer_idx": numerics.attention_scale_by_layer,
        "reorder_and_upcast_attn": numerics.fp32_attention_scores,
        "attn_pdrop": numerics.attention_dropout,
    }


def mpt(numerics: Numerics) -> Keys:
    attention = {
        "alibi": True,
        "alibi_bias_max": round(numerics.alibi_max_bias or _MPT_ALIBI_MAX_BIAS),
        "softmax_scale": numerics.attention_scale,
        "clip_qkv": numerics.clip_qkv,
    }
    rates = {"resid_pdrop": numerics.residual_dropout, "emb_pdrop": numerics.embedding_dropout}
    return {"layer_norm_epsilon": numerics.norm_epsilon, "attn_config": attention, **rates}


def deepseek_v3(numerics: Numerics) -> Keys:
    return {"rope_interleave": (numerics.rope or Rope()).interleaved}


def gpt_oss(numerics: Numerics) -> Keys:
    """Without `rope_scaling`, it would take its default YaRN."""
    swiglu = named(swiglu_limit="swiglu_limit", swiglu_alpha="swiglu_alpha")(numerics)
    return swiglu | {"rope_scaling": scaling_keys(numerics.rope or Rope())}


def llama4(numerics: Numerics) -> Keys:
    if (tuning := numerics.temperature_tuning) is None:
        return {"attn_temperature_tuning": False}
    return {"attn_temperature_tuning": True, "attn_scale": tuning.scale, "floor_scale": tuning.floor_positions}


def rope_parameters(rope: Rope) -> Keys:
    """For the families that transformers 4 does not have."""
    return scaling_keys(rope) | {"rope_theta": rope.base, "partial_rotary_factor": rope.fraction}
