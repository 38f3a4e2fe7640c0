"""Every family that is read without transformers, by its `model_type`."""

from typing import NamedTuple

from . import classic, gemma4, indexed, linear_attention, mamba, qwen4, recent_dense, recent_sparse
from .family import Family, Keys, moe, sized

FAMILIES: dict[str, Family] = {
    name: family
    for module in (classic, recent_dense, recent_sparse, gemma4, linear_attention, qwen4, mamba, indexed)
    for name, family in module.FAMILIES.items()
}


class Relative(NamedTuple):
    """A multimodal model's language model that, on text, is a model of `family` with other defaults."""

    family: str
    defaults: Keys
    fixed: Keys  # what its code does whatever the config says


_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
RELATIVES = {
    "qwen3_vl": Relative("qwen3", _QWEN3_VL, {"use_sliding_window": False}),
    "qwen3_vl_moe": Relative(
        "qwen3_moe",
        sized(2048, 24, 16, 16, 5632, 151936, **moe(60, 4, 1408), **_QWEN3_VL),
        {"use_sliding_window": False, "norm_topk_prob": True},
    ),
}
