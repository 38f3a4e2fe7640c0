"""What a framework does around the model's own kernels: its optimizer's passes, its hooks and its collectives."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from .batching import Batching, distributed_optimizer_batching, fsdp_batching, zero_batching
from .stack import Stack
from .state import State

# Muon orthogonalizes whole matrices, and the ranks that ZeRO shards over each take some of them.
MuonSpread = Literal[
    "local",  # a rank takes its tp part of a matrix for the whole
    "repeated",  # every tp rank gathers the matrix, and does all of its work
    "exchanged",  # an all-to-all takes the shards to one owner among all the ranks, and another takes them back
]


class Habits(NamedTuple):
    gradient_passes: int  # reads and writes of a gradient in the optimizer's step
    muon: MuonSpread
    batching: Callable[[Stack, State, int], Batching]  # given dp * cp
    scratch_bytes: int = 0  # moved through temporaries in that step, for each parameter
    casts_master: bool = True  # that step ends by copying the master weights into those that compute
    may_gather_quantized: bool = False  # the ranks quantize their own shards, where the recipe allows
    # Python hooks put each gradient in a bucket. Where weights are sharded, more fetch and release each module's.
    hooks_modules: bool = False
    overlap_buffers: int = 0  # that tp overlap registers, outside PyTorch
    cpu_step_slowdown: float = 1.0  # of an offloaded optimizer, against DeepSpeed's CPU Adam


# The norm and Adam read the gradient. Offloaded, PyTorch's CPU kernels take the norm, clip and step: set from one run.
FSDP_HABITS = Habits(
    gradient_passes=2, muon="exchanged", batching=fsdp_batching, casts_master=False, cpu_step_slowdown=3.0
)
# Clipping also reads and writes it.
DISTRIBUTED_OPTIMIZER_HABITS = Habits(
    gradient_passes=4, muon="repeated", batching=distributed_optimizer_batching, may_gather_quantized=True
)
# Transformer Engine registers a buffer for each collective that a layer can overlap.
MEGATRON_HABITS = DISTRIBUTED_OPTIMIZER_HABITS._replace(overlap_buffers=12)
# It is read for the norm, flattened, and read again. The norm writes and reads an fp64 copy; an fp32 one is written,
# clipped in place, and read by Adam.
ZERO_HABITS = Habits(
    gradient_passes=4, muon="local", batching=zero_batching, scratch_bytes=2 * 8 + 4 * 4, hooks_modules=True
)
