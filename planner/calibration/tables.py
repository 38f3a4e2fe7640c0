"""From a stored table's record to the table that the engine reads."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

from ...models.catalogue.cost_tables import builtin_table
from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Kernel
from ...models.hardware.measurements import mean_times_s
from ...models.hardware.table import CostTable
from ...storage.cost_tables import TableRecord, load_table
from ...storage.measurements import Measurement, load_measurements
from ...storage.store import Store
from .screening import measured_kernel

MAX_LOADED_TABLES = 32

# A stored table never changes. Its time of creation tells it from one with its number in a database made anew.
_loaded: dict[tuple[object, int, datetime], CostTable] = {}


def load_cost_table(store: Store, cost_table_id: int) -> CostTable:
    record = load_table(store, cost_table_id)
    key = store.location, cost_table_id, record.created_at
    table = _loaded.get(key)
    if table is None:
        if len(_loaded) >= MAX_LOADED_TABLES:
            _loaded.clear()
        measurements = measurements_of(store, record).values()
        table = _loaded[key] = build_table(card_of_table(record), measurements, record.factors, cost_table_id)
    return table


def build_table(
    card: Gpu | None,
    measurements: Collection[Measurement],
    factors: Mapping[str, Mapping[str, float]] | None = None,
    cost_table_id: int | None = None,
) -> CostTable:
    """Without a card the measurements are a CPU's, and the table is empty whichever GPU asks it."""
    if card is None:
        return CostTable(cost_table_id=cost_table_id)
    times_s = kernel_times_s(card, measurements)
    return CostTable(card, times_s, fallback=builtin_table(card), cost_table_id=cost_table_id, factors=factors)


def kernel_times_s(card: Gpu | None, measurements: Iterable[Measurement]) -> dict[Kernel, float]:
    timed = ((measured_kernel(card, measurement), measurement.time_us * 1e-6) for measurement in measurements)
    return mean_times_s((kernel, time_s) for kernel, time_s in timed if kernel)


def table_content(card: Gpu | None, measurement_ids: Iterable[int], held_back: str | None) -> dict[str, Any]:
    """What is stored of a table beside its site factors. Later versions must go on reading these keys."""
    described = card and card.model_dump(mode="json", exclude={"aliases", "sources", "doubts"})
    return {"card": described, "measurement_ids": sorted(measurement_ids), "held_back": held_back}


def card_of_table(record: TableRecord) -> Gpu | None:
    return record.content["card"] and Gpu.model_validate(record.content["card"])


def measurements_of(store: Store, record: TableRecord | None) -> dict[int, Measurement]:
    return load_measurements(store, record.content["measurement_ids"]) if record else {}
