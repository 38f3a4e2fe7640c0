"""The base of configs that have gained fields since they were first stored."""

from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from ..base.values import Frozen

LATER = object()  # marks a field, as in `Annotated[bool, LATER]`


class Extended(Frozen):
    """A `LATER` field is not dumped at its default, so a model that has no use for it keeps its form and its hash."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields.items()
        unused = {name for name, field in fields if LATER in field.metadata and getattr(self, name) == field.default}
        return {name: value for name, value in dump(self).items() if name not in unused}
