"""A Hugging Face config from an architecture: what the config readers do, backwards."""

from collections.abc import Callable
from typing import Any

from ...architecture import Architecture
from ...errors import InputError
from ...inputs.fields import Reading
from .reader import read_config

Keys = dict[str, Any]

DROPOUT = 0.1  # an architecture knows only whether there is any, and the rate costs nothing
MODEL_TYPES = {"gemma3": "gemma3_text", "llama4": "llama4_text", "kimi_k2": "deepseek_v3"}


def transformers_config(model: Architecture) -> Keys:
    """Settings that an architecture does not keep, such as the rotary base, stay at the family's defaults."""
    config = _sizes(model)
    for part in _PARTS.get(model.family, ()):
        config |= part(model)
    # Positions change no cost, and transformers trains no multi-token prediction.
    ignored = {"name", "family", "max_positions", "mtp_layers", "numerics"}
    try:
        rebuilt = read_config(config, None, Reading()).model_dump(exclude=ignored)
        differing = [name for name, value in model.model_dump(exclude=ignored).items() if rebuilt[name] != value]
    except InputError:
        differing = ["family"]
    if differing:
        problem = f"transformers cannot build {model.name} as it was planned: its {', '.join(differing)} would differ"
        raise InputError(problem, fix="Plan it from a Hugging Face config.json.")
    return config


def _sizes(model: Architecture) -> Keys:
    return {
        "model_type": MODEL_TYPES.get(model.family, model.family),
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.attention.num_heads,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),  # the defaults may lie past the vocabulary
    }


def _activation(model: Architecture) -> str:
    return {"gelu_tanh": "gelu_pytorch_tanh", "clamped_silu": "silu"}.get(model.activation, model.activation)


def _window(model: Architecture) -> int | None:
    return next((layer.window for layer in model.layers if layer.window), None)


def _decoder(model: Architecture) -> Keys:
    attention = model.attention
    keys = {
        "intermediate_size": model.mlp_size,
        "hidden_act": _activation(model),
        "num_key_value_heads": attention.num_kv_heads,
        "attention_bias": attention.qkv_bias,
        "attention_dropout": DROPOUT * attention.dropout,
        "mlp_bias": model.mlp_bias,
    }
    if latent := attention.latent:
        ranks = {"q_lora_rank": latent.query_rank, "kv_lora_rank": latent.kv_rank, "v_head_dim": latent.value_dim}
        widths = {"qk_rope_head_dim": latent.rope_dim, "qk_nope_head_dim": attention.head_dim - latent.rope_dim}
        return keys | ranks | widths
    return keys | {"head_dim": attention.head_dim}


def _one_window(model: Architecture) -> Keys:
    return {"sliding_window": _window(model)}


def _window_by_layer(model: Architecture) -> Keys:
    kinds = ["sliding_attention" if layer.window else "full_attention" for layer in model.layers]
    return {"layer_types": kinds} | (_one_window(model) if _window(model) else {})


def _qwen(model: Architecture) -> Keys:
    return {"use_sliding_window": bool(_window(model)), "qkv_bias": model.attention.qkv_bias}


def _gemma(model: Architecture) -> Keys:
    return {
        "hidden_activation": _activation(model),
        "attn_logit_softcapping": 50.0 if model.attention.softcap else None,
        "final_logit_softcapping": 30.0 if model.logit_softcap else None,
    }


def _residual_dropout(model: Architecture) -> Keys:
    return {"resid_pdrop": DROPOUT * model.residual_dropout}


def _gpt2(model: Architecture) -> Keys:
    return {
        "n_inner": model.mlp_size,
        "n_positions": model.learned_positions,
        "activation_function": _activation(model),
        "attn_pdrop": DROPOUT * model.attention.dropout,
        "embd_pdrop": DROPOUT * model.residual_dropout,
    }


def _gpt_neox(model: Architecture) -> Keys:
    return {"use_parallel_residual": model.parallel_residual, "hidden_dropout": DROPOUT * model.residual_dropout}


def _experts(count_key: str, width_key: str) -> Callable[[Architecture], Keys]:
    def part(model: Architecture) -> Keys:
        if (experts := model.experts) is None:
            return {}
        return {count_key: experts.count, "num_experts_per_tok": experts.top_k, width_key: experts.mlp_size}

    return part


def _qwen_experts(model: Architecture) -> Keys:
    keys = _experts("num_experts", "moe_intermediate_size")(model)
    keys["mlp_only_layers"] = [index for index, layer in enumerate(model.layers) if not layer.moe]
    return keys | {"shared_expert_intermediate_size": model.experts.shared_mlp_size if model.experts else 0}


def _deepseek_experts(model: Architecture) -> Keys:
    keys = _experts("n_routed_experts", "moe_intermediate_size")(model)
    keys["first_k_dense_replace"] = sum(not layer.moe for layer in model.layers)
    if experts := model.experts:
        keys["n_shared_experts"] = experts.shared_mlp_size // experts.mlp_size
        keys["topk_method"] = "group_limited_greedy" if experts.groups > 1 else "greedy"
        keys |= {"n_group": experts.groups, "topk_group": experts.top_groups}
    return keys


def _qk_norm(model: Architecture) -> Keys:
    return {"use_qk_norm": model.attention.qk_norm != "none"}


def _llama4(model: Architecture) -> Keys:
    keys: Keys = {"intermediate_size_mlp": model.mlp_size, "attention_chunk_size": _window(model)}
    keys["moe_layers"] = [index for index, layer in enumerate(model.layers) if layer.moe]
    return keys | ({"no_rope_layers": [int(bool(layer.window)) for layer in model.layers]} if _window(model) else {})


_LOCAL_EXPERTS = _experts("num_local_experts", "intermediate_size")
_PARTS: dict[str, tuple[Callable[[Architecture], Keys], ...]] = {
    "llama": (_decoder,),
    "mistral": (_decoder, _one_window),
    "qwen2": (_decoder, _qwen, _window_by_layer),
    "qwen3": (_decoder, _qwen, _window_by_layer),
    "gemma2": (_decoder, _gemma, _window_by_layer),
    "gemma3": (_decoder, _gemma, _window_by_layer),
    "phi3": (_decoder, _one_window, _residual_dropout),
    "olmo2": (_decoder,),
    "nemotron": (_decoder,),
    "gpt2": (_gpt2, _residual_dropout),
    "gpt_neox": (_decoder, _gpt_neox),
    "mixtral": (_decoder, _one_window, _LOCAL_EXPERTS),
    "olmoe": (_decoder, _experts("num_experts", "intermediate_size")),
    "qwen2_moe": (_decoder, _qwen, _window_by_layer, _qwen_experts),
    "qwen3_moe": (_decoder, _qwen, _one_window, _qwen_experts),
    "deepseek_v2": (_decoder, _deepseek_experts),
    "deepseek_v3": (_decoder, _deepseek_experts),
    "kimi_k2": (_decoder, _deepseek_experts),
    "glm4_moe": (_decoder, _qk_norm, _deepseek_experts),
    "gpt_oss": (_decoder, _window_by_layer, _LOCAL_EXPERTS),
    "llama4": (_decoder, _qk_norm, _llama4, _LOCAL_EXPERTS),
}
