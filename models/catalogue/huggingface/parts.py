"""The parts that families share. Each takes what the config says, and the traits that only the model code knows."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from ...architecture.model import Layer
from ...base.errors import InputError
from ...base.limits import MAX_LAYERS, check_limit
from ...base.messages import located, shown
from ...base.scalars import parse_choice
from .config import Config

Traits = dict[str, Any]  # fields of Architecture, or of one of its parts
T = TypeVar("T")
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
    "xielu": "xielu",
}
_WINDOWED = {"full_attention": False, "attention": False, "sliding_attention": True, "chunked_attention": True}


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
    if windowed and (listed := by_layer(config, "layer_types", _WINDOWED)):
        windowed = listed.__getitem__
    window = window or None
    return [
        _layer(moe if isinstance(moe, bool) else moe(index), window if not windowed or windowed(index) else None)
        for index in range(count)
    ]


def check_covers_layers(listed: list[Any], layers: int, key: str) -> None:
    """A longer list is what remains when someone cuts a model's depth."""
    if len(listed) < layers:
        raise InputError(f"lists {len(listed)} of the {layers} layers", field=key, fix="List them all, or remove it.")


def by_layer(config: Config, key: str, meanings: Mapping[Any, T], whole: bool = False) -> list[T] | None:
    """A list, or a string of letters, with an entry for each layer. With `whole`, it also tells their number."""
    stated = config.get(key)
    listed = list(stated[: MAX_LAYERS + 1]) if isinstance(stated, str) else config.items(key)
    if not listed:
        return None
    field = config.spelling(key) or key
    check_limit(len(listed), MAX_LAYERS, "layers", field=field)
    count = len(listed) if whole else config.count("num_hidden_layers")
    check_covers_layers(listed, count, field)
    for kind in listed[:count]:
        if not isinstance(kind, str | int) or kind not in meanings:
            fix = f"It has {', '.join(map(str, meanings))}."
            raise InputError(f"layers of type {shown(kind)} are not modelled in this family", field=field, fix=fix)
    return [meanings[kind] for kind in listed[:count]]


def moe_by_layer(config: Config, dense_layers: int) -> PerLayer:
    """By `mlp_layer_types`, or else after the first `dense_layers`."""
    listed = by_layer(config, "mlp_layer_types", {"dense": False, "sparse": True})
    return listed.__getitem__ if listed else lambda index: index >= dense_layers


def with_variants(layers: list[Layer], attentions: list[Traits], in_mtp: Traits | None = None) -> Traits:
    """For layers that each have the attention at their index. `in_mtp` is that of a prediction module."""
    distinct: list[Traits] = []

    def having(layer: Layer, attention: Traits) -> Layer:
        if attention not in distinct:
            distinct.append(attention)
        return layer.model_copy(update={"variant": distinct.index(attention)})

    varied = [having(layer, attention) for layer, attention in zip(layers, attentions, strict=True)]
    module = having(layers[-1], in_mtp) if in_mtp else None
    return {"layers": varied, "attention": distinct[0], "attention_variants": distinct[1:], "mtp_layer": module}


def mtp_layers(config: Config) -> int:
    return config.optional_count("num_nextn_predict_layers") or 0


@lru_cache(maxsize=64)
def _layer(moe: bool, window: int | None) -> Layer:
    return Layer(moe=moe, window=window)
