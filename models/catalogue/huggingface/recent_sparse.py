"""Mixture-of-experts families of 2025 and later. Each follows its config class and modeling file in transformers."""

from ...architecture.model import Architecture, Layer
from ...architecture.numerics import Numerics
from ...base.errors import InputError
from . import numerics, numerics_writer
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, moe, sized
from .numerics_parts import (
    AUX_LOSS,
    BIASED_ROUTER,
    DECODER,
    DEEPSEEK_ROPE,
    INTERLEAVED_ROPE,
    LLAMA,
    WRITE_DEEPSEEK_ROUTER,
    WRITE_JITTERED_ROUTER,
    carried,
    only,
    plain_router,
    query_scaled_rope,
    usual,
)
from .parts import (
    Traits,
    by_layer,
    decoder,
    experts,
    grouped_attention,
    latent_attention,
    layer_stack,
    llama_attention,
    moe_by_layer,
    mtp_layers,
    with_variants,
)
from .recent_dense import mistral_yarn, rope_parameters_by_layer_type
from .rope import rope, rope_by_layer_type
from .sparse import mixed, routing_groups, with_shared_experts

_MIMO_PERIOD = 6


def mistral4(config: Config) -> Traits:
    first_moe = config.optional_count("first_k_dense_replace") or 0
    layers = layer_stack(config, moe=lambda index: index >= first_moe)
    return with_shared_experts(config, latent_attention(config), layers)


def _mistral4_router(config: Config, model: Architecture) -> Traits:
    normalized = config.flag("norm_topk_prob")
    return numerics.deepseek_router(config, "softmax", normalize_top_k=normalized, fp32_logits=False)


def _one_dense_layer(config: Config) -> list[Layer]:
    layers = layer_stack(config, moe=moe_by_layer(config, 1))
    config.overruled("first_k_dense_replace", sum(not layer.moe for layer in layers))
    return layers


def glm4_moe_lite(config: Config) -> Traits:
    return with_shared_experts(config, latent_attention(config), _one_dense_layer(config))


def minimax_m2(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=False, output_bias=False, qk_norm="full")
    config.overruled("shared_intermediate_size", 0)
    if config.flag("use_mtp") and (modules := config.optional_count("num_mtp_modules")):
        config.note(f"num_mtp_modules {modules} was left out; to plan them, set num_nextn_predict_layers")
    routed = experts(config, "intermediate_size")
    return decoder(config, attention, layer_stack(config, moe=True), experts=routed, mtp_layers=mtp_layers(config))


def _minimax_rope(config: Config, model: Architecture) -> Traits:
    """`rotary_dim` is the older way to give the rotated fraction."""
    stated = config.optional_count("rotary_dim", least=1)
    fraction = min(stated / model.attention.head_dim, 1.0) if stated else None
    return {
        "rope": rope(config.with_defaults(partial_rotary_factor=fraction), model, fraction_key="partial_rotary_factor")
    }


def _minimax_router(config: Config, model: Architecture) -> Traits:
    config.expect("scoring_func", "sigmoid")
    return numerics.router(
        config, score="sigmoid", normalize_top_k=True, balancing_bias=True, jitter=numerics.jitter(config)
    )


def hy_v3(config: Config) -> Traits:
    attention = llama_attention(config, qk_norm="head")
    traits = with_shared_experts(config, attention, _one_dense_layer(config), grouped=False)
    return traits | {"mlp_bias": config.flag("mlp_bias")}


def _hy_v3_router(config: Config, model: Architecture) -> Traits:
    for key in ("moe_router_enable_expert_bias", "moe_router_use_sigmoid", "route_norm"):
        config.expect(key, True)
    scale = config.real("router_scaling_factor")
    return numerics.deepseek_router(config, "sigmoid", scale=scale, normalize_top_k=True, balancing_bias=True)


def _write_hy_v3(model: Architecture) -> Keys:
    shared = model.experts.shared_mlp_size // model.experts.mlp_size if model.experts else 0
    return {"num_shared_experts": shared, "num_nextn_predict_layers": model.mtp_layers}


def ernie4_5_moe(config: Config) -> Traits:
    """transformers holds the router's balancing bias as a parameter here, so it counts as one."""
    if config.flag("use_bias"):
        raise InputError("a bias in the output head is not modelled", field="use_bias", fix="Set it to false.")
    first, last = config.count("moe_layer_start_index", least=0), config.count("moe_layer_end_index", least=-1)
    period = config.count("moe_layer_interval")
    layers = layer_stack(
        config, moe=lambda index: (index + 1) % period == 0 and index >= first and (last < 0 or index <= last)
    )
    attention = grouped_attention(config, qkv_bias=False, output_bias=False, dropout=False)
    return with_shared_experts(config, attention, layers, grouped=False, router_bias=True)


def _ernie_decoder(config: Config, model: Architecture) -> Traits:
    config.expect("attention_dropout", 0)
    return numerics.decoder(config, model) | {"attention_dropout": 0.0}


def _write_ernie(model: Architecture) -> Keys:
    keys: Keys = {"num_nextn_predict_layers": model.mtp_layers, "moe_layer_start_index": model.num_layers}
    if routed := model.experts:
        sparse = [index for index, layer in enumerate(model.layers) if layer.moe] or [model.num_layers]
        keys |= {
            "moe_num_experts": routed.count,
            "moe_k": routed.top_k,
            "moe_intermediate_size": routed.mlp_size,
            "moe_num_shared_experts": routed.shared_mlp_size // routed.mlp_size,
            "moe_layer_start_index": sparse[0],
            "moe_layer_end_index": sparse[-1],
            "moe_layer_interval": sparse[1] - sparse[0] if sparse[1:] else 1,
        }
    return keys


def mimo_v2_flash(config: Config) -> Traits:
    """Layers with a window have sinks, and twice the key heads."""
    earlier_keys = config.optional_count("sliding_window_size")  # the makers' key leaves out the query's own
    layers = layer_stack(
        config,
        moe=moe_by_layer(config, 1),
        window=earlier_keys + 1 if earlier_keys else config.count("sliding_window"),
        windowed=lambda index: index > 0 and (index + 1) % _MIMO_PERIOD > 0,
    )
    bias, value_dim = config.flag("attention_bias"), config.count("v_head_dim")
    full = grouped_attention(config, qkv_bias=bias, output_bias=False, value_head_dim=value_dim)
    windowed = full | {"num_kv_heads": 2 * full["num_kv_heads"], "sinks": True}
    config.overruled("swa_num_key_value_heads", windowed["num_kv_heads"])
    for key, built in (
        ("hybrid_layer_pattern", [bool(layer.window) for layer in layers]),
        ("moe_layer_freq", [layer.moe for layer in layers]),
    ):
        if isinstance(config.get(key), list) and by_layer(config, key, {0: False, 1: True}) != built:
            config.note(f"{key} was not followed: transformers reads layer_types and mlp_layer_types alone")
    traits = mixed(config, full, layers, **routing_groups(config, config.count("num_experts")))
    return traits | with_variants(layers, [windowed if layer.window else full for layer in layers])


def _mimo(config: Config, model: Architecture) -> Traits:
    config.expect("layernorm_epsilon", config.real("rms_norm_eps", zero=True))
    scale = config.real("attention_value_scale") if config.get("attention_value_scale") else 1.0
    return rope_by_layer_type(config, model, "partial_rotary_factor") | {"value_scale": scale}


def _write_mimo_numerics(values: Numerics) -> Keys:
    return rope_parameters_by_layer_type(values) | {"attention_value_scale": values.value_scale}


def _write_mimo(model: Architecture) -> Keys:
    first = model.attention
    return {"v_head_dim": first.value_dim, "num_key_value_heads": first.num_kv_heads // (2 if first.sinks else 1)}


def latent(query_rank: int | None, kv_rank: int, unrotated_dim: int, value_dim: int) -> Keys:
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": kv_rank}
    return ranks | {"qk_nope_head_dim": unrotated_dim, "qk_rope_head_dim": 64, "v_head_dim": value_dim}


DEEPSEEK_WRITERS = (writes.decoder, writes.deepseek_experts, writes.moe_by_layer)

FAMILIES = {
    "mistral4": Family(
        mistral4,
        sized(4096, 36, 32, 32, 12288, 131072, **moe(128, 4, 2048, n_shared_experts=1), **latent(1024, 256, 64, 128)),
        (writes.decoder, writes.deepseek_experts),
        (DECODER, query_scaled_rope("rope_interleave"), Numeric(_mistral4_router, WRITE_DEEPSEEK_ROUTER)),
        usual(
            1e-6,
            1048576,
            rope_parameters=mistral_yarn(1e4, 128.0, 8192),
            rope_interleave=True,
            routed_scaling_factor=1.0,
            norm_topk_prob=True,
            pad_token_id=11,
        ),
    ),
    "glm4_moe_lite": Family(
        glm4_moe_lite,
        sized(2048, 47, 20, 20, 10240, 154880, **moe(64, 4, 1536, n_shared_experts=1), **latent(768, 512, 192, 256)),
        DEEPSEEK_WRITERS,
        (DECODER, DEEPSEEK_ROPE, BIASED_ROUTER),
        usual(1e-5, 202752, rope_interleave=True, routed_scaling_factor=1.8, norm_topk_prob=True),
    ),
    "minimax_m2": Family(
        minimax_m2,
        sized(3072, 62, 48, 8, 1536, 200064, head_dim=128, **moe(256, 8)),
        (writes.decoder, writes.expert_keys("num_local_experts", "intermediate_size"), writes.mtp),
        (
            DECODER,
            Numeric(_minimax_rope, numerics_writer.partial_rope),
            Numeric(_minimax_router, WRITE_JITTERED_ROUTER),
        ),
        usual(1e-6, 196608, rope_theta=5e6, **AUX_LOSS),
    ),
    "hy_v3": Family(
        hy_v3,
        sized(4096, 80, 64, 8, 13312, 120832, head_dim=128, **moe(192, 8, 1536, n_shared_experts=1)),
        (writes.decoder, writes.expert_keys("num_experts", "moe_intermediate_size"), writes.moe_by_layer, _write_hy_v3),
        (
            *LLAMA,
            Numeric(
                _hy_v3_router,
                numerics_writer.router_keys(
                    router_scaling_factor="scale",
                    aux_loss_alpha="aux_loss_coefficient",
                    seq_aux="aux_loss_per_sequence",
                ),
            ),
            carried("enable_moe_fp32_combine"),
            only("qk_norm", True),
        ),
        usual(
            1e-5,
            131072,
            rope_theta=11158840.0,
            initializer_range=0.006,
            router_scaling_factor=2.826,
            enable_moe_fp32_combine=True,
        ),
    ),
    "ernie4_5_moe": Family(
        ernie4_5_moe,
        sized(
            2560,
            28,
            20,
            4,
            12288,
            103424,
            tie_word_embeddings=True,
            moe_layer_start_index=1,
            moe_layer_end_index=-1,
            moe_layer_interval=1,
            **moe(64, 6, 1536, n_shared_experts=2),
        ),
        (writes.decoder, _write_ernie),
        (
            Numeric(_ernie_decoder, DECODER.write),
            INTERLEAVED_ROPE,
            plain_router(normalize_top_k=True, balancing_bias=True, fp32_logits=True),
            carried("moe_norm_min"),
        ),
        usual(1e-5, 131072, rope_theta=5e5, pad_token_id=0, moe_norm_min=1e-12, **AUX_LOSS),
    ),
    "mimo_v2_flash": Family(
        mimo_v2_flash,
        sized(4096, 48, 64, 4, 16384, 152576, head_dim=192, v_head_dim=128, sliding_window=129, **moe(256, 8, 2048)),
        (*DEEPSEEK_WRITERS, writes.window_by_layer, _write_mimo),
        (DECODER, Numeric(_mimo, _write_mimo_numerics), BIASED_ROUTER),
        usual(
            1e-5,
            131072,
            rope_theta=5e6,
            rope_local_base_freq=1e4,
            partial_rotary_factor=0.334,
            attention_value_scale=0.707,
            routed_scaling_factor=1.0,
            norm_topk_prob=True,
        ),
    ),
}
