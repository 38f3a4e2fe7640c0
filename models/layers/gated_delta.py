"""Gated DeltaNet: linear attention whose state decays by one gate for each head."""

from typing import Self

from pydantic import model_validator

from ..base.errors import InputError
from ..base.values import Frozen
from .part import HeadDim, Heads


class GatedDelta(Frozen):
    key_heads: Heads
    value_heads: Heads
    key_dim: HeadDim  # of one head
    value_dim: HeadDim
    conv_kernel: HeadDim = 4

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.value_heads % self.key_heads:
            raise InputError(f"{self.key_heads} does not divide {self.value_heads} value heads", field="key_heads")
        return self
