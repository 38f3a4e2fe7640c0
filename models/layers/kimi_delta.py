"""Kimi delta attention: linear attention whose state decays by one gate for each channel."""

from ..base.values import Frozen
from .part import HeadDim, Heads


class KimiDelta(Frozen):
    heads: Heads
    head_dim: HeadDim
    conv_kernel: HeadDim = 4
