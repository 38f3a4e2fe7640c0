"""Compressed attention: one shared key and value, over a short window and a compressed past."""

from typing import Annotated

from pydantic import Field

from ..base import limits
from ..base.values import Frozen
from .part import HeadDim, Heads, Width


class CompressedAttention(Frozen):
    query_rank: Width
    rope_dim: HeadDim
    output_groups: Heads  # each group of heads is projected to `output_rank`, and all of those to the stream
    output_rank: Width
    ratio: Annotated[int, Field(ge=0, le=limits.MAX_HEAD_DIM)] = 0  # tokens to a compressed key. 0: only the window
