"""Hybrids of attention and Mamba-2. Each follows its config class and modeling file in transformers."""

import math
from collections.abc import Mapping

from ...architecture.model import Architecture, Layer
from ...architecture.numerics import Numerics
from ...base.errors import InputError
from ...base.messages import shown
from ...base.scalars import folded
from . import numerics, numerics_writer
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, moe, sized
from .numerics_parts import (
    AUX_LOSS,
    BIASED_ROUTER,
    DECODER,
    GRANITE_DEFAULTS,
    GRANITE_SCALES,
    WHOLE_ROPE,
    carried,
    only,
    plain_router,
    unused,
    usual,
)
from .parts import Traits, activation, by_layer, decoder, experts, grouped_attention, llama_attention, mtp_layers
from .sparse import routing_groups

_BY_LETTER = {
    "M": Layer(mixer="mamba2", feed_forward=False),
    "*": Layer(feed_forward=False),
    "-": Layer(mixer=None),
    "E": Layer(mixer=None, moe=True),
}
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_BY_NAME = {name: _BY_LETTER[letter] for name, letter in _LETTERS.items()}
_LARGEST_FP32 = 3e38  # for a time step without an upper limit: strict JSON has no infinity


def _mamba2(config: Config, heads: int, head_dim: int, bias_key: str) -> Traits:
    groups = config.count("n_groups")
    if heads % groups:
        raise InputError(
            f"{groups} does not divide {heads} Mamba heads", field=config.spelling("n_groups") or "n_groups"
        )
    return {
        "heads": heads,
        "head_dim": head_dim,
        "state_size": config.count("ssm_state_size"),
        "groups": groups,
        "conv_kernel": config.count("conv_kernel"),
        "chunk_size": config.count("chunk_size"),
        "conv_bias": config.flag("use_conv_bias"),
        "bias": config.flag(bias_key),
    }


def _time_step_limits(config: Config, model: Architecture) -> Traits:
    limits = config.items("time_step_limit") or [0.0, math.inf]
    # transformers 5 saves infinity as {"__float__": "Infinity"}.
    bounds = [next(iter(bound.values()), None) if isinstance(bound, Mapping) else bound for bound in limits]
    if len(bounds) != 2:
        raise InputError(f"expected the least and the most, got {shown(limits)}", field="time_step_limit")
    least, most = bounds
    unlimited = most is None or most in (math.inf, _LARGEST_FP32) or folded(str(most)) in ("inf", "infinity")
    return {
        "time_step_least": config.checked_real("time_step_limit", least, zero=True),
        "time_step_most": None if unlimited else config.checked_real("time_step_limit", most),
    }


def _write_time_step_limits(values: Numerics) -> Keys:
    if not values.time_step_least and not values.time_step_most:
        return {}
    return {"time_step_limit": [values.time_step_least, values.time_step_most or _LARGEST_FP32]}


def _pattern(config: Config, list_key: str, letters_key: str) -> list[Layer] | None:
    return by_layer(config, list_key, _BY_NAME, whole=True) or by_layer(config, letters_key, _BY_LETTER, whole=True)


def nemotron_h(config: Config) -> Traits:
    """Each layer is one mixer or one feed-forward, and the pattern alone says how many there are."""
    layers = _pattern(config, "layer_types", "hybrid_override_pattern") or []
    if not config.spelling("layer_types") and not config.spelling("hybrid_override_pattern"):
        config.defaulted["hybrid_override_pattern"] = config.get("hybrid_override_pattern")
    if not layers:
        raise InputError("missing", field="hybrid_override_pattern", fix="Give M, *, - or E for each layer.")
    config.overruled("num_hidden_layers", len(layers))
    attention = grouped_attention(config, qkv_bias=False, output_bias=False, rotary=False)
    config.overruled("attention_head_dim", attention["head_dim"])
    modules = mtp_layers(config)
    module = _prediction_layer(config) if modules else None
    every = [*layers, module] if module else layers
    traits = decoder(
        config,
        attention,
        layers,
        activation=activation(config, "mlp_hidden_act"),
        gated_mlp=False,
        mlp_bias=config.flag("mlp_bias"),
        norm="rms_fp32_scale",
        mtp_layers=modules,
        mtp_layer=module,
    )
    if any(layer.mixer == "mamba2" for layer in every):
        traits["mamba2"] = _mamba2(config, config.count("mamba_num_heads"), config.count("mamba_head_dim"), "use_bias")
    if any(layer.moe for layer in every):
        traits["experts"] = experts(
            config,
            "moe_intermediate_size",
            shared_mlp_size=config.count("moe_shared_expert_intermediate_size"),
            latent_size=config.optional_count("moe_latent_size", least=1),
            **routing_groups(config, config.count("num_experts")),
        )
    return traits


def _prediction_layer(config: Config) -> Layer:
    """A module's pattern as one layer."""
    pattern = _pattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
    first, *rest = pattern or (_BY_LETTER["*"], _BY_LETTER["E"])
    if not rest:
        return first
    if len(rest) > 1 or first.feed_forward or rest[0].mixer:
        problem = "a prediction module of more than a mixer and then a feed-forward is not modelled"
        raise InputError(problem, field="mtp_hybrid_override_pattern", fix="Set num_nextn_predict_layers to 0.")
    return Layer(mixer=first.mixer, moe=rest[0].moe)


def _letters(layer: Layer) -> str:
    mixer = {"attention": "*", "mamba2": "M"}.get(layer.mixer or "", "")
    return mixer + ("E" if layer.moe else "-" if layer.feed_forward else "")


def _write_nemotron_h(model: Architecture) -> Keys:
    own = {"hybrid_override_pattern": "".join(map(_letters, model.layers)), "mlp_hidden_act": writes.activation(model)}
    keys = writes.decoder(model) | writes.mtp(model) | own
    del keys["hidden_act"]
    if model.mtp_layer:
        keys["mtp_hybrid_override_pattern"] = _letters(model.mtp_layer)
    if mixer := model.mamba2:
        keys |= {
            "mamba_num_heads": mixer.heads,
            "mamba_head_dim": mixer.head_dim,
            "ssm_state_size": mixer.state_size,
            "n_groups": mixer.groups,
            "conv_kernel": mixer.conv_kernel,
            "chunk_size": mixer.chunk_size,
            "use_conv_bias": mixer.conv_bias,
            "use_bias": mixer.bias,
        }
    if routed := model.experts:
        keys |= writes.expert_keys("n_routed_experts", "moe_intermediate_size")(model)
        keys |= {"moe_shared_expert_intermediate_size": routed.shared_mlp_size, "moe_latent_size": routed.latent_size}
        keys |= {"n_group": routed.groups, "topk_group": routed.top_groups}
    return keys


def _nemotron_h_decoder(config: Config, model: Architecture) -> Traits:
    traits = numerics.decoder(config, model, "layer_norm_epsilon")
    for key in ("norm_eps", "rms_norm_eps"):
        config.expect(key, traits["norm_epsilon"])
    return traits | {"padding_token": None}  # its embedding has none


def granitemoehybrid(config: Config) -> Traits:
    """Every layer has the shared MLP, which is all that a model without experts has."""
    mixers = {name: layer.mixer for name, layer in _BY_NAME.items() if layer.mixer}
    listed = by_layer(config, "layer_types", mixers) or ["mamba2"] * config.count("num_hidden_layers")
    sparse, shared_size = bool(config.optional_count("num_experts")), config.count("shared_intermediate_size", least=0)
    return decoder(
        config,
        llama_attention(config, rotary=folded(str(config.get("position_embedding_type"))) == "rope"),
        [Layer(mixer=mixer, moe=sparse) for mixer in listed],
        mlp_size=config.count("intermediate_size") if sparse else shared_size,
        experts=experts(config, "intermediate_size", shared_mlp_size=shared_size) if sparse else None,
        mamba2=_granite_mamba2(config) if "mamba2" in listed else None,
    )


def _granite_mamba2(config: Config) -> Traits:
    heads, width = config.count("mamba_num_heads"), config.count("mamba_expand") * config.count("hidden_size")
    head_dim = width // heads if config.get("mamba_head_dim") in (None, "auto") else config.count("mamba_head_dim")
    if heads * head_dim != width:
        problem = f"{heads} heads of {head_dim} are not mamba_expand * hidden_size, which is {width}"
        raise InputError(problem, field="mamba_n_heads")
    return _mamba2(config, heads, head_dim, "mamba_proj_bias")


def _write_granite(model: Architecture) -> Keys:
    keys = writes.decoder(model) | {
        "layer_types": ["attention" if layer.mixer == "attention" else "mamba" for layer in model.layers],
        "position_embedding_type": "rope" if model.attention.rotary else "nope",
        "shared_intermediate_size": model.experts.shared_mlp_size if model.experts else model.mlp_size,
        "num_local_experts": 0,
    }
    if mixer := model.mamba2:
        keys |= {
            "mamba_n_heads": mixer.heads,
            "mamba_d_head": mixer.head_dim,
            "mamba_expand": mixer.heads * mixer.head_dim // model.hidden_size,
            "mamba_d_state": mixer.state_size,
            "mamba_n_groups": mixer.groups,
            "mamba_d_conv": mixer.conv_kernel,
            "mamba_chunk_size": mixer.chunk_size,
            "mamba_conv_bias": mixer.conv_bias,
            "mamba_proj_bias": mixer.bias,
        }
    return keys | writes.expert_keys("num_local_experts", "intermediate_size")(model)


def _granite_rope(config: Config, model: Architecture) -> Traits:
    return (WHOLE_ROPE if model.attention.rotary else _NO_ROPE).read(config, model)


_NO_ROPE = unused("rope_theta", "rope_parameters", "partial_rotary_factor")
_TIME_STEP_LIMITS = Numeric(_time_step_limits, _write_time_step_limits)
_MAMBA2 = {"mamba_num_heads": 128, "conv_kernel": 4, "use_conv_bias": True}
_INITIALISATION = {
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 1e-4,
    "rescale_prenorm_residual": True,
}

FAMILIES = {
    "nemotron_h": Family(
        nemotron_h,
        sized(
            4096,
            4,
            32,
            8,
            21504,
            131072,
            head_dim=128,
            hybrid_override_pattern="ME*-",
            mlp_hidden_act="relu2",
            mamba_head_dim=64,
            ssm_state_size=128,
            n_groups=8,
            chunk_size=128,
            **_MAMBA2,
            **moe(8, 2, 7688, moe_shared_expert_intermediate_size=7688),
        ),
        (_write_nemotron_h,),
        (
            Numeric(
                _nemotron_h_decoder,
                numerics_writer.named(layer_norm_epsilon="norm_epsilon", attention_dropout="attention_dropout"),
            ),
            BIASED_ROUTER,
            _TIME_STEP_LIMITS,
            _NO_ROPE,
            carried(*_INITIALISATION),
            only("mamba_hidden_act", "silu", "swish"),
        ),
        {"layer_norm_epsilon": 1e-5, "routed_scaling_factor": 1.0, "norm_topk_prob": True, **_INITIALISATION},
    ),
    "granitemoehybrid": Family(
        granitemoehybrid,
        sized(
            4096,
            32,
            32,
            None,
            11008,
            32000,
            shared_intermediate_size=1024,
            mamba_expand=2,
            ssm_state_size=256,
            n_groups=1,
            chunk_size=256,
            **_MAMBA2,
            **moe(8, 2),
        ),
        (_write_granite,),
        (
            DECODER,
            Numeric(_granite_rope, WHOLE_ROPE.write),
            GRANITE_SCALES,
            _TIME_STEP_LIMITS,
            plain_router(score_before_top_k=False),
        ),
        usual(1e-6, 2048, **GRANITE_DEFAULTS, **AUX_LOSS),
    ),
}
