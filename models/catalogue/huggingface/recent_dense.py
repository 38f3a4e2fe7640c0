"""Dense families of 2025 and later. Each follows its config class and modeling file in transformers."""

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope
from . import dense, numerics_writer
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, sized
from .numerics import rate
from .numerics_parts import DECODER, GRANITE_DEFAULTS, GRANITE_SCALES, LLAMA, query_scaled_rope, usual
from .parts import Traits, decoder, grouped_attention, layer_stack, llama_attention
from .rope import rope_by_layer_type
from .sparse import llama4_rotary_layers

_OLMO3_PERIOD = 4


def smollm3(config: Config) -> Traits:
    rotary = llama4_rotary_layers(config, config.count("num_hidden_layers"))
    layers = layer_stack(config, window=dense.qwen_window(config), windowed=lambda index: not rotary[index])
    return decoder(config, llama_attention(config), layers, mlp_bias=config.flag("mlp_bias"))


def _layers_without_rope(config: Config, model: Architecture) -> Traits:
    rotary = llama4_rotary_layers(config, model.num_layers)
    return {"layers_without_rope": [index for index in range(model.num_layers) if not rotary[index]]}


def olmo3(config: Config) -> Traits:
    window = config.optional_count("sliding_window")
    layers = layer_stack(config, window=window, windowed=lambda index: (index + 1) % _OLMO3_PERIOD > 0)
    return dense.olmo2(config) | {"layers": layers}


def _olmo3_rope(config: Config, model: Architecture) -> Traits:
    found = rope_by_layer_type(config, model)
    stated = config.real("rope_theta")
    if found["local_rope"] and not config.get("rope_parameters") and found["local_rope"].base != stated:
        config.note(
            f"transformers gives the windowed layers a RoPE base of {found['local_rope'].base:g}, not {stated:g}"
        )
    return found


def rope_parameters_by_layer_type(numerics: Numerics) -> Keys:
    ropes = {"full_attention": numerics.rope, "sliding_attention": numerics.local_rope or numerics.rope}
    return {"rope_parameters": {kind: numerics_writer.rope_parameters(rope) for kind, rope in ropes.items() if rope}}


def seed_oss(config: Config) -> Traits:
    biases = config.flag("attention_bias"), config.flag("attention_out_bias")
    return decoder(
        config,
        grouped_attention(config, qkv_bias=biases[0], output_bias=biases[1]),
        layer_stack(config),
        mlp_bias=config.flag("mlp_bias"),
        residual_dropout=config.number("residual_dropout") > 0,
    )


_RESIDUAL_DROPOUT = Numeric(
    lambda config, model: {"residual_dropout": rate(config, "residual_dropout")},
    numerics_writer.named(residual_dropout="residual_dropout"),
)


def apertus(config: Config) -> Traits:
    return decoder(config, llama_attention(config, qk_norm="head"), layer_stack(config), gated_mlp=False)


def _explicit_rope(numerics: Numerics) -> Keys:
    """Without `rope_scaling`, Apertus would take its default scaling."""
    return numerics_writer.whole_rope(numerics) | {
        "rope_scaling": numerics_writer.scaling_keys(numerics.rope or Rope())
    }


def ministral3(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=False, output_bias=False)
    return decoder(config, attention, layer_stack(config, window=config.optional_count("sliding_window")))


def mistral_yarn(base: float, factor: float, original_positions: int) -> Keys:
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_positions}
    return scaling | {"rope_theta": base, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


_APERTUS_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 12e6,
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}

FAMILIES = {
    "smollm3": Family(
        smollm3,
        sized(2048, 36, 16, 4, 11008, 128256, tie_word_embeddings=True, no_rope_layer_interval=4),
        (writes.decoder, writes.qwen, writes.window_by_layer, writes.rope_by_layer),
        (*LLAMA, Numeric(_layers_without_rope, lambda numerics: {})),
        usual(1e-6, 32768, rope_theta=2e6, pad_token_id=128004),
    ),
    "granite": Family(
        dense.llama,
        sized(4096, 32, 32, None, 11008, 32000),
        (writes.decoder,),
        (*LLAMA, GRANITE_SCALES),
        usual(1e-6, 2048, **GRANITE_DEFAULTS),
    ),
    "olmo3": Family(
        olmo3,
        sized(4096, 32, 32, None, 11008, 50304, sliding_window=4096),
        (writes.decoder, writes.window_by_layer),
        (DECODER, Numeric(_olmo3_rope, rope_parameters_by_layer_type)),
        usual(1e-5, 2048, rope_theta=5e5, rope_local_base_freq=5e5, pad_token_id=1),
    ),
    "seed_oss": Family(
        seed_oss,
        sized(
            4096,
            64,
            80,
            8,
            27648,
            155136,
            head_dim=128,
            attention_bias=True,
            attention_dropout=0.1,
            residual_dropout=0.1,
        ),
        (writes.decoder, lambda model: {"attention_out_bias": model.attention.output_bias}),
        (*LLAMA, _RESIDUAL_DROPOUT),
        usual(1e-6, 524288, pad_token_id=1),
    ),
    "apertus": Family(
        apertus,
        sized(4096, 32, 32, None, 14336, 131072, hidden_act="xielu"),
        (writes.decoder,),
        (DECODER, Numeric(LLAMA[1].read, _explicit_rope)),
        usual(1e-5, 65536, rope_theta=12e6, rope_parameters=_APERTUS_ROPE, pad_token_id=3),
    ),
    "ministral3": Family(
        ministral3,
        sized(4096, 34, 32, 8, 14336, 131072, head_dim=128),
        (writes.decoder, writes.one_window),
        (DECODER, query_scaled_rope()),
        usual(1e-5, 262144, rope_parameters=mistral_yarn(1e6, 16.0, 16384), pad_token_id=11),
    ),
}
