"""What a site has reported: how a model runs there, the memory margin, and the layouts that ran out."""

from collections.abc import Mapping
from typing import cast

from ..architecture.model import Architecture
from ..base.arithmetic import N, Value
from ..layout.axes import Axes
from .workload import Workload

# A layout that ran out stands for those with its degrees and micro-batch, unless they need this much less: another
# split, schedule or batch that saves a few megabytes would only run out again.
CLEARANCE = 0.02
RAN_OUT = "memory: this layout, or one like it that needs no more, was reported to run out of memory on this GPU"

Ceilings = Mapping[tuple[int, Axes[int]], int]  # by pp and the other axes: the most bytes that are still offered


def with_site_margin(workload: Workload, needed: Value[N]) -> Value[N]:
    margin = workload.setup.table.site_memory(workload.framework.name).margin
    return needed // 1024 * round(1024 * (1 + margin)) if margin else needed


def memory_ceilings(workload: Workload) -> Ceilings:
    """Empty unless a layout of this model, sequence length and framework ran out on this GPU."""
    ran_out = workload.setup.table.site_memory(workload.framework.name).ran_out
    return cast(Ceilings, ran_out.get(subject_of(workload), {}) if ran_out else {})


def reported_out_of_memory(workload: Workload, pp: int, axes: Axes[int], peak_bytes: float) -> bool:
    return peak_bytes > memory_ceilings(workload).get((pp, axes), peak_bytes)


def subject_of(workload: Workload) -> tuple[str, int]:
    return model_key(workload.model), workload.train.seq_len


def model_key(model: Architecture) -> str:
    """The same for a model from the catalogue and from a log, which knows neither its name nor every detail.

    Stored cost tables hold these keys, so their form must stay.
    """
    experts = f", {model.experts.count} experts" if model.experts else ""
    return f"{model.num_layers} layers of {model.hidden_size}{experts}"
