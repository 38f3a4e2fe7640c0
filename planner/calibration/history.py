"""Listing, comparing, accepting and rolling back the stored tables."""

from dataclasses import asdict
from typing import Any

from ...models.base.errors import InputError
from ...models.catalogue.cost_tables import builtin_table
from ...models.hardware.kernels import Timing
from ...storage.cost_tables import list_tables, load_table
from ...storage.store import Store
from .comparison import kernel_changes
from .tables import (
    card_of_table,
    is_waiting,
    kernel_times_s,
    load_cost_table,
    measurements_of,
    memory_margins,
    waiting_tables,
)
from .update import TableUpdate, activate


def describe_tables(store: Store, gpu: str | None = None) -> list[dict[str, Any]]:
    records = list_tables(store, gpu)
    return [
        {
            **{key: value for key, value in record._asdict().items() if key not in ("content", "factors")},
            "needs_accept": is_waiting(record, records),
            "measurements": len(record.content["measurement_ids"]),
            "site_factors": record.factors,
            "memory_margins": memory_margins(record),
        }
        for record in records
    ]


def compare_tables(store: Store, old_id: int | None, new_id: int) -> dict[str, Any]:
    """At every kernel that either table measured. An `old_id` of None is the built-in table."""
    new, old = load_table(store, new_id), None if old_id is None else load_table(store, old_id)
    card, old_card = card_of_table(new), card_of_table(old or new)
    measured = [kernel_times_s(card, measurements_of(store, record).values()) for record in (old, new)]
    if card and old_card:
        old_table = load_cost_table(store, old.cost_table_id) if old else builtin_table(card)
        new_table, kernels = load_cost_table(store, new_id), measured[0] | measured[1]
        before = {kernel: old_table.timing(old_card, kernel) for kernel in kernels}
        after_s = {kernel: new_table.timing(card, kernel).time_s for kernel in kernels}
    else:
        before, after_s = {kernel: Timing(time_s, "measured") for kernel, time_s in measured[0].items()}, measured[1]
    old_factors = old.factors if old else {}
    names = sorted(
        {(framework, name) for it in (old_factors, new.factors) for framework in it for name in it[framework]}
    )
    return {
        "old": old_id,
        "new": new_id,
        "changes": [asdict(change) for change in kernel_changes(before, after_s)],
        "site_factors": [
            {
                "framework": framework,
                "name": name,
                "old": old_factors.get(framework, {}).get(name, 1.0),
                "new": new.factors.get(framework, {}).get(name, 1.0),
            }
            for framework, name in names
        ],
    }


def activate_table(store: Store, cost_table_id: int) -> TableUpdate:
    with store.writing():
        return _switch(store, load_table(store, cost_table_id).gpu, cost_table_id)


def accept_waiting(store: Store, gpu: str | None) -> list[TableUpdate]:
    with store.writing():
        return [_switch(store, record.gpu, record.cost_table_id) for record in waiting_tables(store, gpu)]


def roll_back(store: Store, gpu: str | None) -> TableUpdate:
    """To the table that was active when the active one was made. The tables themselves all stay."""
    with store.writing():
        active = [record for record in list_tables(store, gpu) if record.active]
        if not active:
            raise InputError(f"{gpu or 'every GPU'} uses its built-in table, so there is nothing to roll back")
        if len(active) > 1:
            names = ", ".join(record.gpu for record in active)
            raise InputError(f"several GPUs have a table of their own: {names}", fix="Choose one with --gpu.")
        return _switch(store, active[0].gpu, active[0].parent_id)


def _switch(store: Store, gpu: str, cost_table_id: int | None) -> TableUpdate:
    return TableUpdate(gpu, "activated", cost_table_id, active=True, stale_plans=activate(store, gpu, cost_table_id))
