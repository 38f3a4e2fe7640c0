"""What a site's reports say of memory: a margin on every layout's need, and the layouts that are not offered again."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import log
from typing import NamedTuple

import numpy as np

from ...models.base.arithmetic import SCALARS
from ...models.base.values import GIB
from ...models.hardware.table import CostTable, SiteMemory
from ...models.layout.axes import axes_of
from ...models.memory.in_flight import stage_pieces
from ...models.memory.stages import MemoryTerms
from ...models.workload.reported import CLEARANCE, subject_of
from .reports import MEMORY_OP, Report, sample_of

MARGIN_RANGE = (-0.1, 0.5)  # promising too much costs a launch, and promising too little only a layout
MOST_REPORTS = 100  # of each kind

# Standard deviations of one run's need about its site's: as a share, and in GiB, which counts in a small run.
NEED_NOISE = 0.025
NEED_NOISE_GIB = 0.3
RESERVED_NOISE = 0.05
RESERVED_AS_CACHE = 0.05  # an allocator with room to spare keeps about this much that it would give back
OTHER_CAUSE = 0.03  # the chance that a run's fate has a cause that other runs do not share
SURPRISING = 0.15  # a report this far from the site's margin is in conflict with it

_MARGINS = np.linspace(-0.7, 0.7, 561)  # natural logarithms


class Need(NamedTuple):
    """Of a layout's fullest GPU, in bytes."""

    allocated: int
    peak: int
    outside_allocator: int
    capacity: float


class MemoryFit(NamedTuple):
    margin: float
    conflicts: list[str]


def need_of(report: Report, table: CostTable | None = None) -> Need:
    workload, layout = report.workload(table), report.layout
    pipeline = workload.setup.pipeline_of(layout)
    terms = MemoryTerms(SCALARS, workload, pipeline, axes_of(layout))
    stages = [terms.stage(stage_pieces(workload.setup, pipeline, stage)) for stage in range(layout.pp)]
    allocated, peak = max(stage.allocated for stage in stages), max(stage.peak for stage in stages)
    return Need(allocated, peak, terms.outside_allocator, workload.gpu.memory_gib * GIB)


def site_memory(framework: str, margin: float, reports: Sequence[Report]) -> SiteMemory:
    """The ceilings are worked out anew by each release, so they hold whatever becomes of the memory model."""
    table = CostTable(memory={framework: SiteMemory(margin)})
    ran_out: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    for report in reports:
        if report.ran_out:
            ceilings, key = ran_out[subject_of(report.workload())], (report.layout.pp, axes_of(report.layout))
            ceiling = int(need_of(report, table).peak * (1 - CLEARANCE))
            ceilings[key] = min(ceiling, ceilings.get(key, ceiling))
    return SiteMemory(margin, dict(ran_out))


def fit_margin(reports: Sequence[Report]) -> MemoryFit:
    """The margin, given runs on one GPU and framework: what they used, and which of them ran out."""
    from scipy.special import ndtr  # slow to import, and most calibrations have no runs

    of_memory = [report for report in reports if report.measurement.op == MEMORY_OP]
    timed = [report for report in reports if report.measurement.op != MEMORY_OP]
    weighed = [(report, need_of(report)) for kind in (of_memory, timed) for report in sample_of(kind, MOST_REPORTS)]
    log_chances = _log_student(_MARGINS, reports[0].workload().validated.sites.allocator_slack, freedom=3)
    for report, need in weighed:
        noise = float(np.hypot(NEED_NOISE, NEED_NOISE_GIB * GIB / need.peak))
        over = (log(need.peak / need.capacity) + _MARGINS) / noise
        log_chances += np.log(OTHER_CAUSE + (1 - 2 * OTHER_CAUSE) * ndtr(over if report.ran_out else -over))
        for excess, own_noise in _excesses(report, need):
            log_chances += _log_student(excess - _MARGINS, max(noise, own_noise), freedom=4)
    mean = np.average(_MARGINS, weights=np.exp(log_chances - log_chances.max()))
    # A run that merely fitted rules out high margins, and so lowers the mean; that is no reason to promise more.
    cautious = max(mean, _MARGINS[log_chances.argmax()])
    margin = round(float(np.clip(np.expm1(cautious), *MARGIN_RANGE)), 3) + 0.0  # never -0.0
    return MemoryFit(margin, [text for report, need in weighed if (text := _conflict(report, need, margin))])


def _excesses(report: Report, need: Need) -> list[tuple[float, float]]:
    """The logarithm of the need that each measured figure implies over the estimated one, and its noise."""
    shape, found = report.measurement.shape, []
    if allocated_gib := shape.get("peak_allocated_gib"):
        found.append((log(1 + (allocated_gib * GIB - need.allocated) / need.peak), NEED_NOISE))
    if reserved_gib := shape.get("peak_reserved_gib"):
        excess = log((reserved_gib * GIB + need.outside_allocator) / need.peak)
        found.append((excess - min(max(excess, 0), RESERVED_AS_CACHE), RESERVED_NOISE))
    # A run that died had not reached its peak, and a pipeline's log may be of another stage than the fullest.
    is_lower_bound = report.ran_out or report.layout.pp > 1
    return [(excess, noise) for excess, noise in found if excess > -noise or not is_lower_bound]


def _log_student(values: np.ndarray, scale: float, freedom: int) -> np.ndarray:
    return -(freedom + 1) / 2 * np.log1p((values / scale) ** 2 / freedom)


def _conflict(report: Report, need: Need, margin: float) -> str | None:
    """Only of a new report: an old one has had its say."""
    if report.measurement_id is not None:
        return None
    share = need.peak * (1 + margin) / need.capacity
    check = "check that its job states the run as it was"
    if report.ran_out and share < 1 - SURPRISING:
        return f"{report} ran out of memory, though it should need only {share:.0%} of the GPU: {check}"
    if not report.ran_out and share > 1 + SURPRISING:
        return f"{report} ran, though it should need {share:.0%} of the GPU's memory: {check}"
    for excess, _ in _excesses(report, need):
        if abs(beyond := np.exp(excess) / (1 + margin) - 1) > SURPRISING:
            return f"{report} used {abs(beyond):.0%} {'more' if beyond > 0 else 'less'} memory than it should: {check}"
    return None
