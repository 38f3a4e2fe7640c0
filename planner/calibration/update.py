"""Stores measurements, with the next cost table that they and the active one give."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ...storage.cost_tables import TableRecord, list_tables, save_table, set_active_table
from ...storage.measurements import add_measurements, stored_ids
from ...storage.plans import PlanFilter, count_plans
from ...storage.store import Store
from .drafting import Draft, draft_table
from .reports import RUN_OPS
from .screening import screened
from .sources.imports import Import
from .tables import is_waiting, measurements_of, table_content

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
    site_fits: dict[str, dict[str, Any]] = field(default_factory=dict)  # by framework, as is the next
    site_memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    held_back: str | None = None
    stale_plans: int = 0


def update_tables(store: Store, imports: Sequence[Import], accept: bool = False) -> list[TableUpdate]:
    """One new table at most for each GPU. They are fitted with no lock held, and stored in one transaction: if it is
    cut short, nothing has changed. Where another process changed a GPU's tables meanwhile, all starts over."""
    by_gpu: dict[str, list[Import]] = defaultdict(list)
    for one in imports:
        by_gpu[one.gpu].append(one)
    while True:
        pending = [_Pending(store, own, accept) for own in by_gpu.values()]
        with store.writing():
            if all(list_tables(store, one.gpu) == one.records for one in pending):
                return [one.store_in(store) for one in pending]


class _Pending:
    """One GPU's update, worked out from its tables as they stood."""

    def __init__(self, store: Store, imports: list[Import], accept: bool):
        self.gpu, self.card, self.accept = imports[0].gpu, imports[0].card, accept
        self.source = ", ".join(dict.fromkeys(one.source for one in imports))
        self.checked = [screened(one.card, measurement) for one in imports for measurement in one.measurements]
        self.usable = [measurement for measurement in self.checked if not measurement.set_aside]
        with store.reading():
            self.records = list_tables(store, self.gpu)
            self.active = next((record for record in self.records if record.active), None)
            ids, old = stored_ids(store, self.usable), measurements_of(store, self.active)
        holders = [record for record in self.records if set(ids) <= _members(record)] if ids else []
        self.holder = self.active if self.active in holders else next(reversed(holders), None)
        self.draft: Draft | None = None
        if not ids or (self.holder and (self.holder.active or not accept)):
            return
        # A folder of logs is often given again with one more. What has been replaced since does not come back.
        known = old.keys() | self._replaced()
        known = set(old) if known >= set(ids) and accept else known
        unknown = (measurement for key, measurement in zip(ids, self.usable, strict=True) if key not in known)
        self.new = list({(it.subject, it.time_us, it.measured_at): it for it in unknown}.values())
        if self.new:
            self.draft = draft_table(self.card, self.active, old, self.new)

    def store_in(self, store: Store) -> TableUpdate:
        ids, added = add_measurements(store, self.checked)
        usable = {key for key, measurement in zip(ids, self.checked, strict=True) if not measurement.set_aside}
        update = TableUpdate(self.gpu, added=added, usable=len(usable))
        update.set_aside = [
            {"op": it.op, "shape": {} if it.op in RUN_OPS else it.shape, "reason": it.set_aside}
            for it in self.checked
            if it.set_aside
        ]
        if self.draft:
            self._store_table(store, self.draft, update)
        elif self.holder:
            update.cost_table_id, update.active = self.holder.cost_table_id, self.holder.active
            if is_waiting(self.holder, self.records):
                update.status, update.held_back = "needs_accept", self.holder.content["held_back"]
        return update

    def _store_table(self, store: Store, draft: Draft, update: TableUpdate) -> None:
        learnt, members = draft.learnt, {*draft.kept, *filter(None, stored_ids(store, self.new))}
        update.changes, update.conflicts = [asdict(change) for change in learnt.changes], learnt.conflicts
        update.site_fits, update.site_memory = learnt.site_fits, learnt.site_memory
        update.held_back = None if self.accept else "; ".join(str(it) for it in learnt.changes if it.far) or None
        for record in self.records:
            if is_waiting(record, self.records) and _members(record) - members - _members(self.active):
                update.conflicts.append(
                    f"cost table {record.cost_table_id} was waiting for --accept, and its measurements are not in the "
                    "new one: give its files again if they are right"
                )
        if same := [record for record in self.records if self.accept and _members(record) == members]:
            update.cost_table_id = same[-1].cost_table_id
        else:
            content = table_content(self.card, members, update.held_back, learnt.sites, draft.outdated_to)
            update.cost_table_id = save_table(store, self.gpu, self.source, content, learnt.factors)
        update.status, update.active = ("needs_accept", False) if update.held_back else ("activated", True)
        if update.active:
            update.stale_plans = activate(store, self.gpu, update.cost_table_id)

    def _replaced(self) -> set[int]:
        """The measurements of the tables that the active one descends from."""
        by_id, found = {record.cost_table_id: record for record in self.records}, set()
        record = self.active
        while record := by_id.get(record.parent_id or 0) if record else None:
            found |= _members(record)
        return found


def activate(store: Store, gpu: str, cost_table_id: int | None) -> int:
    """Returns how many of the GPU's stored plans are now stale."""
    set_active_table(store, gpu, cost_table_id)
    return count_plans(store, PlanFilter(gpu=gpu, stale=True))


def _members(record: TableRecord | None) -> set[int]:
    return set(record.content["measurement_ids"]) if record else set()
