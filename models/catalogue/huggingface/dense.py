"""Dense families. Each function follows the family's modeling file in transformers."""

from ...architecture.model import Layer
from ...base.fields import check_range
from ...base.limits import MAX_WIDTH
from ...base.messages import located
from .config import Config
from .parts import Traits, activation, decoder, fused_attention, grouped_attention, layer_stack, llama_attention

_GPT_MLP_RATIO = 4
_LAYER_NORM_GPT = {"gated_mlp": False, "norm": "layer"}


def llama(config: Config) -> Traits:
    return decoder(config, llama_attention(config), layer_stack(config), mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=False, output_bias=False)
    layers = layer_stack(config, window=config.optional_count("sliding_window"), windowed=lambda _: True)
    return decoder(config, attention, layers)


def qwen2(config: Config) -> Traits:
    return decoder(config, grouped_attention(config, qkv_bias=True, output_bias=False), _qwen_layers(config))


def qwen3(config: Config) -> Traits:
    return decoder(config, llama_attention(config, qk_norm="head"), _qwen_layers(config))


def qwen_window(config: Config) -> int | None:
    return config.optional_count("sliding_window") if config.flag("use_sliding_window") else None


def _qwen_layers(config: Config) -> list[Layer]:
    first_windowed = config.optional_count("max_window_layers") or 0
    return layer_stack(config, window=qwen_window(config), windowed=lambda index: index >= first_windowed)


def gemma2(config: Config) -> Traits:
    return _gemma(config, llama_attention(config, softcap=config.number("attn_logit_softcapping") > 0), period=2)


def gemma3(config: Config) -> Traits:
    return _gemma(config, llama_attention(config, qk_norm="head"), period=config.count("sliding_window_pattern"))


def _gemma(config: Config, attention: Traits, period: int) -> Traits:
    window = config.optional_count("sliding_window")
    return decoder(
        config,
        attention,
        layer_stack(config, window=window, windowed=lambda index: (index + 1) % period > 0),
        activation=activation(config, "hidden_activation"),
        norm="rms_fp32_scale",
        norm_placement="both",
        logit_softcap=config.number("final_logit_softcapping") > 0,
    )


def phi3(config: Config) -> Traits:
    attention = grouped_attention(config, qkv_bias=False, output_bias=False, fused_qkv=True)
    layers = layer_stack(config, window=config.optional_count("sliding_window"))
    return decoder(config, attention, layers, residual_dropout=config.number("resid_pdrop") > 0)


def olmo2(config: Config) -> Traits:
    attention = llama_attention(config, qk_norm="full")
    return decoder(config, attention, layer_stack(config), norm="rms_fp32_scale", norm_placement="post")


def nemotron(config: Config) -> Traits:
    return llama(config) | _LAYER_NORM_GPT | {"norm_bias": True}


def gpt2(config: Config) -> Traits:
    positions = config.count("n_positions")
    return decoder(
        config,
        fused_attention(config, bias=True, dropout=config.number("attn_pdrop"), rotary=False),
        layer_stack(config),
        mlp_size=config.optional_count("n_inner", least=1) or _GPT_MLP_RATIO * config.count("hidden_size"),
        activation=activation(config, "activation_function"),
        mlp_bias=True,
        norm_bias=True,
        residual_dropout=config.number("resid_pdrop") > 0,
        learned_positions=positions,
        max_positions=positions,
        **_LAYER_NORM_GPT,
    )


def gpt_neox(config: Config) -> Traits:
    bias, dropout = config.flag("attention_bias"), config.number("attention_dropout")
    return decoder(
        config,
        fused_attention(config, bias=bias, dropout=dropout, rotary=True),
        layer_stack(config),
        mlp_bias=True,
        norm_bias=True,
        parallel_residual=config.flag("use_parallel_residual"),
        residual_dropout=config.number("hidden_dropout") > 0,
        **_LAYER_NORM_GPT,
    )


def mpt(config: Config) -> Traits:
    """transformers builds one form of MPT, whatever the config says: ALiBi, no biases, and as many key heads."""
    attention, ratio = config.section("attn_config"), config.number("expansion_ratio")
    dropout = attention.number("attn_pdrop")
    mlp_size = ratio * config.count("hidden_size")
    with located(within="expansion_ratio"):
        check_range(mlp_size, 1, MAX_WIDTH)
    if ratio != _GPT_MLP_RATIO:
        config.note(f"expansion_ratio {ratio:g} was kept, as in llm-foundry; transformers would build 4")
    multihead = attention.get("attn_type") in (None, "multihead_attention")
    if not (config.flag("no_bias") and multihead) or attention.get("alibi") is False or attention.flag("qk_ln"):
        config.note("read as transformers builds MPT: multi-head attention with ALiBi, no biases and no QK norm")
    return decoder(
        config,
        fused_attention(config, bias=False, dropout=dropout, rotary=False),
        layer_stack(config),
        mlp_size=int(mlp_size),
        activation="gelu",
        residual_dropout=dropout > 0 or config.number("resid_pdrop") > 0,  # transformers uses the attention's rate
        max_positions=config.optional_count("max_seq_len") or None,
        **_LAYER_NORM_GPT,
    )
