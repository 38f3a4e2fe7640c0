"""The parameters of a multimodal model's vision tower and projector, as transformers builds them. None is planned."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from .config import Config


def _linear(inputs: int, outputs: int, bias: bool = True) -> int:
    return (inputs + bias) * outputs


def _biased_layers(vision: Config, layers: int) -> int:
    """A ViT's: two LayerNorms, four projections and an ungated MLP, all with biases."""
    width, inner = vision.count("hidden_size"), vision.count("intermediate_size")
    return layers * (4 * width + 4 * _linear(width, width) + _linear(width, inner) + _linear(inner, width))


def _qwen(model: Config, vision: Config, text_width: int) -> int:
    width = vision.count("hidden_size")
    merged = width * vision.count("spatial_merge_size") ** 2
    patch = vision.count("in_channels") * vision.count("temporal_patch_size") * vision.count("patch_size") ** 2
    merger = _linear(merged, merged) + _linear(merged, vision.count("out_hidden_size"))
    ends = _linear(patch, width) + vision.count("num_position_embeddings") * width + 2 * width + merger
    return ends + _biased_layers(vision, vision.count("depth"))


def _qwen_deepstack(model: Config, vision: Config, text_width: int) -> int:
    """Some inner layers have a merger of their own."""
    merged = vision.count("hidden_size") * vision.count("spatial_merge_size") ** 2
    merger = 2 * merged + _linear(merged, merged) + _linear(merged, vision.count("out_hidden_size"))
    return _qwen(model, vision, text_width) + len(vision.items("deepstack_visual_indexes") or ()) * merger


def _kimi(model: Config, vision: Config, text_width: int) -> int:
    width = vision.count("hidden_size")
    merged = width * prod((vision.counts("merge_kernel_size") or ())[:2])
    positions = vision.count("pos_emb_height") * vision.count("pos_emb_width")
    ends = _linear(3 * vision.count("patch_size") ** 2, width) + (positions + 2) * width
    norm = 2 * (model.optional_count("projection_hidden_size") or _KIMI["hidden_size"])
    projector = norm + _linear(merged, merged) + _linear(merged, text_width)
    return ends + _biased_layers(vision, vision.count("num_hidden_layers")) + projector


def _pixtral(model: Config, vision: Config, text_width: int) -> int:
    width, bias = vision.count("hidden_size"), model.flag("multimodal_projector_bias")
    layer = width * (2 + 4 * width + 3 * vision.count("intermediate_size"))
    ends = width * (vision.count("num_channels") * vision.count("patch_size") ** 2 + 1)
    read_layers = model.get("vision_feature_layer")
    features = width * (len(read_layers) if isinstance(read_layers, list) else 1)
    merger = width + (width * (model.optional_count("spatial_merge_size") or 2)) ** 2
    projector = merger + _linear(features, text_width, bias) + _linear(text_width, text_width, bias)
    return ends + vision.count("num_hidden_layers") * layer + projector


def _patches(vision: Config) -> tuple[int, int]:
    """How many an image has, and the values in each."""
    side = vision.count("patch_size")
    return (vision.count("image_size") // side) ** 2, vision.count("num_channels") * side**2


def _siglip(model: Config, vision: Config, text_width: int) -> int:
    width, (patches, values) = vision.count("hidden_size"), _patches(vision)
    ends = _linear(values, width) + (patches + 2) * width
    pooling = _biased_layers(vision, 1) - width if vision.flag("vision_use_head") else 0  # one norm, and a probe
    return ends + pooling + _biased_layers(vision, vision.count("num_hidden_layers")) + width * (1 + text_width)


def _gemma4(model: Config, vision: Config, text_width: int) -> int:
    width, head_dim = vision.count("hidden_size"), vision.count("head_dim")
    attention = 2 * head_dim * (vision.count("num_attention_heads") + vision.count("num_key_value_heads"))
    layer = width * (4 + attention + 3 * vision.count("intermediate_size")) + 2 * head_dim
    ends = width * (3 * vision.count("patch_size") ** 2 + 2 * vision.count("position_embedding_size") + text_width)
    return ends + vision.count("num_hidden_layers") * layer


def _llama4(model: Config, vision: Config, text_width: int) -> int:
    width, (patches, values) = vision.count("hidden_size"), _patches(vision)
    ends = width * (values + patches + 6)  # a class token with its position, and two LayerNorms
    adapter = vision.count("intermediate_size") * vision.count("projector_input_dim")
    adapter += vision.count("projector_output_dim") ** 2 + vision.count("vision_output_dim") * text_width
    return ends + _biased_layers(vision, vision.count("num_hidden_layers")) + adapter


class Wrapper(NamedTuple):
    """A multimodal `model_type`."""

    text_type: str  # unless its text_config names one
    tower_params: Callable[[Config, Config, int], int]  # from the whole config, its vision_config and the text's width
    vision_defaults: dict[str, Any]


def _vit(width: int, inner: int, layers: int, patch: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "patch_size": patch}
    return sizes | {"num_channels": 3} | others


_QWEN = _vit(
    1152,
    4304,
    27,
    16,
    depth=27,
    in_channels=3,
    spatial_merge_size=2,
    temporal_patch_size=2,
    out_hidden_size=3584,
    num_position_embeddings=2304,
    deepstack_visual_indexes=[8, 16, 24],
)
_KIMI = _vit(1152, 4304, 27, 14, pos_emb_height=64, pos_emb_width=64, merge_kernel_size=[2, 2])
_GEMMA4 = _vit(
    768, 3072, 16, 16, num_attention_heads=12, num_key_value_heads=12, head_dim=64, position_embedding_size=10240
)
_LLAMA4 = _vit(
    768, 5632, 34, 14, image_size=448, projector_input_dim=4096, projector_output_dim=4096, vision_output_dim=7680
)

WRAPPERS = {
    **{name: Wrapper(name, _qwen, _QWEN) for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp")},
    **{name: Wrapper(name, _qwen_deepstack, _QWEN) for name in ("qwen3_vl", "qwen3_vl_moe")},
    "kimi_k25": Wrapper("deepseek_v3", _kimi, _KIMI),
    "mistral3": Wrapper("mistral", _pixtral, _vit(1024, 4096, 24, 16)),
    "gemma3": Wrapper("gemma3", _siglip, _vit(768, 3072, 12, 16, image_size=224, vision_use_head=True)),
    "gemma4": Wrapper("gemma4", _gemma4, _GEMMA4),
    "llama4": Wrapper("llama4", _llama4, _LLAMA4),
}
