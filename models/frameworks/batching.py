"""How each framework groups parameters into the collectives of data parallelism."""

from math import inf
from typing import NamedTuple

from ..base.values import CURRENT_YEAR, MIB
from .stack import Stack
from .state import State

DDP_BUCKET_BYTES = 25 * MIB
MEGATRON_BUCKET_ELEMENTS = 40_000_000
MEGATRON_ELEMENTS_A_RANK = 1_000_000
ZERO_COALESCES_YEAR = 2022  # release 0.6. In 0.3.16 each tensor is its own call, given a list of every rank's part
ZERO_ALL_REDUCES_YEAR = 2024  # release 0.12.4 made use_multi_rank_bucket_allreduce the default


class Batching(NamedTuple):
    """A bucket closes at so many elements, but never splits a weight. None: one call for each block."""

    reduced_elements: float | None = None
    gathered_elements: float | None = None
    all_reduces: bool = False  # a whole bucket, of which each rank keeps its shard
    reduces_after_backward: bool = False  # so nothing hides it
    gathers_in_step: bool = False  # the optimizer's step ends only when all have the new weights
    lists_ranks: bool = False  # the host copies each rank's part of each call on its own


def fsdp_batching(stack: Stack, state: State, replicas: int) -> Batching:
    return Batching(DDP_BUCKET_BYTES / state.reduce_bytes) if state.buckets_all_gradients else Batching()


def distributed_optimizer_batching(stack: Stack, state: State, replicas: int) -> Batching:
    """Buckets grow with dp * cp, so that a rank's share stays large. Without overlap, a stage's buffer is one."""
    if state.reduces_per_micro_batch:
        return Batching()
    elements = max(MEGATRON_BUCKET_ELEMENTS, MEGATRON_ELEMENTS_A_RANK * replicas) if stack.dp_overlap else inf
    return Batching(elements, elements)


def zero_batching(stack: Stack, state: State, replicas: int) -> Batching:
    assert state.buckets
    year, buckets = CURRENT_YEAR - stack.age_years, state.buckets
    if not state.gathers_per_micro_batch:
        after_backward = not buckets.filled_in_backward
        return Batching(buckets.elements, inf, year >= ZERO_ALL_REDUCES_YEAR, after_backward, gathers_in_step=True)
    if year < ZERO_COALESCES_YEAR:
        return Batching(1, 1, lists_ranks=True)
    return Batching(buckets.elements, buckets.prefetch_elements)
