"""An op, and the kinds of work that it can do. Work describes itself fully, so pricing needs no model."""

from typing import Literal, NamedTuple

from ..base.values import Precision
from .mixing import Mixing
from .tensors import ByHeads, Share, Tensor
from .weights import Weight


class Routes(NamedTuple):
    """Each token visits `top_k` of the `experts`, all within `top_groups` of their `groups`."""

    experts: int
    top_k: int
    groups: int = 1
    top_groups: int = 1


class Linear(NamedTuple):
    inputs: int
    outputs: int
    split: Literal["column", "row", "none"]
    dtype: Precision
    routes: Routes | None = None  # with these, one matrix for each expert
    to_vocabulary: bool = False  # the framework pads the outputs
    frozen: bool = False  # so backward has no weight-gradient GEMM
    dequantized: bool = False  # from four bits, before each of its GEMMs
    chunks: int = 1  # of the tokens, each of which adds to the weight's gradient
    weight_cast_bytes: tuple[int, int] = (0, 0)  # moved for each weight, in every forward and every backward

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * (self.routes.experts if self.routes else 1)


class CoreAttention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None  # keys that a query can see, at most
    chunked: bool  # the window is a fixed block of the sequence, and does not slide
    fused: bool = True
    dense_mask: bool = False  # the kernel visits every score, and not just the causal half


class Elementwise(NamedTuple):
    """Memory-bound work, by the bytes that its kernels read and write for each token."""

    forward_bytes: float
    backward_bytes: float
    share: Share | ByHeads
    kernel: Literal["copy", "rmsnorm", "swiglu", "cross_entropy", "permute", "router"] = "copy"
    routing: bool = False  # masks, sorts and scatters, which run slower than plain copies


class TensorExchange(NamedTuple):
    """Communication at the edge of a tensor-parallel region."""

    kind: Literal["enter", "leave", "gather"]
    bytes_per_token: int


class ExpertExchange(NamedTuple):
    """Tokens on their way to their experts, or back."""

    kind: Literal["dispatch", "combine"]
    bytes_per_token: int
    routes: Routes


Work = Linear | CoreAttention | Elementwise | TensorExchange | ExpertExchange | Mixing

# What a recompute policy chooses among.
Module = Literal[
    "norm",
    "projection",
    "latent_up",
    "core_attention",
    "scan",
    "convolution",
    "indexer",
    "hyper_connection",
    "gated_norm",
    "activation",
    "residual",
    "router",
    "experts_up",
    "expert_activation",
    "experts_down",
    "loss",
]


# A stretch of ops, of any modules, that can be recomputed as one from its input. The names are Megatron's.
Region = Literal["mlp", "moe", "shared_experts", "gdn"]


class Launches(NamedTuple):
    forward: int = 1
    backward: int = 1


NO_LAUNCHES = Launches(0, 0)


class Op(NamedTuple):
    module: Module
    work: Work | None  # None: it only keeps tensors alive
    launches: Launches = Launches()  # of kernels
    saved: tuple[Tensor, ...] = ()  # what this op makes and backward needs
    output: Tensor | None = None  # what is kept of it under a policy that saves the results of costly ops
    scratch: tuple[Tensor, ...] = ()  # alive during its backward only
    weights: tuple[Weight, ...] = ()
    regions: frozenset[Region] = frozenset()
    input: Tensor | None = None  # of a matmul that can take adapters, in the form in which it is saved


class Graph(NamedTuple):
    """A block's ops, in forward order."""

    ops: tuple[Op, ...]
    input: Tensor
