"""What a config states beyond shapes. Keys, defaults and what is fixed follow the family's code in transformers."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics
from ...base.fields import Reading, validate
from ...base.messages import located
from .config import Config
from .parts import Traits
from .rope import rope, rope_by_layer_type
from .sparse import llama4_rotary_layers

Part = Callable[[Config, Architecture], Traits]

# A config may hold any key. One that sounds like arithmetic, and that its family's code does not read, is reported.
_ARITHMETIC = re.compile(
    r"(?!classifier_|summary_|qk_rope_head_dim).*(rope|rotary|alibi|softcap|multiplier|scal(e|ing|ar)|norm_e|_eps|dropout|pdrop|clip"
    r"|router|aux_loss|swiglu|topk_(prob|method)|scoring|temperature_tuning)"
)


def read_numerics(
    keys: Mapping[str, Any], defaults: Mapping[str, Any], model: Architecture, reading: Reading
) -> Numerics:
    """`defaults` are the family's for its shapes, and `model` has the shapes that were read."""
    parts, own_defaults = _FAMILIES[model.family]
    config = Config(keys, {**defaults, "initializer_range": 0.02, "rope_theta": 10_000.0, **own_defaults}, reading)
    traits: Traits = {"init_std": config.real("initializer_range", zero=True)}
    for part in parts:
        traits |= part(config, model)
    if not model.experts:
        traits["router"] = None
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        if keys.get(key) == "quick_gelu":  # it costs what gelu_new does, and is another function
            config.leave(key)
    config.leave_unread(_ARITHMETIC)
    if config.left:
        config.note(f"planned without, and not carried into exports: {'; '.join(config.left)}")
    return validate(Numerics, traits | {"not_carried": config.left}, reading)


def _rate(config: Config, key: str) -> float:
    """As for the shapes, a null is no dropout."""
    return 0.0 if config.get(key) is None else config.real(key, zero=True, most=1) or 0.0


def _cap(config: Config, key: str) -> float | None:
    """Null and zero both switch it off."""
    return None if config.get(key) is None else config.real(key, zero=True) or None


def _decoder(config: Config, model: Architecture, epsilon_key: str = "rms_norm_eps") -> Traits:
    token = config.optional_count("pad_token_id", least=-model.vocab_size)
    return {
        "norm_epsilon": config.real(epsilon_key, zero=True),
        "attention_dropout": _rate(config, "attention_dropout"),
        # One past the vocabulary is left over from a larger model.
        "padding_token": token % model.vocab_size if token is not None and token < model.vocab_size else None,
    }


def _rope(**options: Any) -> Part:
    return lambda config, model: {"rope": rope(config, model, **options)}


_WHOLE_ROPE = _rope()
_PARTIAL_ROPE = _rope(fraction_key="partial_rotary_factor")
_INTERLEAVED_ROPE = _rope(interleaved=True)


def _gemma(config: Config, model: Architecture) -> Traits:
    return {
        "zero_centered_norm": True,
        "embedding_scale": model.hidden_size**0.5,
        "attention_scale": config.count("query_pre_attn_scalar") ** -0.5,
        "attention_softcap": _cap(config, "attn_logit_softcapping") if model.attention.softcap else None,
        "logit_softcap": _cap(config, "final_logit_softcapping"),
    }


def _phi3(config: Config, model: Architecture) -> Traits:
    renamed = dict.fromkeys(("su", "yarn"), "longrope")
    return {
        "rope": rope(config, model, fraction_key="partial_rotary_factor", renamed_kinds=renamed),
        "residual_dropout": _rate(config, "resid_pdrop"),
        "embedding_dropout": _rate(config, "embd_pdrop"),
    }


def _nemotron(config: Config, model: Architecture) -> Traits:
    return _decoder(config, model, "norm_eps") | {"zero_centered_norm": True}


def _gpt2(config: Config, model: Architecture) -> Traits:
    return {
        "norm_epsilon": config.real("layer_norm_epsilon", zero=True),
        "attention_scale": None if config.flag("scale_attn_weights") else 1.0,
        "attention_scale_by_layer": config.flag("scale_attn_by_inverse_layer_idx"),
        "fp32_attention_scores": config.flag("reorder_and_upcast_attn"),
        "attention_dropout": _rate(config, "attn_pdrop"),
        "residual_dropout": _rate(config, "resid_pdrop"),
        "embedding_dropout": _rate(config, "embd_pdrop"),
    }


def _gpt_neox(config: Config, model: Architecture) -> Traits:
    return {
        "norm_epsilon": config.real("layer_norm_eps", zero=True),
        "rope": rope(config, model, base_key="rotary_emb_base", fraction_key="rotary_pct"),
        "attention_dropout": _rate(config, "attention_dropout"),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), _rate(config, "hidden_dropout")),
    }


def _mpt(config: Config, model: Architecture) -> Traits:
    attention = config.section("attn_config")
    with located(within="attn_config"):
        traits = {
            "alibi_max_bias": attention.real("alibi_bias_max") or 8.0,
            "attention_scale": attention.real("softmax_scale"),
            "clip_qkv": _cap(attention, "clip_qkv"),
            "attention_dropout": _rate(attention, "attn_pdrop"),
        }
    for key, built in (("alibi", True), ("qk_ln", False), ("prefix_lm", False), ("attn_type", "multihead_attention")):
        attention.expect(key, built)
    attention.leave_unread(_ARITHMETIC)
    config.expect("no_bias", True)
    config.expect("embedding_fraction", 1)
    config.expect("norm_type", "low_precision_layernorm", "layernorm")
    return traits | {
        "norm_epsilon": config.real("layer_norm_epsilon", zero=True),
        "residual_dropout": _rate(config, "resid_pdrop") or traits["attention_dropout"],
        "embedding_dropout": _rate(config, "emb_pdrop"),
    }


def _router(config: Config, **traits: Any) -> Traits:
    balancing = {
        "aux_loss_coefficient": config.real("router_aux_loss_coef", zero=True),
        "outputs_logits": config.flag("output_router_logits"),
    }
    return {"router": balancing | traits}


def _jitter(config: Config) -> float:
    return config.real("router_jitter_noise", zero=True) or 0.0


def _mixtral(config: Config, model: Architecture) -> Traits:
    return _router(config, normalize_top_k=True, jitter=_jitter(config))


def _qwen_router(config: Config, model: Architecture) -> Traits:
    return _router(config, normalize_top_k=config.flag("norm_topk_prob"))


def _olmoe(config: Config, model: Architecture) -> Traits:
    return _qwen_router(config, model) | {"clip_qkv": _cap(config, "clip_qkv")}


def _deepseek_router(config: Config, score: str, **traits: Any) -> Traits:
    """The auxiliary loss is that of DeepSeek's own code, and is none unless the config states it."""
    config.expect("scoring_func", score)
    router = {
        "score": score,
        "scale": config.real("routed_scaling_factor"),
        "fp32_logits": True,
        "aux_loss_coefficient": config.real("aux_loss_alpha", zero=True) or 0.0,
        "aux_loss_per_sequence": config.flag("seq_aux"),
        "outputs_logits": config.flag("output_router_logits"),
    }
    return {"router": router | traits}


def _deepseek_v2(config: Config, model: Architecture) -> Traits:
    config.expect("topk_method", "greedy", "group_limited_greedy")
    return _deepseek_router(config, "softmax")


def _biased_router(config: Config, model: Architecture) -> Traits:
    config.expect("topk_method", "noaux_tc")
    return _deepseek_router(config, "sigmoid", balancing_bias=True, normalize_top_k=config.flag("norm_topk_prob"))


def _deepseek_v3_rope(config: Config, model: Architecture) -> Traits:
    return {"rope": rope(config, model, interleaved=config.flag("rope_interleave"))}


def _gpt_oss(config: Config, model: Architecture) -> Traits:
    swiglu = {key: config.real(key) for key in ("swiglu_limit", "swiglu_alpha")}
    return swiglu | _router(config, score_before_top_k=False)


def _llama4(config: Config, model: Architecture) -> Traits:
    rotary = llama4_rotary_layers(config, model.num_layers)
    tuning = {"scale": config.real("attn_scale", zero=True), "floor_positions": config.count("floor_scale")}
    tuned = config.get("attn_temperature_tuning")  # the first configs have the number 4 here
    tuned = bool(tuned) if type(tuned) is int else config.flag("attn_temperature_tuning")
    return {
        "layers_without_rope": [index for index in range(model.num_layers) if not rotary[index]],
        "temperature_tuning": tuning if tuned else None,
        **_router(config, score="sigmoid", score_before_top_k=False, weights_inputs=True, jitter=_jitter(config)),
    }


def _defaults(epsilon: float, positions: int, **others: Any) -> dict[str, Any]:
    return {"rms_norm_eps": epsilon, "max_position_embeddings": positions, **others}


_LLAMA = (_decoder, _WHOLE_ROPE)
_AUX_LOSS = {"router_aux_loss_coef": 0.001}
_GEMMA = {"query_pre_attn_scalar": 256, "pad_token_id": 0}
_GEMMA3_BASES = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_NEMOTRON = {"norm_eps": 1e-5, "initializer_range": 0.0134, "partial_rotary_factor": 0.5}
_GPT_NEOX = {"layer_norm_eps": 1e-5, "rotary_emb_base": 1e4, "rotary_pct": 0.25}
_DEEPSEEK_V3 = _defaults(1e-6, 4096, routed_scaling_factor=2.5, norm_topk_prob=True, rope_interleave=True)
_GLM4_MOE = _defaults(1e-5, 131072, routed_scaling_factor=1.0, norm_topk_prob=True, partial_rotary_factor=0.5)
_GPT_OSS = {
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_LLAMA4 = {"rope_theta": 500_000.0, "attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}

_FAMILIES: dict[str, tuple[tuple[Part, ...], dict[str, Any]]] = {
    "llama": (_LLAMA, _defaults(1e-6, 2048)),
    "mistral": (_LLAMA, _defaults(1e-6, 131072)),
    "qwen2": (_LLAMA, _defaults(1e-6, 32768)),
    "qwen3": (_LLAMA, _defaults(1e-6, 32768)),
    "gemma2": ((*_LLAMA, _gemma), _defaults(1e-6, 8192, **_GEMMA)),
    "gemma3": ((_decoder, rope_by_layer_type, _gemma), _defaults(1e-6, 131072, **_GEMMA, **_GEMMA3_BASES)),
    "phi3": ((_decoder, _phi3), _defaults(1e-5, 4096, original_max_position_embeddings=4096, pad_token_id=32000)),
    "olmo2": (_LLAMA, _defaults(1e-5, 2048, pad_token_id=1)),
    "nemotron": ((_nemotron, _PARTIAL_ROPE), {"max_position_embeddings": 4096, **_NEMOTRON}),
    "gpt2": ((_gpt2,), {"layer_norm_epsilon": 1e-5, "embd_pdrop": 0.1, "scale_attn_weights": True}),
    "gpt_neox": ((_gpt_neox,), {"max_position_embeddings": 2048, **_GPT_NEOX}),
    "mpt": ((_mpt,), {"layer_norm_epsilon": 1e-5}),
    "mixtral": ((*_LLAMA, _mixtral), _defaults(1e-5, 131072, rope_theta=1e6, **_AUX_LOSS)),
    "olmoe": ((*_LLAMA, _olmoe), _defaults(1e-5, 4096, pad_token_id=1, router_aux_loss_coef=0.01)),
    "qwen2_moe": ((*_LLAMA, _qwen_router), _defaults(1e-6, 32768, **_AUX_LOSS)),
    "qwen3_moe": ((*_LLAMA, _qwen_router), _defaults(1e-6, 32768, **_AUX_LOSS)),
    "deepseek_v2": ((_decoder, _INTERLEAVED_ROPE, _deepseek_v2), _defaults(1e-6, 2048, routed_scaling_factor=1.0)),
    "deepseek_v3": ((_decoder, _deepseek_v3_rope, _biased_router), _DEEPSEEK_V3),
    "kimi_k2": ((_decoder, _deepseek_v3_rope, _biased_router), _DEEPSEEK_V3),
    "glm4_moe": ((_decoder, _PARTIAL_ROPE, _biased_router), _GLM4_MOE),
    "gpt_oss": ((*_LLAMA, _gpt_oss), _defaults(1e-5, 131072, **_GPT_OSS, **_AUX_LOSS)),
    "llama4": ((_decoder, _INTERLEAVED_ROPE, _llama4), _defaults(1e-5, 131072, **_LLAMA4, **_AUX_LOSS)),
}
