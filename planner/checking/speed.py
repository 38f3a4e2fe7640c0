"""Whether a measured step time is normal for its layout, and what would explain it if not."""

from ...models.estimates.sites import explanations
from ...models.jobs.results import Estimate
from ...models.workload.workload import Workload
from .results import Cause, Speed

MOST_CAUSES = 3
_ADVICE = {
    "matmul": "look for a power or heat cap in nvidia-smi, and for one slow GPU",
    "attention": "see whether attention fell back to an unfused kernel",
    "memory_bound": "see whether the fused norms, activations and loss are in use",
    "launch": "look for a slow data loader, too few CPU cores, or CUDA_LAUNCH_BLOCKING",
    "scaleup": "see whether the GPUs reach each other directly, with nvidia-smi topo -m",
    "scaleout": "run nccl-tests, and see whether NCCL fell back to sockets",
    "rails": "see under NCCL_DEBUG=INFO whether NCCL uses every NIC, and whether NCCL_IB_HCA leaves some out",
}


def expected_s(estimate: Estimate) -> float:
    return estimate.expected_step_time_s or estimate.step_time_s


def judge_speed(workload: Workload, estimate: Estimate, measured_s: float) -> Speed:
    (low_s, high_s), times = estimate.step_time_interval_s, measured_s / expected_s(estimate)
    if measured_s <= high_s:
        return Speed(verdict="normal" if measured_s >= low_s else "fast", times_expected=times)
    found = explanations(workload, estimate.layout, measured_s)[:MOST_CAUSES]
    causes = tuple(Cause(factor=each.factor, times=each.times, advice=_ADVICE[each.factor]) for each in found)
    return Speed(verdict="slow", times_expected=times, causes=causes)
