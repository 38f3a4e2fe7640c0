"""What the kernels of recurrent and sparse mixers take in a benchmark of their own, from a GPU's rates alone."""

from math import ceil
from typing import NamedTuple

from .kernels import CausalConvolution, ChunkedScan, IndexScores, MixingKernel, ScanRule, SelectedAttention


class Rates(NamedTuple):
    """What a GPU sustains."""

    flops_per_s: float  # in a large bf16 GEMM
    bytes_per_s: float  # in a large copy
    start_s: float  # of one kernel


class ScanCost(NamedTuple):
    """A scan is a chain of kernels that hand their results on through memory, so its time goes by passes over them."""

    launches: int
    operand_passes: float  # over one key and one value for each head and token
    state_passes: float  # over one 16-bit state for each head and chunk
    step_s: float  # from one chunk's state to the next, which no other work can hide


SCAN_COSTS: dict[ScanRule, tuple[ScanCost, ScanCost]] = {  # forward, backward
    "gated_delta": (ScanCost(7, 10, 2, 1e-6), ScanCost(10, 24, 5, 2e-6)),
    "kimi_delta": (ScanCost(8, 16, 2, 1e-6), ScanCost(12, 50, 5, 2e-6)),
    "mamba2": (ScanCost(5, 2, 8, 0.5e-6), ScanCost(12, 8, 20, 1e-6)),
}
CONVOLUTION_OF_COPY = {"fused": (0.7, 0.3), "eager": (0.15, 0.1)}  # forward and backward rates, on the least bytes

# Assumed, not measured. Backward scatters its keys' gradients with atomic adds.
SELECTED_ATTENTION_OF_GEMM = (0.65, 0.3)
INDEX_SCORES_OF_GEMM = (0.6, 0.3)
MATMUL_ROWS = 64  # only the heads of one query share its keys, and fewer than this leave the tensor cores part empty


def mixing_time_s(kernel: MixingKernel, rates: Rates) -> float:
    if isinstance(kernel, ChunkedScan):
        return _scan_time_s(kernel, rates)
    memory_s = mixing_bytes(kernel) / rates.bytes_per_s
    if isinstance(kernel, CausalConvolution):
        return rates.start_s + memory_s / CONVOLUTION_OF_COPY[kernel.kernel][kernel.backward]
    if isinstance(kernel, SelectedAttention):
        rows = kernel.heads / kernel.kv_heads
        efficiency = SELECTED_ATTENTION_OF_GEMM[kernel.backward] * rows / (ceil(rows / MATMUL_ROWS) * MATMUL_ROWS)
    else:
        efficiency = INDEX_SCORES_OF_GEMM[kernel.backward]
    return rates.start_s + max(memory_s, mixing_flops(kernel) / (rates.flops_per_s * efficiency))


def mixing_flops(kernel: MixingKernel) -> float:
    """The least that any kernel for it must do."""
    if isinstance(kernel, ChunkedScan):  # a token writes to the state, and reads from it
        forward = 4.0 * kernel.batch * kernel.seq_len * kernel.heads * kernel.key_dim * kernel.value_dim
    elif isinstance(kernel, CausalConvolution):
        forward = 2.0 * kernel.batch * kernel.seq_len * kernel.channels * kernel.taps
    elif isinstance(kernel, IndexScores):
        forward = 2.0 * kernel.queries * kernel.heads * kernel.keys * kernel.head_dim
    else:  # backward computes the scores again
        widths = 3 * kernel.head_dim + 2 * kernel.value_dim if kernel.backward else kernel.head_dim + kernel.value_dim
        return 2.0 * kernel.queries * kernel.heads * kernel.keys * widths
    return forward * (2 if kernel.backward else 1)


def mixing_bytes(kernel: MixingKernel) -> float:
    """The least that any kernel for it must read and write."""
    if isinstance(kernel, ChunkedScan):
        tokens, outputs = kernel.batch * kernel.seq_len, 2 * kernel.heads * kernel.value_dim
        inputs = outputs + 4 * kernel.key_heads * kernel.key_dim
    elif isinstance(kernel, CausalConvolution):
        tokens, inputs, outputs = kernel.batch * kernel.seq_len, 2 * kernel.channels, 2 * kernel.channels
    elif isinstance(kernel, IndexScores):
        tokens, inputs, outputs = kernel.queries, 2 * kernel.heads * kernel.head_dim, 4 * kernel.keys
    else:
        tokens, outputs = kernel.queries, 2 * kernel.heads * kernel.value_dim
        inputs = 2 * kernel.heads * kernel.head_dim
    return float(tokens * (inputs * (2 if kernel.backward else 1) + outputs))


def _scan_time_s(scan: ChunkedScan, rates: Rates) -> float:
    cost, chunks = SCAN_COSTS[scan.rule][scan.backward], ceil(scan.seq_len / scan.chunk)
    operands = cost.operand_passes * scan.chunk * (scan.key_dim + scan.value_dim)
    states = cost.state_passes * scan.key_dim * scan.value_dim
    moved_bytes = 2 * scan.batch * scan.heads * chunks * (operands + states)
    busy_s = max(moved_bytes / rates.bytes_per_s, mixing_flops(scan) / rates.flops_per_s)
    return cost.launches * rates.start_s + busy_s + chunks * cost.step_s
