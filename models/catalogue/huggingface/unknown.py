"""A family that no reader knows."""

from typing import Any

from ...architecture.model import Architecture
from ...base.fields import Reading
from .refusals import unknown_family


def read_unknown_family(
    keys: dict[str, Any], stated: object, field: str, name: str, reading: Reading, may_build: bool
) -> Architecture:
    raise unknown_family(keys, stated, field, "no other is read")
