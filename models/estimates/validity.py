"""How far an estimate can be trusted: the validated error, and whether the job lies within what was validated.

`scripts/fit_constants.py` writes both from the built-in measured runs.
"""

from ..layout.layout import Layout
from ..workload.workload import Workload


def model_kind(workload: Workload) -> str:
    return "moe" if workload.model.experts else "dense"


def categories(workload: Workload, layout: Layout) -> dict[str, str]:
    gpu = workload.gpu
    return {
        "GPU": gpu.base or gpu.name,
        "framework": workload.framework.name,
        "precision": workload.train.precision,
        "schedule": layout.schedule,
    }


def extents(workload: Workload, layout: Layout) -> dict[str, int]:
    return {"GPU count": layout.num_gpus, "sequence length": workload.train.seq_len}


def step_time_interval_s(workload: Workload, step_time_s: float) -> tuple[float, float]:
    """Where 80% of measured step times fell, when each source was predicted without its own runs."""
    low, high = workload.validated.measured_over_predicted[model_kind(workload)]
    return low * step_time_s, high * step_time_s


def outside_validation(workload: Workload, layout: Layout) -> tuple[str, ...]:
    reasons = [
        f"no measured run has the {name} {value}"
        for name, value in categories(workload, layout).items()
        if value not in workload.validated.seen[name]
    ]
    reasons += [
        f"no measured run has a {name} above {workload.validated.largest[name]:,}"
        for name, value in extents(workload, layout).items()
        if value > workload.validated.largest[name]
    ]
    return tuple(reasons)
