"""What is known of one family: how its config is read, with which defaults, and how it is written again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics
from .config import Config
from .parts import Traits

Keys = dict[str, Any]  # of a config
ReadNumerics = Callable[[Config, Architecture], Traits]


class Numeric(NamedTuple):
    """Some fields of `Numerics`, from a config and back."""

    read: ReadNumerics
    write: Callable[[Numerics], Keys]


class Family(NamedTuple):
    read: Callable[[Config], Traits]
    defaults: Keys  # those of its config class in transformers; a key that is not here is null, false or zero
    write: tuple[Callable[[Architecture], Keys], ...]
    numerics: tuple[Numeric, ...]
    numerics_defaults: Keys
    model_type: str | None = None  # under which transformers builds its language model, where that is not its name

    @property
    def all_defaults(self) -> Keys:
        return self.defaults | self.numerics_defaults


def sized(
    hidden: int, layers: int, heads: int, kv_heads: int | None, mlp: int | None, vocab: int, **others: Any
) -> Keys:
    sizes = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
    }
    return {"hidden_act": "silu"} | sizes | others


def moe(count: int, top_k: int | None, width: int | None = None, **others: Any) -> Keys:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width, **others}
