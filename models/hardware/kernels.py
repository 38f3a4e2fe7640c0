"""The units that a cost table prices. Their fields are the `shape` of a measurement."""

from typing import Literal, NamedTuple

from ..base.values import Precision

CollectiveOp = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast"]
StreamOp = Literal["copy", "rmsnorm", "swiglu", "cross_entropy", "permute", "router", "adamw"]
ScanRule = Literal["gated_delta", "kimi_delta", "mamba2"]
Basis = Literal["measured", "interpolated", "datasheet"]


class Gemm(NamedTuple):
    """[m, k] @ [k, n]."""

    dtype: Precision
    m: int
    n: int
    k: int


class GroupedGemm(NamedTuple):
    """One [m, k] @ [k, n] for each of `groups` experts, in one launch."""

    dtype: Precision
    groups: int
    m: int
    n: int
    k: int


class FusedAttention(NamedTuple):
    """Causal attention that never stores its scores."""

    # flash1: the 2022 kernels; flash2: PyTorch's SDPA flash; vendor: cuDNN, or FlashAttention 3 and later
    kernel: Literal["flash1", "flash2", "vendor"]
    backward: bool
    batch: int
    heads: int
    kv_heads: int
    seq_len: int
    head_dim: int
    value_dim: int
    window: int  # seq_len when there is none


class ChunkedScan(NamedTuple):
    """A recurrence, as matmuls within each chunk and a state handed from chunk to chunk. It is several launches."""

    rule: ScanRule
    backward: bool
    batch: int
    heads: int
    key_heads: int
    seq_len: int
    key_dim: int
    value_dim: int
    chunk: int


class CausalConvolution(NamedTuple):
    """Depthwise, with a SiLU after it, on 16-bit values whose channels are contiguous."""

    kernel: Literal["fused", "eager"]
    backward: bool
    batch: int
    seq_len: int
    channels: int
    taps: int


class SelectedAttention(NamedTuple):
    """Attention in which each query gathers `keys` of its own."""

    backward: bool
    queries: int
    heads: int
    kv_heads: int
    keys: int
    head_dim: int
    value_dim: int


class IndexScores(NamedTuple):
    """An indexer's scores of `keys` for each query, summed over its heads on the chip and written in fp32."""

    backward: bool
    queries: int
    heads: int
    keys: int
    head_dim: int


class Stream(NamedTuple):
    """A memory-bound kernel. `bytes` is the least that it must read and write; a table without `op` prices a copy."""

    op: StreamOp
    bytes: int


class Collective(NamedTuple):
    """`size_bytes` as nccl-tests counts it: the whole buffer on one rank, not a rank's share of it."""

    op: CollectiveOp
    size_bytes: int
    ranks: int
    nodes: int
    # A measurement has only the fields above.
    pods: int = 1
    uplink_share: float = 1.0  # of its own NIC's rate: what each rank can count on between pods

    @property
    def islands(self) -> tuple[int, ...]:
        """How many the group spans: before the network's first level, and after each."""
        return self.ranks, self.nodes, 1

    @property
    def rails(self) -> float:
        """The NICs of a node that one rank's bytes are spread over. A direct transfer uses its rank's own alone."""
        return 1 if self.nodes == 1 or self.op in ("all_to_all", "send_recv") else self.ranks / self.nodes


MixingKernel = ChunkedScan | CausalConvolution | SelectedAttention | IndexScores
Kernel = Gemm | GroupedGemm | FusedAttention | MixingKernel | Stream | Collective


class Timing(NamedTuple):
    time_s: float
    basis: Basis


def visible_keys(seq_len: int, window: int | None, chunked: bool = False) -> float:
    """Keys that the mean query attends to under a causal mask: the triangle's area, cut to the window's band."""
    band = min(window or seq_len, seq_len)
    if chunked:  # a triangle for each whole chunk, and one for the rest
        chunks, rest = divmod(seq_len, band)
        return (chunks * band**2 + rest**2) / (2 * seq_len)
    return band * (1 - band / (2 * seq_len))


def outermost_link(nodes: int) -> int:
    """The furthest level of the network that a group on so many nodes uses."""
    return int(nodes > 1)
