"""Mixture-of-experts families. Each function follows the family's modeling file in transformers."""

from typing import Any

from ...architecture.model import Layer
from ...base.errors import InputError
from .config import Config
from .dense import qwen_window
from .parts import (
    PerLayer,
    Traits,
    check_covers_layers,
    decoder,
    experts,
    grouped_attention,
    latent_attention,
    layer_stack,
    llama_attention,
    mtp_layers,
)


def mixtral(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=False, output_bias=False)
    layers = layer_stack(config, moe=True, window=config.optional_count("sliding_window"))
    return decoder(config, attention, layers, experts=experts(config, "intermediate_size"))


def olmoe(config: Config) -> Traits:
    attention = llama_attention(config, qk_norm="full")
    return decoder(config, attention, layer_stack(config, moe=True), experts=experts(config, "intermediate_size"))


def gpt_oss(config: Config) -> Traits:
    window = config.optional_count("sliding_window")
    return decoder(
        config,
        llama_attention(config, sinks=True),
        layer_stack(config, moe=True, window=window, windowed=lambda index: index % 2 == 0),
        experts=experts(config, "intermediate_size", bias=True, router_bias=True),
        activation="clamped_silu",
        norm="rms_fp32_scale",
    )


def qwen2_moe(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=config.flag("qkv_bias"), output_bias=False)
    windowed_below = config.optional_count("max_window_layers") or 0
    layers = layer_stack(
        config,
        moe=qwen_moe_layers(config),
        window=qwen_window(config),
        windowed=lambda index: index % 2 == 0 and index < windowed_below,
    )
    shared_size = config.count("shared_expert_intermediate_size", least=0)
    return mixed(config, attention, layers, shared_mlp_size=shared_size, shared_gate=True)


def qwen3_moe(config: Config) -> Traits:
    layers = layer_stack(config, moe=qwen_moe_layers(config), window=qwen_window(config))
    return mixed(config, llama_attention(config, qk_norm="head"), layers)


def qwen_moe_layers(config: Config) -> PerLayer:
    dense, step = set(config.counts("mlp_only_layers") or ()), config.count("decoder_sparse_step")
    has_experts = bool(config.optional_count("num_experts"))
    return lambda index: has_experts and index not in dense and (index + 1) % step == 0


def deepseek_v2(config: Config) -> Traits:
    grouped = config.get("topk_method") != "greedy"
    return _deepseek_moe(config, latent_attention(config), grouped) | {"mlp_bias": config.flag("mlp_bias")}


def deepseek_v3(config: Config) -> Traits:
    return _deepseek_moe(config, latent_attention(config))


def glm4_moe(config: Config) -> Traits:
    qk_norm = "head" if config.flag("use_qk_norm") else "none"
    attention = grouped_attention(config, qkv_bias=config.flag("attention_bias"), output_bias=False, qk_norm=qk_norm)
    return _deepseek_moe(config, attention)


def _deepseek_moe(config: Config, attention: Traits, grouped: bool = True) -> Traits:
    """Dense layers come first."""
    count = config.optional_count("num_experts") or 0
    first_moe = config.optional_count("first_k_dense_replace") or 0
    period = config.optional_count("moe_layer_freq", least=1) or 1
    if period > 1:
        config.note(f"moe_layer_freq {period} was kept, as in DeepSeek's code; transformers would ignore it")
    layers = layer_stack(config, moe=lambda index: count > 0 and index >= first_moe and index % period == 0)
    return with_shared_experts(config, attention, layers, grouped)


def with_shared_experts(
    config: Config, attention: Traits, layers: list[Layer], grouped: bool = True, **expert_traits: Any
) -> Traits:
    """Shared experts as wide as the routed ones, node-limited routing and multi-token prediction."""
    count = config.optional_count("num_experts") or 0
    shared = config.optional_count("n_shared_experts") if count else None
    traits = mixed(
        config,
        attention,
        layers,
        shared_mlp_size=shared * config.count("moe_intermediate_size") if shared else 0,
        **(routing_groups(config, count) if grouped else {}),
        **expert_traits,
    )
    return traits | {"mtp_layers": mtp_layers(config)}


def routing_groups(config: Config, count: int) -> Traits:
    groups = config.optional_count("n_group") or 1
    if count % groups:
        if config.spelling("n_group"):
            raise InputError(f"{groups} groups do not divide {count} experts", field="n_group")
        groups = 1  # the family's default was made for another number of experts
    return {"groups": groups, "top_groups": min(config.optional_count("topk_group") or groups, groups)}


def mixed(config: Config, attention: Traits, layers: list[Layer], **expert_traits: Any) -> Traits:
    """Layers that may be dense or sparse, with a width for each kind."""
    sparse = any(layer.moe for layer in layers)
    routed = experts(config, "moe_intermediate_size", **expert_traits) if sparse else None
    if routed and all(layer.moe for layer in layers) and not config.get("intermediate_size"):
        return decoder(config, attention, layers, experts=routed, mlp_size=routed["mlp_size"])  # no layer uses it
    return decoder(config, attention, layers, experts=routed)


def llama4_rotary_layers(config: Config, count: int) -> list[bool]:
    """Despite its name, no_rope_layers holds 1 for a layer with rotary positions."""
    interval = config.count("no_rope_layer_interval")
    rotary = config.counts("no_rope_layers") or [(index + 1) % interval for index in range(count)]
    check_covers_layers(rotary, count, "no_rope_layers")
    return [bool(entry) for entry in rotary]


def llama4(config: Config) -> Traits:
    count = config.count("num_hidden_layers")
    step, listed = config.count("interleave_moe_layer_step"), config.counts("moe_layers")
    moe_layers = set(range(step - 1, count, step) if listed is None else listed)
    rotary = llama4_rotary_layers(config, count)  # these attend within chunks
    chunk = config.optional_count("attention_chunk_size")
    layers = layer_stack(config, moe=moe_layers.__contains__, window=chunk, windowed=lambda index: rotary[index])
    qk_norm = "unweighted" if config.flag("use_qk_norm") else "none"
    routed = experts(config, "intermediate_size", shared_mlp_size=config.count("intermediate_size"))
    return decoder(
        config,
        llama_attention(config, qk_norm=qk_norm, chunked=True),
        layers,
        experts=routed if any(layer.moe for layer in layers) else None,
        mlp_size=config.count("intermediate_size_mlp"),
    )
