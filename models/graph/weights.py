"""Parameters, named and shaped as in the Hugging Face model code."""

from enum import Enum
from math import prod
from typing import NamedTuple


class WeightSplit(Enum):
    REPLICATED = "whole on every rank"
    TENSOR = "split by tp"
    VOCABULARY = "split by tp, after the framework's padding"
    EXPERT = "split by ep and etp"
    EXPERT_ONLY = "split by ep"


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    split: WeightSplit = WeightSplit.REPLICATED
    matmul: bool = False  # every token that reaches it multiplies with it
    frozen: bool = False  # it has no gradient and no optimizer state

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def routed(self) -> bool:
        return self.split in (WeightSplit.EXPERT, WeightSplit.EXPERT_ONLY)
