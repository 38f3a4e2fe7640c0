"""The indexer of sparse attention, which scores every visible key cheaply and chooses those that a query attends to."""

from ..base.values import Frozen
from .part import HeadDim, Heads, Width


class Indexer(Frozen):
    heads: Heads
    head_dim: HeadDim
    top_k: Width  # keys that a query attends to, at most. Of compressed attention: compressed keys
    pooling: HeadDim = 1  # of plain attention: this many neighbouring keys are scored, and chosen, as one
    borrowed: bool = False  # the layer has no indexer of its own, and takes an earlier layer's choice
