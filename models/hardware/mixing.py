"""What the kernels of recurrent and sparse mixers take in a benchmark of their own, from a GPU's rates alone."""

from math import ceil, hypot
from typing import NamedTuple

from .kernels import CausalConvolution, ChunkedScan, IndexScores, MixingKernel, ScanRule, SelectedAttention


class Rates(NamedTuple):
    """What a GPU sustains."""

    flops_per_s: float  # in a large bf16 GEMM
    bytes_per_s: float  # in a large copy
    start_s: float  # of one kernel


class ScanCost(NamedTuple):
    """A scan is a chain of kernels that hand their results on through memory. All but `state_passes` is fitted to
    the shipped measurements, whose two cards differ in their memory alone and so tell traffic from work."""

    operand_passes: float  # over the keys and the values, as far as work on the chip does not hide them
    state_passes: float  # over one 16-bit state for each head and chunk
    operand_flops: float  # the work on the chip for an element of those operands takes as long as this much GEMM
    step_s: float  # from one chunk's state to the next, however few the heads
    fixed_s: float  # its launches, and the kernels too small to fill the chip


class ConvolutionCost(NamedTuple):
    passes: float  # over the least bytes
    element_flops: float  # as a scan's `operand_flops`


SCAN_COSTS: dict[ScanRule, tuple[ScanCost, ScanCost]] = {  # forward, backward
    "gated_delta": (ScanCost(2.2, 2, 4500, 1.72e-6, 29.2e-6), ScanCost(8.1, 5, 8480, 4.79e-6, 27.9e-6)),
    "kimi_delta": (ScanCost(8.8, 2, 7210, 3.13e-6, 43.5e-6), ScanCost(16, 5, 26900, 6e-6, 56.9e-6)),
    "mamba2": (ScanCost(1.9, 2, 4640, 0.898e-6, 20.1e-6), ScanCost(11, 5, 15300, 2.89e-6, 185e-6)),
}
CONVOLUTION_COSTS = {
    "fused": (ConvolutionCost(0.26, 1090), ConvolutionCost(0.36, 6580)),
    "eager": (ConvolutionCost(4.8, 16800), ConvolutionCost(4.9, 23200)),
}

# Assumed, not measured. Backward scatters its keys' gradients with atomic adds.
SELECTED_ATTENTION_OF_GEMM = (0.65, 0.3)
INDEX_SCORES_OF_GEMM = (0.6, 0.3)
MATMUL_ROWS = 64  # only the heads of one query share its keys, and fewer than this leave the tensor cores part empty


def mixing_time_s(kernel: MixingKernel, rates: Rates) -> float:
    if isinstance(kernel, ChunkedScan):
        return _scan_time_s(kernel, rates)
    memory_s = mixing_bytes(kernel) / rates.bytes_per_s
    if isinstance(kernel, CausalConvolution):
        cost = CONVOLUTION_COSTS[kernel.kernel][kernel.backward]
        chip_s = cost.element_flops * kernel.batch * kernel.seq_len * kernel.channels / rates.flops_per_s
        return rates.start_s + max(memory_s, cost.passes * memory_s + chip_s)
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
    operands = scan.batch * chunks * scan.chunk * (scan.key_heads * scan.key_dim + scan.heads * scan.value_dim)
    states = scan.batch * chunks * scan.heads * scan.key_dim * scan.value_dim
    memory_s = 2 * (cost.operand_passes * operands + cost.state_passes * states) / rates.bytes_per_s
    chip_s = (cost.operand_flops * operands + mixing_flops(scan)) / rates.flops_per_s
    # With few heads the chain of states sets the pace; with many, it hides behind the others' work.
    return cost.fixed_s + hypot(memory_s + chip_s, chunks * cost.step_s)
