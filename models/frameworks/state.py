"""How a framework keeps parameters, their gradients and the optimizer's state."""

from typing import Literal, NamedTuple

from ..base.values import CURRENT_YEAR
from .stack import Stack

# A matrix is a matmul's weight within a layer: what low precision, nf4 and Muon apply to.
Kind = Literal["other", "matrices", "frozen_other", "frozen_matrices"]

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "int8": 1}
NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)  # a byte's scale for each 64, and an fp32 scale for each 256 of those
INT8_SCALE_BYTES = 4 / 256  # bitsandbytes and torchao scale 8-bit moments in blocks


class Holding(NamedTuple):
    """Bytes for each parameter: on every rank, and divided among the ranks that ZeRO shards over."""

    whole: float = 0
    sharded: float = 0

    @property
    def total(self) -> float:
        return self.whole + self.sharded

    def sharded_if(self, condition: bool) -> "Holding":
        return Holding(0, self.total) if condition else self

    def resized(self, size: float) -> "Holding":
        """Held in the same places, in another dtype."""
        return Holding(size if self.whole else 0, size if self.sharded else 0)


class Keeping(NamedTuple):
    """What is kept for one kind of parameter, before any of it is offloaded."""

    weights: Holding
    gradients: Holding = Holding()
    master: Holding = Holding()
    moments: Holding = Holding()
    stepping: Holding = Holding()  # alive only during the optimizer's step
    transposes: Holding = Holding()  # of quantized weights, where the GPU's matmuls cannot read them either way round


class Buckets(NamedTuple):
    """An engine that copies gradients, as backward makes them, into flat buckets of a fixed size."""

    elements: int  # of one bucket
    at_once: int  # buckets
    filled_in_backward: bool  # otherwise whole gradients wait for its end
    standing: bool  # the buckets and the gradients' shards are made once, and not in each backward pass
    step_elements: int | None  # the optimizer's step takes so many at a time; None: the whole shard
    live_elements: int = 0  # gathered weights stay for backward, up to so many
    prefetch_elements: int = 0


class State(NamedTuple):
    """How parameters, gradients and the optimizer's state are kept under one ZeRO stage.

    The holdings are those of trained parameters other than matrices, and `keeping` gives any kind's.
    """

    weights: Holding
    gradients: Holding
    master: Holding
    moments: Holding
    reduce_bytes: int  # of a gradient on the wire
    frozen_other: Holding  # weights, and nothing else
    frozen_matrices: Holding
    matrices: Keeping | None = None  # None: as the others
    stepping: Holding = Holding()
    gathers_per_micro_batch: int = 0  # 1: kept from forward to backward; 2: gathered again for backward
    reduces_per_micro_batch: bool = False
    lazy_gradients: bool = False  # freed after each step, and allocated as backward reaches them
    copies_parameters: bool = False  # in and out of communication buffers
    buckets: Buckets | None = None
    buckets_all_gradients: bool = False  # where there are replicas, their buckets hold a second copy of the gradients
    autocasts: bool = False  # weights and the residual stream stay fp32, and each matmul casts its own operands
    owns_whole_matrices: bool = False  # each matrix's optimizer state is on one rank, so the shards are uneven
    master_is_weights: bool = False  # it is what gets gathered, so it is offloaded with the weights
    offloads_gradients: bool = False  # their shards go to the host with the optimizer
    host_staging_bytes: float = 0  # what an optimizer on the host keeps for a parameter, beside what left the GPU

    def keeping(self, kind: Kind) -> Keeping:
        if kind in ("frozen_other", "frozen_matrices"):
            return Keeping(getattr(self, kind))
        if kind == "matrices" and self.matrices:
            return self.matrices
        return Keeping(self.weights, self.gradients, self.master, self.moments, self.stepping)


def moment_bytes(stack: Stack, blockwise: bool = True) -> float:
    """Of one moment. Adam has two, and Muon one."""
    dtype = stack.optimizer.state_dtype
    return DTYPE_BYTES[dtype] + (INT8_SCALE_BYTES if dtype == "int8" and blockwise else 0)


def gradient_bytes(stack: Stack, default: int) -> int:
    dtype = stack.optimizer.gradient_dtype
    return DTYPE_BYTES[dtype] if dtype and stack.style.precision != "fp32" else default


def frozen_bytes(stack: Stack) -> tuple[float, float]:
    """Of a frozen base's other weights, and of its matrices."""
    dtype, size = stack.lora.base_dtype if stack.lora else "bf16", stack.style.element_bytes
    return (4, 4) if dtype == "fp32" else (size, NF4_BYTES if dtype == "nf4" else size)


def adam_scratch_bytes(stack: Stack, fused_year: int) -> float:
    """Unless it is fused, PyTorch's AdamW takes the square root of all second moments at once."""
    unfused = CURRENT_YEAR - stack.age_years < fused_year and stack.optimizer.state_dtype != "int8"
    return moment_bytes(stack) if unfused else 0


def with_muon(state: State, stack: Stack) -> State:
    """Muon keeps one moment for a matrix, and leaves all else to Adam."""
    if stack.optimizer.name != "muon":
        return state
    matrices = state.keeping("matrices")
    return state._replace(matrices=matrices._replace(moments=matrices.moments.resized(matrices.moments.total / 2)))
