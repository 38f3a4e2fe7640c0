"""How a framework keeps parameters, their gradients and the optimizer's state."""

from typing import NamedTuple


class Holding(NamedTuple):
    """Bytes for each parameter: on every rank, and divided among the ranks that ZeRO shards over."""

    whole: int = 0
    sharded: int = 0

    def sharded_if(self, condition: bool) -> "Holding":
        return Holding(0, self.whole + self.sharded) if condition else self


class State(NamedTuple):
    """How parameters, gradients and Adam's state are kept under one ZeRO stage."""

    weights: Holding
    gradients: Holding
    master: Holding
    moments: Holding
    reduce_bytes: int  # of a gradient on the wire
    gathers_per_micro_batch: int = 0  # 1: kept from forward to backward; 2: gathered again for backward
    reduces_per_micro_batch: bool = False
    lazy_gradients: bool = False  # freed after each step, and allocated as backward reaches them
    copies_parameters: bool = False  # in and out of communication buffers
    bucket_bytes: int = 0
    buckets_all_gradients: bool = False  # where there are replicas, their buckets hold a second copy of the gradients
    autocasts: bool = False  # weights and the residual stream stay fp32, and each matmul casts its own operands
