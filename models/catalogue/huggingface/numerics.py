"""What a config states beyond shapes. Keys, defaults and what is fixed follow the family's code in transformers."""

import re
from collections.abc import Mapping
from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics
from ...base.fields import Reading, validate
from ...base.messages import located
from .config import Config
from .family import Family, ReadNumerics
from .parts import Traits
from .rope import rope
from .sparse import llama4_rotary_layers

# A config may hold any key. One that sounds like arithmetic, and that its family's code does not read, is reported.
_ARITHMETIC = re.compile(
    r"(?!classifier_|summary_|qk_rope_head_dim).*(rope|rotary|alibi|softcap|multiplier|scal(e|ing|ar)|norm_e|_eps|dropout|pdrop|clip"
    r"|router|aux_loss|swiglu|topk_(prob|method)|scoring|temperature_tuning)"
)


def read_numerics(keys: Mapping[str, Any], family: Family, model: Architecture, reading: Reading) -> Numerics:
    """`model` has the shapes that were read."""
    config = Config(keys, {"initializer_range": 0.02, "rope_theta": 10_000.0} | family.all_defaults, reading)
    traits: Traits = {"init_std": config.real("initializer_range", zero=True)}
    for part in family.numerics:
        found = part.read(config, model)
        traits |= found | {"family_keys": (*traits.get("family_keys", ()), *found.get("family_keys", ()))}
    if not model.experts:
        traits["router"] = None
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        if keys.get(key) == "quick_gelu":  # it costs what gelu_new does, and is another function
            config.leave(key)
    config.leave_unread(_ARITHMETIC)
    if config.left:
        config.note(f"planned without, and not carried into exports: {'; '.join(config.left)}")
    return validate(Numerics, traits | {"not_carried": config.left}, reading)


def rate(config: Config, key: str) -> float:
    """As for the shapes, a null is no dropout."""
    return 0.0 if config.get(key) is None else config.real(key, zero=True, most=1) or 0.0


def cap(config: Config, key: str) -> float | None:
    """Null and zero both switch it off."""
    return None if config.get(key) is None else config.real(key, zero=True) or None


def decoder(config: Config, model: Architecture, epsilon_key: str = "rms_norm_eps") -> Traits:
    token = config.optional_count("pad_token_id", least=-model.vocab_size)
    return {
        "norm_epsilon": config.real(epsilon_key, zero=True),
        "attention_dropout": rate(config, "attention_dropout"),
        # One past the vocabulary is left over from a larger model.
        "padding_token": token % model.vocab_size if token is not None and token < model.vocab_size else None,
    }


def rope_with(**options: Any) -> ReadNumerics:
    return lambda config, model: {"rope": rope(config, model, **options)}


def gemma(config: Config, model: Architecture) -> Traits:
    return {
        "zero_centered_norm": True,
        "embedding_scale": model.hidden_size**0.5,
        "attention_scale": config.count("query_pre_attn_scalar") ** -0.5,
        "attention_softcap": cap(config, "attn_logit_softcapping") if model.attention.softcap else None,
        "logit_softcap": cap(config, "final_logit_softcapping"),
    }


def phi3(config: Config, model: Architecture) -> Traits:
    renamed = dict.fromkeys(("su", "yarn"), "longrope")
    return {
        "rope": rope(config, model, fraction_key="partial_rotary_factor", renamed_kinds=renamed),
        "residual_dropout": rate(config, "resid_pdrop"),
        "embedding_dropout": rate(config, "embd_pdrop"),
    }


def nemotron(config: Config, model: Architecture) -> Traits:
    return decoder(config, model, "norm_eps") | {"zero_centered_norm": True}


def gpt2(config: Config, model: Architecture) -> Traits:
    return {
        "norm_epsilon": config.real("layer_norm_epsilon", zero=True),
        "attention_scale": None if config.flag("scale_attn_weights") else 1.0,
        "attention_scale_by_layer": config.flag("scale_attn_by_inverse_layer_idx"),
        "fp32_attention_scores": config.flag("reorder_and_upcast_attn"),
        "attention_dropout": rate(config, "attn_pdrop"),
        "residual_dropout": rate(config, "resid_pdrop"),
        "embedding_dropout": rate(config, "embd_pdrop"),
    }


def gpt_neox(config: Config, model: Architecture) -> Traits:
    return {
        "norm_epsilon": config.real("layer_norm_eps", zero=True),
        "rope": rope(config, model, base_key="rotary_emb_base", fraction_key="rotary_pct"),
        "attention_dropout": rate(config, "attention_dropout"),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), rate(config, "hidden_dropout")),
    }


def mpt(config: Config, model: Architecture) -> Traits:
    attention = config.section("attn_config")
    with located(within="attn_config"):
        traits = {
            "alibi_max_bias": attention.real("alibi_bias_max") or 8.0,
            "attention_scale": attention.real("softmax_scale"),
            "clip_qkv": cap(attention, "clip_qkv"),
            "attention_dropout": rate(attention, "attn_pdrop"),
        }
    for key, built in (("alibi", True), ("qk_ln", False), ("prefix_lm", False), ("attn_type", "multihead_attention")):
        attention.expect(key, built)
    attention.leave_unread(_ARITHMETIC)
    config.expect("no_bias", True)
    config.expect("embedding_fraction", 1)
    config.expect("norm_type", "low_precision_layernorm", "layernorm")
    return traits | {
        "norm_epsilon": config.real("layer_norm_epsilon", zero=True),
        "residual_dropout": rate(config, "resid_pdrop") or traits["attention_dropout"],
        "embedding_dropout": rate(config, "emb_pdrop"),
    }


def router(config: Config, **traits: Any) -> Traits:
    balancing = {
        "aux_loss_coefficient": config.real("router_aux_loss_coef", zero=True),
        "outputs_logits": config.flag("output_router_logits"),
    }
    return {"router": balancing | traits}


def jitter(config: Config) -> float:
    return config.real("router_jitter_noise", zero=True) or 0.0


def mixtral(config: Config, model: Architecture) -> Traits:
    return router(config, normalize_top_k=True, jitter=jitter(config))


def qwen_router(config: Config, model: Architecture) -> Traits:
    return router(config, normalize_top_k=config.flag("norm_topk_prob"))


def olmoe(config: Config, model: Architecture) -> Traits:
    return qwen_router(config, model) | {"clip_qkv": cap(config, "clip_qkv")}


def deepseek_router(config: Config, score: str, **traits: Any) -> Traits:
    """The auxiliary loss is that of DeepSeek's own code, and is none unless the config states it."""
    config.expect("scoring_func", score)
    fields = {
        "score": score,
        "scale": config.real("routed_scaling_factor"),
        "fp32_logits": True,
        "aux_loss_coefficient": config.real("aux_loss_alpha", zero=True) or 0.0,
        "aux_loss_per_sequence": config.flag("seq_aux"),
        "outputs_logits": config.flag("output_router_logits"),
    }
    return {"router": fields | traits}


def deepseek_v2(config: Config, model: Architecture) -> Traits:
    config.expect("topk_method", "greedy", "group_limited_greedy")
    return deepseek_router(config, "softmax")


def biased_router(config: Config, model: Architecture) -> Traits:
    config.expect("topk_method", "noaux_tc")
    return deepseek_router(config, "sigmoid", balancing_bias=True, normalize_top_k=config.flag("norm_topk_prob"))


def deepseek_v3_rope(config: Config, model: Architecture) -> Traits:
    return {"rope": rope(config, model, interleaved=config.flag("rope_interleave"))}


def gpt_oss(config: Config, model: Architecture) -> Traits:
    swiglu = {key: config.real(key) for key in ("swiglu_limit", "swiglu_alpha")}
    return swiglu | router(config, score_before_top_k=False)


def llama4(config: Config, model: Architecture) -> Traits:
    rotary = llama4_rotary_layers(config, model.num_layers)
    tuning = {"scale": config.real("attn_scale", zero=True), "floor_positions": config.count("floor_scale")}
    tuned = config.get("attn_temperature_tuning")  # the first configs have the number 4 here
    tuned = bool(tuned) if type(tuned) is int else config.flag("attn_temperature_tuning")
    return {
        "layers_without_rope": [index for index in range(model.num_layers) if not rotary[index]],
        "temperature_tuning": tuning if tuned else None,
        **router(config, score="sigmoid", score_before_top_k=False, weights_inputs=True, jitter=jitter(config)),
    }
