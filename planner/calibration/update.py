"""Stores measurements, and builds the next cost table from them and the active one."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Timing
from ...models.hardware.measurements import COLLECTIVE_OPS
from ...models.hardware.table import CostTable
from ...storage.cost_tables import TableRecord, list_tables, save_table, set_active_table
from ...storage.measurements import Measurement, add_measurements
from ...storage.plans import PlanFilter, count_plans
from ...storage.store import Store
from .comparison import Change, change_of, kernel_changes
from .screening import screened
from .site_fit import fit_site, predicted_times_s, timed_jobs
from .sources.imports import Import
from .sources.training_runs import TIME_FIELDS
from .tables import build_table, card_of_table, kernel_times_s, measurements_of, table_content

Status = Literal["activated", "needs_accept", "unchanged"]


@dataclass
class TableUpdate:
    gpu: str
    status: Status = "unchanged"
    cost_table_id: int | None = None  # the table that holds these measurements, if one does
    active: bool = False
    added: int = 0  # measurements that the database did not have
    usable: int = 0
    set_aside: list[dict[str, Any]] = field(default_factory=list)  # op, shape, reason
    changes: list[dict[str, Any]] = field(default_factory=list)  # against the table that was active
    site_fits: dict[str, dict[str, Any]] = field(default_factory=dict)  # by framework
    held_back: str | None = None
    stale_plans: int = 0


def update_tables(store: Store, imports: Sequence[Import], accept: bool = False) -> list[TableUpdate]:
    """One new table at most for each GPU. It is one transaction: if it is cut short, nothing has changed."""
    by_gpu: dict[str, list[Import]] = defaultdict(list)
    for one in imports:
        by_gpu[one.gpu].append(one)
    with store.writing():
        return [_update(store, own, accept) for own in by_gpu.values()]


def _update(store: Store, imports: list[Import], accept: bool) -> TableUpdate:
    gpu, card = imports[0].gpu, imports[0].card
    records = list_tables(store, gpu)
    active = next((record for record in records if record.active), None)
    checked = [screened(one.card, measurement) for one in imports for measurement in one.measurements]
    ids, added = add_measurements(store, checked)
    new = {key: measurement for key, measurement in zip(ids, checked, strict=True) if not measurement.set_aside}
    update = TableUpdate(gpu, added=added, usable=len(new))
    for measurement in checked:
        if measurement.set_aside:
            shape = {} if measurement.op in TIME_FIELDS else measurement.shape
            update.set_aside.append({"op": measurement.op, "shape": shape, "reason": measurement.set_aside})
    old = measurements_of(store, active)
    holders = [record for record in records if new.keys() <= set(record.content["measurement_ids"])]
    if not new:
        return update
    if active and new.keys() <= old.keys():
        update.cost_table_id, update.active = active.cost_table_id, True
        return update
    if holders and not accept:
        latest = holders[-1]
        update.cost_table_id = latest.cost_table_id
        if is_waiting(latest, records):
            update.status, update.held_back = "needs_accept", latest.content["held_back"]
        return update

    members = _survivors(old, new.values()) | new
    same = [record for record in holders if record.content["measurement_ids"] == sorted(members)]
    if same:
        update.cost_table_id = same[-1].cost_table_id
    else:
        before = build_table(card_of_table(active) if active else card, old.values(), active and active.factors)
        factors, changes = _refit(card, before, members.values(), update)
        changes = _kernel_changes(card, before, old.values(), new.values()) + changes
        update.changes = [asdict(change) for change in changes]
        update.held_back = None if accept else "; ".join(str(change) for change in changes if change.far) or None
        source = ", ".join(dict.fromkeys(one.source for one in imports))
        update.cost_table_id = save_table(store, gpu, source, table_content(card, members, update.held_back), factors)
    update.status, update.active = ("needs_accept", False) if update.held_back else ("activated", True)
    if update.active:
        update.stale_plans = activate(store, gpu, update.cost_table_id)
    return update


def activate(store: Store, gpu: str, cost_table_id: int | None) -> int:
    """Returns how many of the GPU's stored plans are now stale."""
    set_active_table(store, gpu, cost_table_id)
    return count_plans(store, PlanFilter(gpu=gpu, stale=True))


def is_waiting(record: TableRecord, records: Sequence[TableRecord]) -> bool:
    """Whether it was held back for --accept, and nothing has happened to its GPU's tables since."""
    own = [other for other in records if other.gpu == record.gpu]
    active_id = next((other.cost_table_id for other in own if other.active), None)
    return bool(record.content["held_back"]) and record == own[-1] and record.parent_id == active_id


def _survivors(old: Mapping[int, Measurement], new: Collection[Measurement]) -> dict[int, Measurement]:
    """The old measurements that the new ones do not replace."""
    subjects = {measurement.subject for measurement in new}
    stacks = {(measurement.op, _stack(measurement)) for measurement in new if measurement.source == "profile"}
    profiled = {op for op, _ in stacks}
    sizes: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for measurement in new:
        if measurement.op in COLLECTIVE_OPS:
            sizes[_series(measurement)].append(measurement.shape["size_bytes"])

    def replaced(measurement: Measurement) -> bool:
        if measurement.op in COLLECTIVE_OPS:  # two logs seldom have the very same sizes
            span = sizes.get(_series(measurement))
            return bool(span and min(span) / 1.5 <= measurement.shape["size_bytes"] <= max(span) * 1.5)
        outdated = measurement.op in profiled and (measurement.op, _stack(measurement)) not in stacks
        return outdated or measurement.subject in subjects

    return {key: measurement for key, measurement in old.items() if not replaced(measurement)}


def _series(collective: Measurement) -> tuple[Any, ...]:
    return collective.op, collective.shape["ranks"], collective.shape["nodes"]


def _stack(measurement: Measurement) -> tuple[str | None, ...]:
    libraries = ("fla-core", "mamba-ssm") if measurement.op in ("scan", "convolution") else ()
    names = ("torch", "triton", "cuda", "rocm", "cudnn", *libraries)
    return tuple((measurement.software or {}).get(name) for name in names)


def _kernel_changes(
    card: Gpu | None, before: CostTable, old: Collection[Measurement], new: Collection[Measurement]
) -> list[Change]:
    new_s = kernel_times_s(card, new)
    if card:
        return kernel_changes({kernel: before.timing(card, kernel) for kernel in new_s}, new_s)
    return kernel_changes({kernel: Timing(s, "measured") for kernel, s in kernel_times_s(None, old).items()}, new_s)


def _refit(
    card: Gpu | None, before: CostTable, members: Collection[Measurement], update: TableUpdate
) -> tuple[dict[str, dict[str, float]], list[Change]]:
    """Factors are fitted anew for every table: a slow network that they stood in for may now be measured itself."""
    table, factors, changes = build_table(card, members), {}, []
    for framework, runs in timed_jobs(members).items():
        fit = fit_site(table, runs)
        factors[framework], update.site_fits[framework] = fit.factors, fit._asdict()
        old_s, new_s = (predicted_times_s(it, runs) for it in (before, table.with_factors(framework, fit.factors)))
        pairs = [(1.0, float(ratio)) for ratio in new_s / old_s]
        changes.append(change_of(f"{framework} training steps", pairs, was_measured=framework in before.factors))
    return factors, changes
