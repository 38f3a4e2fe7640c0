"""The config that a model of an unknown family is built from, here and in its exports."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ...architecture.counts import parameter_counts
from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.limits import MAX_LAYERS, check_nesting

COUNTED_PARAMS = "counted_params"  # among `Numerics.family_keys`: what the config was seen to build
_LARGEST_FP32 = 3e38  # strict JSON has no infinity
_WORD = re.compile(rf"[\w.*+-]{{0,{MAX_LAYERS}}}", re.ASCII)  # so no path, address or Hub id
# What names code, files or a checkpoint's form, and not the model.
_LEFT_OUT = re.compile(
    r"_(?!_float__)|.*(_implementation|remote_code|quantization_config|compression_config)$"
    r"|(auto_map|custom_pipelines|architectures|name|(torch_)?dtype|id2label|label2id|transformers_\w+)$"
)


def plain_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, switches and single words alone."""
    return _plain(keys, 0)


def _plain(value: Any, depth: int) -> Any:
    check_nesting(depth)
    if isinstance(value, Mapping):
        if value.get("__float__") == "Infinity":
            return _LARGEST_FP32
        kept = {str(key): each for key, each in value.items() if _is_plain(str(key)) and _is_plain(each)}
        return {key: _plain(each, depth + 1) for key, each in kept.items() if not _LEFT_OUT.match(key)}
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1) for each in value if _is_plain(each)]
    return math.copysign(_LARGEST_FP32, value) if isinstance(value, float) and math.isinf(value) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    if isinstance(value, float):
        return not math.isnan(value)
    return value is None or isinstance(value, int | list | tuple | Mapping)


def own_config(model: Architecture) -> dict[str, Any] | None:
    """None for a model that a family's reader gave. A stored model may have been edited, so it is checked again."""
    if model.numerics is None or model.numerics.own_config is None:
        return None
    try:
        keys = json.loads(model.numerics.own_config)
    except (ValueError, RecursionError):
        keys = None
    counted = dict(model.numerics.family_keys).get(COUNTED_PARAMS)
    if not isinstance(keys, dict) or keys.get("model_type") != model.family or counted != parameter_counts(model).total:
        problem = f"{model.name} is no longer the model that its own config builds"
        raise InputError(problem, fix="Change its config.json, and plan from that.")
    return plain_config(keys)
