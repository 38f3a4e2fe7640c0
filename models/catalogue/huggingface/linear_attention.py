"""Hybrids of attention and the delta rule. Each follows its config class and modeling file in transformers."""

from ...architecture.model import Architecture, Layer, Mixer
from ...base.errors import InputError
from ...base.messages import located
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, moe, sized
from .numerics_parts import (
    AUX_LOSS,
    BIASED_ROUTER,
    DECODER,
    PARTIAL_ROPE,
    QWEN_ROUTER,
    fixed,
    only,
    plain_router,
    unused,
    usual,
)
from .parts import PerLayer, Traits, by_layer, decoder, latent_attention, llama_attention, moe_by_layer, mtp_layers
from .recent_sparse import latent
from .sparse import mixed, qwen_moe_layers, with_shared_experts

_ATTENDS = {"full_attention": True, "attention": True, "linear_attention": False, "mamba": False}
_KIMI_PERIOD = 4


def _stack(attends: list[bool], mixer: Mixer, sparse: PerLayer) -> list[Layer]:
    return [Layer(moe=sparse(index), mixer="attention" if full else mixer) for index, full in enumerate(attends)]


def gated_delta_model(config: Config, sparse: PerLayer, attending_types: tuple[str, ...] = ()) -> Traits:
    """Qwen3-Next's: attention has an output gate, and so has the shared expert."""
    attends = by_layer(config, "layer_types", _ATTENDS | dict.fromkeys(attending_types, True))
    if attends is None:
        period = config.count("full_attention_interval")
        attends = [(index + 1) % period == 0 for index in range(config.count("num_hidden_layers"))]
    layers = _stack(attends, "gated_delta", sparse)
    attention = llama_attention(config, qk_norm="head", output_gate=True)
    config.overruled("attn_output_gate", True)
    if any(layer.moe for layer in layers):
        shared_size = config.count("shared_expert_intermediate_size", least=0)
        traits = mixed(config, attention, layers, shared_mlp_size=shared_size, shared_gate=True)
    else:
        traits = decoder(config, attention, layers)
    modules = mtp_layers(config)
    return traits | {
        "norm": "rms_fp32_scale",
        "gated_delta": None if all(attends) else _gated_delta(config),
        "mtp_layers": modules,
        "mtp_layer": Layer(moe=layers[-1].moe) if modules and not attends[-1] else None,  # a module always attends
    }


def _gated_delta(config: Config) -> Traits:
    key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise InputError(f"{key_heads} does not divide {value_heads} value heads", field="linear_num_key_heads")
    return {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_dim": config.count("linear_key_head_dim"),
        "value_dim": config.count("linear_value_head_dim"),
        "conv_kernel": config.count("linear_conv_kernel_dim"),
    }


def _layer_types(model: Architecture) -> Keys:
    return {
        "layer_types": [
            "full_attention" if layer.mixer == "attention" else "linear_attention" for layer in model.layers
        ]
    }


def write_gated_delta(model: Architecture) -> Keys:
    keys = writes.decoder(model) | _layer_types(model) | {"mtp_num_hidden_layers": model.mtp_layers}
    if mixer := model.gated_delta:
        keys |= {
            "linear_num_key_heads": mixer.key_heads,
            "linear_num_value_heads": mixer.value_heads,
            "linear_key_head_dim": mixer.key_dim,
            "linear_value_head_dim": mixer.value_dim,
            "linear_conv_kernel_dim": mixer.conv_kernel,
        }
    return keys


def kimi_linear(config: Config) -> Traits:
    """The makers' `linear_attn_config` goes before transformers' own keys for the sizes."""
    own = config.section("linear_attn_config")
    attends = by_layer(config, "layer_types", _ATTENDS) or _kimi_attends(own, config.count("num_hidden_layers"))
    layers = _stack(attends, "kimi_delta", moe_by_layer(config, config.optional_count("first_k_dense_replace") or 0))
    with located(within="linear_attn_config"):
        stated = [own.optional_count(key, least=1) for key in ("num_heads", "head_dim", "short_conv_kernel_size")]
    mixer = {
        "heads": stated[0] or config.count("linear_num_heads"),
        "head_dim": stated[1] or config.count("linear_head_dim"),
        "conv_kernel": stated[2] or config.count("linear_conv_kernel_dim"),
    }
    traits = with_shared_experts(config, latent_attention(config) | {"rotary": False}, layers)
    config.overruled("tie_word_embeddings", False)
    traits["tied_embeddings"] = False
    positions = config.optional_count("model_max_length") or traits["max_positions"]
    return traits | {"kimi_delta": None if all(attends) else mixer, "max_positions": positions}


def _kimi_attends(own: Config, count: int) -> list[bool]:
    with located(within="linear_attn_config"):
        full, linear = own.counts("full_attn_layers"), own.counts("kda_layers")
        if full is None or linear is None:
            return [index > 0 and index % _KIMI_PERIOD == 0 for index in range(count)]
        if missing := set(range(1, count + 1)) - {*full, *linear}:
            fix = "List every layer, counted from 1, in full_attn_layers or kda_layers."
            raise InputError(f"layer {min(missing)} has no kind", fix=fix)
    return [index + 1 not in linear for index in range(count)]


def _write_kimi(model: Architecture) -> Keys:
    keys = _layer_types(model)
    if mixer := model.kimi_delta:
        keys |= {
            "linear_num_heads": mixer.heads,
            "linear_head_dim": mixer.head_dim,
            "linear_conv_kernel_dim": mixer.conv_kernel,
        }
    return keys


def _write_kimi_experts(model: Architecture) -> Keys:
    return {
        "num_local_experts" if key == "n_routed_experts" else key: value
        for key, value in writes.deepseek_experts(model).items()
    }


GATED_DELTA = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
QWEN_NUMERICS = (DECODER, PARTIAL_ROPE, fixed(zero_centered_norm=True))
_QWEN = usual(1e-6, 32768, partial_rotary_factor=0.25)

FAMILIES = {
    "qwen3_next": Family(
        lambda config: gated_delta_model(config, qwen_moe_layers(config)),
        sized(
            2048,
            48,
            16,
            2,
            5632,
            151936,
            **GATED_DELTA,
            **moe(512, 10, 512, shared_expert_intermediate_size=512, decoder_sparse_step=1),
        ),
        (write_gated_delta, writes.qwen_experts),
        (*QWEN_NUMERICS, QWEN_ROUTER),
        _QWEN | AUX_LOSS | {"norm_topk_prob": True},
    ),
    "qwen3_5": Family(
        lambda config: gated_delta_model(config, lambda index: False),
        sized(4096, 32, 16, 4, 12288, 248320, **GATED_DELTA),
        (write_gated_delta,),
        QWEN_NUMERICS,
        _QWEN,
        model_type="qwen3_5_text",
    ),
    "qwen3_5_moe": Family(
        lambda config: gated_delta_model(config, lambda index: True),
        sized(2048, 40, 16, 2, None, 248320, **GATED_DELTA, **moe(256, 8, 512, shared_expert_intermediate_size=512)),
        (write_gated_delta, writes.qwen_experts),
        (*QWEN_NUMERICS, plain_router(normalize_top_k=True), only("norm_topk_prob", True)),
        _QWEN | AUX_LOSS,
        model_type="qwen3_5_moe_text",
    ),
    "kimi_linear": Family(
        kimi_linear,
        sized(
            2304,
            27,
            32,
            32,
            9216,
            163840,
            linear_num_heads=32,
            linear_head_dim=128,
            linear_conv_kernel_dim=4,
            **moe(256, 8, 1024, n_shared_experts=1, first_k_dense_replace=1),
            **latent(None, 512, 128, 128),
        ),
        (writes.decoder, _write_kimi_experts, writes.moe_by_layer, _write_kimi),
        (
            DECODER,
            BIASED_ROUTER,
            only("moe_router_activation_func", "sigmoid"),
            only("mla_use_nope", True),
            unused("rope_theta", "rope_parameters"),
        ),
        usual(1e-5, 1048576, routed_scaling_factor=2.446, norm_topk_prob=True, pad_token_id=163839),
    ),
}
