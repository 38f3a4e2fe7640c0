"""Shapes as config keys: what parts.py, dense.py and sparse.py do, backwards."""

from collections.abc import Callable

from ...architecture.model import Architecture
from .family import Keys

_MPT_MLP_RATIO = 4  # transformers builds no other


def sizes(model: Architecture) -> Keys:
    return {
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.attention.num_heads,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        **dict.fromkeys(("bos_token_id", "eos_token_id")),  # the defaults may lie past the vocabulary
    }


def activation(model: Architecture) -> str:
    return {"gelu_tanh": "gelu_pytorch_tanh", "clamped_silu": "silu", "bounded_silu": "silu"}.get(
        model.activation, model.activation
    )


def window(model: Architecture) -> int | None:
    return next((layer.window for layer in model.layers if layer.window), None)


def decoder(model: Architecture) -> Keys:
    attention = model.attention
    keys = {
        "intermediate_size": model.mlp_size,
        "hidden_act": activation(model),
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


def one_window(model: Architecture) -> Keys:
    return {"sliding_window": window(model)}


def window_by_layer(model: Architecture) -> Keys:
    kinds = ["sliding_attention" if layer.window else "full_attention" for layer in model.layers]
    return {"layer_types": kinds} | (one_window(model) if window(model) else {})


def qwen(model: Architecture) -> Keys:
    return {"use_sliding_window": bool(window(model)), "qkv_bias": model.attention.qkv_bias}


def gemma(model: Architecture) -> Keys:
    return {"hidden_activation": activation(model)}


def gpt2(model: Architecture) -> Keys:
    return {
        "n_inner": model.mlp_size,
        "n_positions": model.learned_positions,
        "activation_function": activation(model),
    }


def gpt_neox(model: Architecture) -> Keys:
    return {"use_parallel_residual": model.parallel_residual}


def mpt(model: Architecture) -> Keys:
    return {"expansion_ratio": _MPT_MLP_RATIO} | ({"max_seq_len": model.max_positions} if model.max_positions else {})


def expert_keys(count_key: str, width_key: str) -> Callable[[Architecture], Keys]:
    def part(model: Architecture) -> Keys:
        if (experts := model.experts) is None:
            return {}
        return {count_key: experts.count, "num_experts_per_tok": experts.top_k, width_key: experts.mlp_size}

    return part


def qwen_experts(model: Architecture) -> Keys:
    keys = expert_keys("num_experts", "moe_intermediate_size")(model)
    keys["mlp_only_layers"] = [index for index, layer in enumerate(model.layers) if not layer.moe]
    return keys | {"shared_expert_intermediate_size": model.experts.shared_mlp_size if model.experts else 0}


def deepseek_experts(model: Architecture) -> Keys:
    keys = expert_keys("n_routed_experts", "moe_intermediate_size")(model)
    keys["first_k_dense_replace"] = sum(not layer.moe for layer in model.layers)
    keys["num_nextn_predict_layers"] = model.mtp_layers
    if experts := model.experts:
        keys["n_shared_experts"] = experts.shared_mlp_size // experts.mlp_size
        keys |= {"n_group": experts.groups, "topk_group": experts.top_groups}
    return keys


def deepseek_v2(model: Architecture) -> Keys:
    return {"topk_method": "group_limited_greedy" if model.experts and model.experts.groups > 1 else "greedy"}


def qk_norm(model: Architecture) -> Keys:
    return {"use_qk_norm": model.attention.qk_norm != "none"}


def llama4(model: Architecture) -> Keys:
    keys: Keys = {"intermediate_size_mlp": model.mlp_size, "attention_chunk_size": window(model)}
    keys["moe_layers"] = [index for index, layer in enumerate(model.layers) if layer.moe]
    keys["layer_types"] = ["chunked_attention" if layer.window else "full_attention" for layer in model.layers]
    return keys | rope_by_layer(model)


def mtp(model: Architecture) -> Keys:
    return {"num_nextn_predict_layers": model.mtp_layers}


def moe_by_layer(model: Architecture) -> Keys:
    return {"mlp_layer_types": ["sparse" if layer.moe else "dense" for layer in model.layers]}


def rope_by_layer(model: Architecture) -> Keys:
    without_rope = set(model.numerics.layers_without_rope if model.numerics else ())
    return {"no_rope_layers": [int(index not in without_rope) for index in range(model.num_layers)]}
