"""The parts that families share. Each takes what the config says, and the traits that only the model code knows."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ...architecture.model import Layer
from ...base.errors import InputError
from ...base.messages import located, shown
from ...base.scalars import parse_choice
from .config import Config

Traits = dict[str, Any]  # fields of Architecture, or of one of its parts
PerLayer = Callable[[int], bool]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",  # one kernel
    "gelu_new": "gelu_new",  # the same function, spelt out op by op, as are the next four
    "gelu_fast": "gelu_new",
    "gelu_accurate": "gelu_new",
    "gelu_python_tanh": "gelu_new",
    "quick_gelu": "gelu_new",
    "relu": "relu",
    "relu2": "relu2",
}
_WINDOWED = {"full_attention": False, "sliding_attention": True, "chunked_attention": True}


def decoder(config: Config, attention: Traits, layers: list[Layer], **traits: Any) -> Traits:
    """Llama's block, unless `traits` say otherwise."""
    if "mlp_size" not in traits:
        traits["mlp_size"] = config.count("intermediate_size")
    if "activation" not in traits:
        traits["activation"] = activation(config, "hidden_act")
    return {
        "hidden_size": config.count("hidden_size"),
        "vocab_size": config.count("vocab_size"),
        "tied_embeddings": config.flag("tie_word_embeddings"),
        "max_positions": config.optional_count("max_position_embeddings") or None,
        "attention": attention,
        "layers": layers,
        **traits,
    }


def activation(config: Config, key: str) -> str:
    with located(within=key):
        return _ACTIVATIONS[parse_choice(config.get(key), tuple(_ACTIVATIONS))]


def grouped_attention(config: Config, *, qkv_bias: bool, output_bias: bool, **traits: Any) -> Traits:
    heads = config.count("num_attention_heads")
    kv_heads = config.optional_count("num_key_value_heads", least=1) or heads
    if heads % kv_heads:
        problem = f"{kv_heads} does not divide {heads} attention heads"
        raise InputError(problem, field="num_key_value_heads", fix="Give a divisor of the attention heads.")
    return {
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": config.optional_count("head_dim", least=1) or _head_dim(config, heads, exact=False),
        "qkv_bias": qkv_bias,
        "output_bias": output_bias,
        "dropout": config.number("attention_dropout") > 0,
        **traits,
    }


def llama_attention(config: Config, **traits: Any) -> Traits:
    bias = config.flag("attention_bias")
    return grouped_attention(config, qkv_bias=bias, output_bias=bias, **traits)


def fused_attention(config: Config, *, bias: bool, dropout: float, rotary: bool) -> Traits:
    """GPT's: as many key and value heads as query heads, all from one projection."""
    heads = config.count("num_attention_heads")
    if (config.optional_count("num_key_value_heads") or heads) != heads:
        config.note("num_key_value_heads was left out: this family has one key head for each query head")
    return {
        "num_heads": heads,
        "num_kv_heads": heads,
        "head_dim": _head_dim(config, heads, exact=True),
        "qkv_bias": bias,
        "output_bias": bias,
        "dropout": dropout > 0,
        "rotary": rotary,
        "fused_qkv": True,
    }


def latent_attention(config: Config) -> Traits:
    """The config's head_dim is only the rotary part here, and its key heads are not read."""
    heads = config.count("num_attention_heads")
    rope_dim = config.count("qk_rope_head_dim")
    bias = config.flag("attention_bias")
    latent = {
        "query_rank": config.optional_count("q_lora_rank") or None,
        "kv_rank": config.count("kv_lora_rank"),
        "rope_dim": rope_dim,
        "value_dim": config.count("v_head_dim"),
    }
    return {
        "num_heads": heads,
        "num_kv_heads": heads,
        "head_dim": config.count("qk_nope_head_dim", least=0) + rope_dim,
        "qkv_bias": bias,
        "output_bias": bias,
        "dropout": config.number("attention_dropout") > 0,
        "latent": latent,
    }


def _head_dim(config: Config, heads: int, exact: bool) -> int:
    hidden = config.count("hidden_size")
    if heads > hidden or (exact and hidden % heads):
        problem = f"{heads} attention heads do not divide the hidden size of {hidden}"
        raise InputError(problem, field=config.spelling("num_attention_heads") or "num_attention_heads")
    return hidden // heads


def experts(config: Config, width_key: str, **traits: Any) -> Traits:
    count, top_k = config.count("num_experts"), config.count("num_experts_per_tok")
    if top_k > count:
        raise InputError(f"{top_k} is more than the {count} experts", field="num_experts_per_tok")
    return {"count": count, "top_k": top_k, "mlp_size": config.count(width_key), **traits}


def layer_stack(
    config: Config, *, moe: PerLayer | bool = False, window: int | None = None, windowed: PerLayer | None = None
) -> list[Layer]:
    """Without `windowed`, every layer has the window. With it, the config's layer_types go first."""
    count = config.count("num_hidden_layers")
    if windowed and (listed := config.items("layer_types")):
        check_covers_layers(listed, count, "layer_types")
        windowed = [_is_windowed(kind) for kind in listed].__getitem__
    window = window or None
    return [
        _layer(moe if isinstance(moe, bool) else moe(index), window if not windowed or windowed(index) else None)
        for index in range(count)
    ]


def check_covers_layers(listed: list[Any], layers: int, key: str) -> None:
    """A longer list is what remains when someone cuts a model's depth."""
    if len(listed) < layers:
        raise InputError(f"lists {len(listed)} of the {layers} layers", field=key, fix="List them all, or remove it.")


def _is_windowed(kind: object) -> bool:
    if not isinstance(kind, str) or kind not in _WINDOWED:
        raise InputError(f"layers of type {shown(kind)} are not modelled", field="layer_types")
    return _WINDOWED[kind]


@lru_cache(maxsize=64)
def _layer(moe: bool, window: int | None) -> Layer:
    return Layer(moe=moe, window=window)
