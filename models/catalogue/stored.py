"""An architecture as JSON. Stored jobs hold this form, so it must stay readable: keys may be added, never changed."""

from itertools import groupby
from typing import Annotated, Any

from pydantic import Field

from ..architecture.model import Architecture, Layer
from ..base.fields import Reading, validate
from ..base.limits import MAX_LAYERS, check_limit
from ..base.values import Frozen


class _LayerRun(Layer):
    count: Annotated[int, Field(ge=1)] = 1


class _LayerRuns(Frozen):
    layers: Annotated[tuple[_LayerRun, ...], Field(max_length=MAX_LAYERS)]


def model_to_dict(model: Architecture) -> dict[str, Any]:
    """Equal layers in a row are written once, with their count."""
    runs = [{"count": len(list(equal)), **layer.model_dump()} for layer, equal in groupby(model.layers)]
    left_out = {"layers"} if model.numerics else {"layers", "numerics"}  # an old job keeps its form, and so its hash
    return model.model_dump(mode="json", exclude=left_out) | {"layers": runs}


def is_stored_model(content: dict[str, Any]) -> bool:
    return "family" in content and "layers" in content and "model_type" not in content


def model_from_dict(content: dict[str, Any]) -> Architecture:
    runs = validate(_LayerRuns, {"layers": content["layers"]}, Reading()).layers
    check_limit(sum(run.count for run in runs), MAX_LAYERS, "layers", field="layers")
    layers = [layer for run in runs for layer in [Layer(**run.model_dump(exclude={"count"}))] * run.count]
    return validate(Architecture, content | {"layers": layers}, Reading())
