"""What a whole training step adds to its kernels' benchmark times. `scripts/fit_constants.py` fits the values.

A constant may depend on the hardware, the framework and the software's year; never on a run, a source or a model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .site_spread import SiteSpread


def _fitted(prior: float, low: float, high: float) -> Any:
    """A constant's value before any fit, and the range that is physically plausible."""
    return field(default=prior, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Constants:
    # Kernel time in training over kernel time in a benchmark: other clocks, cold caches, unlucky layouts.
    ampere_matmul_slowdown: float = _fitted(1.0, 0.85, 1.4)
    hopper_matmul_slowdown: float = _fitted(1.0, 0.85, 1.4)
    blackwell_matmul_slowdown: float = _fitted(1.0, 0.8, 1.4)
    blackwell_fp8_matmul_slowdown: float = _fitted(1.0, 0.88, 1.5)  # on top of that; any less would pass twice bf16
    rowwise_matmul_slowdown: float = _fitted(1.1, 1.0, 1.4)  # against one scale a tensor, as is the next
    block_scaled_matmul_slowdown: float = _fitted(1.04, 1.0, 1.4)  # blockwise, mxfp8 and fp4
    expert_matmul_slowdown: float = _fitted(1.0, 0.7, 1.5)  # a fused-kernel library against torch._grouped_mm
    flash1_slowdown: float = _fitted(1.0, 0.6, 1.8)
    flash2_slowdown: float = _fitted(1.0, 0.8, 1.5)
    fused_stream_slowdown: float = _fitted(1.25, 0.9, 2.5)
    eager_stream_slowdown: float = _fitted(1.1, 0.6, 2.0)
    eager_issue_bound_share: float = _fitted(0.5, 0.05, 1.0)  # of eager kernels' time, that faster HBM cannot shorten
    eager_power_headroom: float = _fitted(0.5, 0.05, 1.0)  # of the way from sustained to burst clocks
    fused_routing_slowdown: float = _fitted(1.5, 0.7, 4.0)
    eager_routing_slowdown: float = _fitted(1.5, 0.7, 4.0)  # masks, broadcasts and scatters are not vectorised
    parameter_copy_slowdown: float = _fitted(1.3, 0.8, 3.0)

    # Each year of a software stack's age multiplies these times by one plus the constant.
    stream_aging_per_year: float = _fitted(0.05, 0.005, 0.4)
    moe_aging_per_year: float = _fitted(0.2, 0.01, 1.0)
    launch_aging_per_year: float = _fitted(0.1, 0.005, 0.6)

    # The host.
    fused_launch_s: float = _fitted(35e-6, 5e-6, 120e-6)  # a fused-kernel library does much in Python for each kernel
    eager_launch_s: float = _fitted(15e-6, 4e-6, 40e-6)
    native_launch_s: float = _fitted(4e-6, 2e-6, 10e-6)  # from a library's own loop, with no Python between
    graphed_moe_launch_share: float = _fitted(0.6, 0.3, 0.8)  # graphs take attention and the router, not the experts
    graphed_dense_launch_share: float = _fitted(0.3, 0.05, 1.0)  # left with a graph for each attention and each MLP
    collective_launch_s: float = _fitted(60e-6, 10e-6, 400e-6)
    routing_stall_s: float = _fitted(200e-6, 10e-6, 2e-3)  # waiting for the experts' row counts to reach the host
    expert_launch_s: float = _fitted(15e-6, 2e-6, 100e-6)  # a grouped GEMM that launches once for each expert
    module_hook_s: float = _fitted(550e-6, 100e-6, 1.5e-3)  # ZeRO-3 fetches and releases one module's weights
    gradient_hook_s: float = _fitted(150e-6, 30e-6, 800e-6)  # ZeRO puts one gradient in its bucket
    cpu_adam_s_per_billion: float = _fitted(0.55, 0.25, 1.0)  # parameters, on a whole host

    # Collectives in training over collectives in a benchmark.
    scaleup_slowdown: float = _fitted(1.1, 0.9, 2.0)
    scaleout_slowdown: float = _fitted(1.1, 0.9, 2.5)
    congestion_per_doubling: float = _fitted(0.03, 0.001, 0.25)  # of the nodes in a collective
    pipeline_send_slowdown: float = _fitted(1.3, 0.9, 4.0)
    step_overhead_s: float = _fitted(0.01, 0.001, 0.08)  # the ranks agree on the loss, the norm and any overflow
    rank_skew_s: float = _fitted(20e-6, 2e-6, 300e-6)  # a blocking collective waits for its last rank
    straggling_per_doubling: float = _fitted(0.004, 0.0002, 0.02)  # of the GPUs in a job
    lockstep_per_doubling: float = _fitted(0.01, 0.0005, 0.06)  # of the GPUs that wait for each other in every layer
    dropless_imbalance: float = _fitted(0.15, 0.02, 0.6)

    # The part of a transfer that hides behind the compute that is there to hide it.
    tp_overlap_efficiency: float = _fitted(0.5, 0.1, 0.95)  # through NCCL's kernels, or copies queued from Python
    buffered_tp_overlap_efficiency: float = _fitted(0.8, 0.4, 0.97)  # through registered buffers and the copy engines
    cp_overlap_efficiency: float = _fitted(0.7, 0.1, 0.95)
    ep_overlap_efficiency: float = _fitted(0.85, 0.1, 0.99)  # before the processors that the dispatcher takes
    dp_overlap_efficiency: float = _fitted(0.85, 0.3, 0.99)

    # Memory that PyTorch does not count as allocated.
    context_gib: float = _fitted(1.5, 1.44, 1.63)  # with the driver's own: what five full H200s could not reserve
    communicator_gib: float = _fitted(0.4, 0.2, 0.6)  # NCCL's buffers, for each parallel axis in use
    fragmentation: float = _fitted(0.03, 0.01, 0.06)  # of what is allocated and freed within a step
    early_fragmentation: float = _fitted(0.08, 0.03, 0.2)  # before the allocator had expandable segments


@dataclass(frozen=True)
class Validated:
    """What the runs behind the constants covered, and how much their sites differed."""

    sites: SiteSpread
    seen: Mapping[str, Sequence[str]]
    largest: Mapping[str, int]
