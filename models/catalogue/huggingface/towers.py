"""The parameters of a multimodal model's towers and their projectors, as transformers builds them. None is planned."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from ...base.errors import InputError
from ...base.fields import Reading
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


def _gemma4_audio(model: Config, audio: Config, text_width: int) -> int:
    """A conformer after two convolutions."""
    width, outputs = audio.count("hidden_size"), audio.count("output_proj_dims")
    first, second, *_ = (audio.counts("subsampling_conv_channels") or []) + [0, 0]
    ends = 10 * first + (9 * first + 1) * second + first // 4 * second * width + (width + 1 + text_width) * outputs
    layer = width * (24 * width + 9 + audio.count("conv_kernel_size")) + width // audio.count("num_attention_heads")
    return ends + audio.count("num_hidden_layers") * layer


def _llama4(model: Config, vision: Config, text_width: int) -> int:
    width, (patches, values) = vision.count("hidden_size"), _patches(vision)
    ends = width * (values + patches + 6)  # a class token with its position, and two LayerNorms
    adapter = vision.count("intermediate_size") * vision.count("projector_input_dim")
    adapter += vision.count("projector_output_dim") ** 2 + vision.count("vision_output_dim") * text_width
    return ends + _biased_layers(vision, vision.count("num_hidden_layers")) + adapter


class Tower(NamedTuple):
    params: Callable[[Config, Config, int], int]  # from the whole config, the tower's own and the text's width
    defaults: dict[str, Any]


class Wrapper(NamedTuple):
    """A multimodal `model_type`."""

    text_type: str  # unless its text_config names one
    vision: Tower
    audio: Tower | None = None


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

_GEMMA4_AUDIO = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "conv_kernel_size": 5,
    "subsampling_conv_channels": [128, 32],
    "output_proj_dims": 1536,
}

WRAPPERS = {
    **{name: Wrapper(name, Tower(_qwen, _QWEN)) for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp")},
    **{name: Wrapper(name, Tower(_qwen_deepstack, _QWEN)) for name in ("qwen3_vl", "qwen3_vl_moe")},
    "kimi_k25": Wrapper("deepseek_v3", Tower(_kimi, _KIMI)),
    "mistral3": Wrapper("mistral", Tower(_pixtral, _vit(1024, 4096, 24, 16))),
    "gemma3": Wrapper("gemma3", Tower(_siglip, _vit(768, 3072, 12, 16, image_size=224, vision_use_head=True))),
    "gemma4": Wrapper("gemma4", Tower(_gemma4, _GEMMA4), Tower(_gemma4_audio, _GEMMA4_AUDIO)),
    "llama4": Wrapper("llama4", Tower(_llama4, _LLAMA4)),
}


def left_out(keys: dict[str, Any], wrapper: Wrapper | None, text_width: int) -> str:
    """The towers of a multimodal config, in words. They are not planned, so a fault in one stops nothing."""
    whole, parts = Config(keys, {}, Reading()), []
    for kind in ("vision", "audio"):
        tower: Tower | None = getattr(wrapper, kind, None)
        if keys.get(f"{kind}_config") is None:
            continue
        if tower is None:
            parts.append(f"its {kind} tower, whose parameters were not counted")
            continue
        try:
            params = tower.params(whole, whole.section(f"{kind}_config", defaults=tower.defaults), text_width)
            parts.append(f"the {params:,} parameters of its {kind} tower and projector")
        except InputError as error:
            parts.append(f"its {kind} tower, which could not be counted ({error.field}: {error.problem})")
    return " or ".join(parts) or "any vision tower (the config has no vision_config)"
