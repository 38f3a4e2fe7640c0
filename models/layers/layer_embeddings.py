"""Embedding tables that feed layers other than the first: by hashed n-grams, or by token."""

from ..base.values import Frozen
from .part import HeadDim, Heads, Width


class NgramEmbedding(Frozen):
    """Each layer that has one states its table's rows."""

    width: Width  # of all heads together
    heads: Heads  # each looks up one row
    conv_kernel: HeadDim = 4


class PerLayerEmbedding(Frozen):
    width: Width  # for each layer
    vocab_size: Width
