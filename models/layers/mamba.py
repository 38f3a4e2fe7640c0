"""Mamba-2: a state-space mixer."""

from typing import Self

from pydantic import model_validator

from ..base.errors import InputError
from ..base.values import Frozen
from .part import HeadDim, Heads


class Mamba2(Frozen):
    heads: Heads
    head_dim: HeadDim
    state_size: HeadDim
    groups: Heads = 1  # the heads of a group share B and C
    conv_kernel: HeadDim = 4
    chunk_size: HeadDim = 128
    conv_bias: bool = True
    bias: bool = False  # of both projections

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.heads % self.groups:
            raise InputError(f"{self.groups} does not divide {self.heads} heads", field="groups")
        return self
