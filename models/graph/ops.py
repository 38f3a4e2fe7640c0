"""The vocabulary of a block's graph. Sizes are per token, so that one graph serves every layout."""

from enum import IntEnum
from typing import Literal, NamedTuple

from ..architecture.blocks import Block
from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, Truth, Value, ceil_div
from ..base.values import Precision
from ..layout.axes import Axes


class Share(IntEnum):
    """How much of a tensor one rank holds, out of its context-parallel part of a micro-batch."""

    WHOLE = 0
    SEQUENCE = 1  # 1 / tp under sequence parallelism
    TENSOR = 2  # 1 / tp
    KV = 3  # 1 / tp, until each rank is down to one KV head
    ROUTED = 4  # an expert's input or output: ep moves rows but keeps their number, etp copies them
    EXPERT = 5  # an expert's inner width
    RING = 6  # as TENSOR, but only under context parallelism
    GATHERED = 7  # as WHOLE, but only under tensor parallelism
    ALL_KEYS = 8  # as KV, but of the whole sequence, and only where a window's keys must be gathered over cp


def cp_splits_heads(math: Arithmetic, model: Architecture, tp: Value, cp: Value) -> Truth:
    """Whether all-to-alls can deal a rank's KV heads out over cp. cuDNN takes only an even number of them."""
    attention = model.attention
    own = ceil_div(attention.num_heads if attention.latent else attention.num_kv_heads, tp)
    return math.all_of(math.divides(cp, own), math.divides(2, own))


def token_shares(math: Arithmetic, model: Architecture, seq_len: int, axes: Axes, load_percent: Value) -> list[Value]:
    """Tokens' worth of each Share on one rank. `load_percent` is the busiest expert rank's load against the mean."""
    tokens = ceil_div(seq_len, axes.cp)
    split = ceil_div(tokens, axes.tp)
    kv_heads = model.attention.num_heads if model.attention.latent else model.attention.num_kv_heads
    routed = ceil_div(split * load_percent, 100)
    all_keys = 0
    if any(layer.window for layer in model.layers):
        needs_none = math.any_of(axes.cp == 1, cp_splits_heads(math, model, axes.tp, axes.cp))
        all_keys = math.where(needs_none, 0, ceil_div(seq_len, math.minimum(axes.tp, kv_heads)))
    per_sequence = [
        tokens,
        math.where(axes.sequence_parallel == 1, split, tokens),
        split,
        ceil_div(tokens, math.minimum(axes.tp, kv_heads)),
        routed * axes.etp,
        routed,
        math.where(axes.cp > 1, split, 0),
        math.where(axes.tp > 1, tokens, 0),
        all_keys,
    ]
    return [axes.micro_batch_size * share for share in per_sequence]


class Tensor(NamedTuple):
    bytes_per_token: int
    share: Share


class Linear(NamedTuple):
    inputs: int
    outputs: int
    split: Literal["column", "row", "none"]
    dtype: Precision
    routed: bool = False  # one matrix for each expert


class CoreAttention(NamedTuple):
    window: int | None
    fused: bool
    dense_mask: bool = False  # the kernel visits every score, and not just the causal half


class Elementwise(NamedTuple):
    """Memory-bound work, by the bytes that its kernels read and write for each token."""

    forward_bytes: float
    backward_bytes: float
    share: Share
    kernel: Literal["copy", "rmsnorm", "swiglu", "cross_entropy", "permute", "router"] = "copy"
    kind: Literal["plain", "routing"] = "plain"


class Exchange(NamedTuple):
    """Communication at the edge of a parallel region."""

    kind: Literal["enter_tp", "leave_tp", "gather_tp", "dispatch", "combine"]
    bytes_per_token: int


Module = Literal[
    "norm",
    "projection",
    "latent_up",
    "core_attention",
    "activation",
    "residual",
    "router",
    "experts_up",
    "expert_activation",
    "experts_down",
    "loss",
]


class Op(NamedTuple):
    module: Module
    work: Linear | CoreAttention | Elementwise | Exchange
    launches: tuple[int, int] = (1, 1)  # kernels, forward and backward
    saved: tuple[Tensor, ...] = ()  # what this op makes and backward needs
    output: Tensor | None = None  # what is kept of it under a policy that saves the results of costly ops
    scratch: tuple[Tensor, ...] = ()  # alive during its backward only


# plain: a kernel for each step. compiled: those steps, joined by a compiler and still in fp32.
# fused: the gradient overwrites the logits. chunked: a part of the tokens at a time.
Loss = Literal["plain", "compiled", "fused", "chunked"]


class Style(NamedTuple):
    """Which kernels a framework runs."""

    precision: Precision
    fused_elementwise: bool  # norms, rotary embeddings, activations, softmax and dropout, one kernel each
    fused_norm: bool
    fused_projections: bool  # one GEMM for query, key and value, and one for gate and up
    fused_attention: bool
    loss: Loss
    fused_routing: bool  # permutation kernels, with the router's weights applied inside the experts
    attention_kernel: Literal["flash1", "flash2", "vendor"]
    accumulates_in_gemm: bool  # the weight-gradient GEMM adds straight into the gradient buffer
    deduplicates_dispatch: bool  # a token crosses to a node once, however many of its experts are there
    graphs_moe: bool = False  # CUDA graphs replay the parts of an MoE layer whose shapes are fixed
    ring_has_windows: bool = True  # otherwise cp splits the heads of a layer with a window, or gathers its keys
    gathers_logits: bool = False  # the unfused loss is PyTorch's own, which needs the whole vocabulary on each rank
    runs_model_code: bool = False  # Hugging Face's, as written: a sliding window is then a dense mask

    @property
    def element_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def matmul_input_bytes(self) -> int:
        return 1 if self.precision == "fp8" else self.element_bytes

    @property
    def unquantized(self) -> Precision:
        return "bf16" if self.precision == "fp8" else self.precision


class BlockGraph(NamedTuple):
    block: Block
    ops: tuple[Op, ...]
    input: Tensor  # all that full recompute keeps


Footprint = tuple[int, ...]  # bytes per token, by Share


def footprint(tensors: list[Tensor] | tuple[Tensor, ...]) -> Footprint:
    sums = [0] * len(Share)
    for size, share in tensors:
        sums[share] += size
    return tuple(sums)


def footprint_bytes(sizes: Footprint, shares: list[Value]) -> Value:
    return sum(size * tokens for size, tokens in zip(sizes, shares, strict=True) if size)
