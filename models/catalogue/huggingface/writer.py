"""A Hugging Face config from an architecture: what the config readers do, backwards."""

from collections.abc import Callable

from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.fields import Reading
from .defaults import numerics_notes, numerics_of
from .numerics_writer import Keys, ignored_by_transformers, numerics_keys
from .reader import read_config

MODEL_TYPES = {"gemma3": "gemma3_text", "llama4": "llama4_text", "kimi_k2": "deepseek_v3"}

_MPT_MLP_RATIO = 4  # transformers builds no other
_FIX = "Plan it from a Hugging Face config.json that transformers builds as it is written."


def transformers_config(model: Architecture) -> Keys:
    """A config.json of numbers and our own words: no text of the user's is in it. Show `transformers_notes` with it."""
    numerics, cannot = numerics_of(model), f"transformers cannot build {model.name} as it was planned"
    if model.family not in _PARTS:
        raise InputError(f"{cannot}: its family is not known", fix=_FIX)
    if any(rope and rope.scaling and rope.scaling.kind == "unknown" for rope in (numerics.rope, numerics.local_rope)):
        raise InputError(f"{cannot}: its RoPE scaling is not known ({'; '.join(numerics.not_carried)})", fix=_FIX)
    if model.family == "mpt" and numerics.attention_dropout:
        raise InputError(f"{cannot}: it takes no rate of attention dropout for MPT", fix="Set attn_pdrop to 0.")
    config = _sizes(model)
    for part in _PARTS[model.family]:
        config |= part(model)
    config |= numerics_keys(model.family, numerics)
    try:
        rebuilt = _compared(read_config(config, None, Reading()))
    except InputError as error:
        raise InputError(f"{cannot}: {error}", fix=_FIX) from None
    if differing := [name for name, value in _compared(model).items() if rebuilt[name] != value]:
        raise InputError(f"{cannot}: its {', '.join(differing)} would differ", fix=_FIX)
    return config


def transformers_notes(model: Architecture) -> list[str]:
    """Where the model that transformers trains from `transformers_config` is not the one that was asked for."""
    ignored = list(ignored_by_transformers(model, numerics_of(model)))
    return numerics_notes(model) + (
        [f"transformers trains this model without {'; '.join(ignored)}."] if ignored else []
    )


def _compared(model: Architecture) -> Keys:
    numerics = numerics_of(model).model_dump(exclude={"not_carried", "assumed"})
    # A model that was cut short may list layers that it no longer has.
    numerics["layers_without_rope"] = [index for index in numerics["layers_without_rope"] if index < model.num_layers]
    shapes = model.model_dump(exclude={"name", "family", "max_positions", "numerics"})
    return shapes | {f"numerics.{name}": value for name, value in numerics.items()}


def _sizes(model: Architecture) -> Keys:
    return {
        "model_type": MODEL_TYPES.get(model.family, model.family),
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.attention.num_heads,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        **dict.fromkeys(("bos_token_id", "eos_token_id")),  # the defaults may lie past the vocabulary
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
        "mlp_bias": model.mlp_bias,
    }
    if model.max_positions:
        keys["max_position_embeddings"] = model.max_positions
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
    return {"hidden_activation": _activation(model)}


def _gpt2(model: Architecture) -> Keys:
    return {
        "n_inner": model.mlp_size,
        "n_positions": model.learned_positions,
        "activation_function": _activation(model),
    }


def _gpt_neox(model: Architecture) -> Keys:
    return {"use_parallel_residual": model.parallel_residual}


def _mpt(model: Architecture) -> Keys:
    return {"expansion_ratio": _MPT_MLP_RATIO} | ({"max_seq_len": model.max_positions} if model.max_positions else {})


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
    keys["num_nextn_predict_layers"] = model.mtp_layers
    if experts := model.experts:
        keys["n_shared_experts"] = experts.shared_mlp_size // experts.mlp_size
        keys |= {"n_group": experts.groups, "topk_group": experts.top_groups}
    return keys


def _deepseek_v2(model: Architecture) -> Keys:
    return {"topk_method": "group_limited_greedy" if model.experts and model.experts.groups > 1 else "greedy"}


def _qk_norm(model: Architecture) -> Keys:
    return {"use_qk_norm": model.attention.qk_norm != "none"}


def _llama4(model: Architecture) -> Keys:
    keys: Keys = {"intermediate_size_mlp": model.mlp_size, "attention_chunk_size": _window(model)}
    keys["moe_layers"] = [index for index, layer in enumerate(model.layers) if layer.moe]
    keys["layer_types"] = ["chunked_attention" if layer.window else "full_attention" for layer in model.layers]
    without_rope = set(numerics_of(model).layers_without_rope)
    return keys | {"no_rope_layers": [int(index not in without_rope) for index in range(model.num_layers)]}


_LOCAL_EXPERTS = _experts("num_local_experts", "intermediate_size")
_PARTS: dict[str, tuple[Callable[[Architecture], Keys], ...]] = {
    "llama": (_decoder,),
    "mistral": (_decoder, _one_window),
    "qwen2": (_decoder, _qwen, _window_by_layer),
    "qwen3": (_decoder, _qwen, _window_by_layer),
    "gemma2": (_decoder, _gemma, _window_by_layer),
    "gemma3": (_decoder, _gemma, _window_by_layer),
    "phi3": (_decoder, _one_window),
    "olmo2": (_decoder,),
    "nemotron": (_decoder,),
    "gpt2": (_gpt2,),
    "mpt": (_mpt,),
    "gpt_neox": (_decoder, _gpt_neox),
    "mixtral": (_decoder, _one_window, _LOCAL_EXPERTS),
    "olmoe": (_decoder, _experts("num_experts", "intermediate_size")),
    "qwen2_moe": (_decoder, _qwen, _window_by_layer, _qwen_experts),
    "qwen3_moe": (_decoder, _qwen, _one_window, _qwen_experts),
    "deepseek_v2": (_decoder, _deepseek_experts, _deepseek_v2),
    "deepseek_v3": (_decoder, _deepseek_experts),
    "kimi_k2": (_decoder, _deepseek_experts),
    "glm4_moe": (_decoder, _qk_norm, _deepseek_experts),
    "gpt_oss": (_decoder, _window_by_layer, _LOCAL_EXPERTS),
    "llama4": (_decoder, _qk_norm, _llama4, _LOCAL_EXPERTS),
}
