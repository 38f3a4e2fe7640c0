"""Gemma 4's language model, as its config class and modeling file in transformers have it."""

from collections.abc import Mapping

from ...architecture.model import Architecture, Layer
from ...base.errors import InputError
from ...base.messages import located, shown
from . import numerics, numerics_writer
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, sized
from .numerics_parts import DECODER, usual
from .parts import Traits, activation, decoder, experts, layer_stack, llama_attention, with_variants
from .recent_dense import rope_parameters_by_layer_type
from .rope import rope_by_layer_type

_PERIOD = 6
_LAYERS_OWN = {"head_dim": "head_dim", "num_key_value_heads": "num_kv_heads"}  # what `per_layer_config` may set


def gemma4(config: Config) -> Traits:
    """Experts stand beside the dense MLP, and the last layers may borrow keys and values."""
    sparse, window = config.flag("enable_moe_block"), config.count("sliding_window")
    layers = layer_stack(config, moe=sparse, window=window, windowed=lambda index: (index + 1) % _PERIOD > 0)
    layers[-1] = Layer(moe=sparse)  # whatever layer_types say
    first_borrower = len(layers) - (config.optional_count("num_kv_shared_layers") or 0)
    if {layer.window for layer in layers[: max(first_borrower, 0)]} != {layer.window for layer in layers}:
        raise InputError("leaves no earlier layer of each kind to borrow from", field="num_kv_shared_layers")
    attentions = [
        attention | {"borrows_kv": index >= first_borrower}
        for index, attention in enumerate(_attentions(config, layers))
    ]
    width = config.count("intermediate_size")
    if config.flag("use_double_wide_mlp") and first_borrower < len(layers):
        if sparse:
            raise InputError("a wider MLP beside some layers' experts is not modelled", field="use_double_wide_mlp")
        layers[first_borrower:] = [
            layer.model_copy(update={"mlp_size": 2 * width}) for layer in layers[first_borrower:]
        ]
    traits = decoder(
        config,
        attentions[0],
        layers,
        activation=activation(config, "hidden_activation"),
        norm="rms_fp32_scale",
        norm_placement="both",
        logit_softcap=config.number("final_logit_softcapping") > 0,
        experts=experts(config, "moe_intermediate_size", shared_mlp_size=width, own_norms=True) if sparse else None,
    )
    if layer_width := config.optional_count("hidden_size_per_layer_input"):
        traits["per_layer_embedding"] = {"width": layer_width, "vocab_size": config.count("vocab_size_per_layer_input")}
    return traits | with_variants(layers, attentions)


def _attentions(config: Config, layers: list[Layer]) -> list[Traits]:
    """A config that transformers saved has the full layers' sizes in `per_layer_config`."""
    windowed = llama_attention(config, qk_norm="head", value_norm=True)
    full = windowed | {"keys_are_values": config.flag("attention_k_eq_v")}
    if not config.spelling("per_layer_config"):
        full["head_dim"] = config.count("global_head_dim")
        if full["keys_are_values"]:
            full["num_kv_heads"] = config.optional_count("num_global_key_value_heads", least=1) or full["num_kv_heads"]
    attentions = [windowed if layer.window else full for layer in layers]
    listed = config.section("per_layer_config")
    with located(within="per_layer_config"):
        for key in listed.names():
            own = listed.get(key)
            if not (key.isdecimal() and len(key) < 9 and isinstance(own, Mapping) and own.keys() <= _LAYERS_OWN.keys()):
                fix = f"A layer, by its index, may set {' and '.join(_LAYERS_OWN)}."
                raise InputError(f"{shown(key)}: {shown(own)} is not modelled", fix=fix)
            if int(key) < len(layers):
                sizes = {_LAYERS_OWN[name]: listed.section(key).count(name) for name in own}
                attentions[int(key)] = attentions[int(key)] | sizes
    return attentions


def _write(model: Architecture) -> Keys:
    keys = writes.gemma(model) | writes.window_by_layer(model) | {"num_kv_shared_layers": 0}
    for layer in model.layers:
        attention = model.attention_of(layer) or model.attention
        keys["num_kv_shared_layers"] += attention.borrows_kv
        if not layer.window:
            keys |= {"global_head_dim": attention.head_dim, "num_global_key_value_heads": attention.num_kv_heads}
            keys["attention_k_eq_v"] = attention.keys_are_values
        else:
            keys |= {"head_dim": attention.head_dim, "num_key_value_heads": attention.num_kv_heads}
    keys["use_double_wide_mlp"] = any(layer.mlp_size for layer in model.layers)
    keys["hidden_size_per_layer_input"] = model.per_layer_embedding.width if model.per_layer_embedding else 0
    if embedding := model.per_layer_embedding:
        keys["vocab_size_per_layer_input"] = embedding.vocab_size
    if routed := model.experts:
        keys |= {"enable_moe_block": True, "num_experts": routed.count, "top_k_experts": routed.top_k}
        keys["moe_intermediate_size"] = routed.mlp_size
    return keys


def _numerics(config: Config, model: Architecture) -> Traits:
    return rope_by_layer_type(config, model) | {
        "embedding_scale": model.hidden_size**0.5,
        "attention_scale": 1.0,
        "logit_softcap": numerics.cap(config, "final_logit_softcapping"),
        "router": {"normalize_top_k": True},
    }


_WRITE_NUMERICS = numerics_writer.joined(
    rope_parameters_by_layer_type, numerics_writer.named(final_logit_softcapping="logit_softcap")
)
_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}

FAMILIES = {
    "gemma4": Family(
        gemma4,
        sized(
            2304,
            30,
            8,
            4,
            9216,
            262144,
            head_dim=256,
            global_head_dim=512,
            sliding_window=512,
            hidden_activation="gelu_pytorch_tanh",
            tie_word_embeddings=True,
            hidden_size_per_layer_input=256,
            vocab_size_per_layer_input=262144,
        ),
        (writes.decoder, _write),
        (DECODER, Numeric(_numerics, _WRITE_NUMERICS)),
        usual(1e-6, 131072, rope_theta=1e6, rope_local_base_freq=1e4, rope_parameters=_ROPE, pad_token_id=0),
        model_type="gemma4_text",
    )
}
