"""The next cost table of one GPU, worked out from the active one and new measurements. It writes nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...models.catalogue.cost_tables import builtin_table
from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Timing
from ...models.hardware.table import CostTable
from ...storage.cost_tables import TableRecord
from ...storage.measurements import Measurement
from .comparison import Change, kernel_changes
from .learning import Ground, Learnt, learn_links, learn_memory, learn_times
from .reports import TIME_FIELDS, reports_by_framework
from .succession import logged_links, succeed
from .tables import build_table, kernel_times_s, table_of_record


class Draft(NamedTuple):
    kept: Collection[int]  # of the active table's measurements
    outdated_to: dict[str, int]  # as in Ground
    learnt: Learnt


def draft_table(
    card: Gpu | None, active: TableRecord | None, old: Mapping[int, Measurement], new: Sequence[Measurement]
) -> Draft:
    """Runs are fitted again only where they or the kernel times under them have changed: a slow network that the
    factors stood in for may now be measured itself."""
    before = table_of_record(active, old.values()) if active else build_table(card, ())
    succession = succeed(card, before, old, new)
    learnt = Learnt(changes=_kernel_changes(card, before, old.values(), new), conflicts=succession.conflicts)
    outdated_to = dict(active.content.get("outdated_to", {})) if active else {}
    outdated_to |= dict.fromkeys(sorted(succession.changed_links), max(old, default=0))
    if card is None:
        return Draft(succession.kept.keys(), outdated_to, learnt)

    members = [*succession.kept.items(), *((None, measurement) for measurement in new)]
    measurements = [measurement for _, measurement in members]
    kernels = build_table(card, measurements)
    links = logged_links(card, measurements)
    ground = Ground(kernels if kernels.times_s else builtin_table(card), before, links, outdated_to)
    same_kernels = active is not None and kernels.times_s == before.times_s
    for framework, reports in reports_by_framework(members).items():
        fresh = [report.measurement.op for report in reports if report.measurement_id is None]
        if active and (site := active.content.get("sites", {}).get(framework)):
            learnt.sites[framework] = dict(site)
        stored = learnt.sites.get(framework, {})
        if same_kernels and "models" in stored and not TIME_FIELDS.keys() & fresh:
            learnt.factors[framework] = before.factors[framework]
        else:
            learn_times(learnt, framework, reports, ground)
        if fresh or "memory_margin" not in stored:
            learn_memory(learnt, framework, reports)
    learn_links(learnt, links)
    return Draft(succession.kept.keys(), outdated_to, learnt)


def _kernel_changes(
    card: Gpu | None, before: CostTable, old: Collection[Measurement], new: Collection[Measurement]
) -> list[Change]:
    new_s = kernel_times_s(card, new)
    if card:
        return kernel_changes({kernel: before.timing(card, kernel) for kernel in new_s}, new_s)
    return kernel_changes({kernel: Timing(s, "measured") for kernel, s in kernel_times_s(None, old).items()}, new_s)
