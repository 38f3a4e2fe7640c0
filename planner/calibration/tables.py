"""From a stored table's record to the table that the engine reads."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from ...models.catalogue.cost_tables import builtin_table
from ...models.catalogue.fitted import VALIDATED
from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Kernel
from ...models.hardware.measurements import mean_times_s
from ...models.hardware.table import CostTable, ModelSite
from ...storage.cost_tables import TableRecord, list_tables, load_table
from ...storage.measurements import Measurement, load_measurements
from ...storage.store import Store
from .reports import reports_by_framework
from .screening import measured_kernel
from .site_memory import site_memory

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
        table = _loaded[key] = table_of_record(record, measurements_of(store, record).values())
    return table


def table_of_record(record: TableRecord, measurements: Collection[Measurement]) -> CostTable:
    card, sites = card_of_table(record), record.content.get("sites", {})  # tables of format 0001 have none
    if card is None:
        return CostTable(cost_table_id=record.cost_table_id)
    failed = reports_by_framework((None, it) for it in measurements if it.shape.get("oom"))
    models: dict[str, Any] = defaultdict(lambda: ModelSite({}, {}, {}))
    for framework, site in sites.items():
        for key, own in site.get("models", {}).items():
            models[key].factors[framework], models[key].covariances[framework] = own["factors"], _covariance(own)
            models[key].noise_scales[framework] = site.get("noise_scale", 1.0)
    return CostTable(
        card,
        kernel_times_s(card, measurements),
        fallback=builtin_table(card),
        cost_table_id=record.cost_table_id,
        factors=record.factors,
        covariances={framework: _covariance(site) for framework, site in sites.items() if "covariance" in site},
        memory={
            name: site_memory(name, margin, failed.get(name, ())) for name, margin in memory_margins(record).items()
        },
        models=models,
    )


def _covariance(stored: Mapping[str, Any]) -> list[list[float]]:
    """A factor that is newer than the table is as unknown as at any site."""
    known, covariance = len(stored["covariance"]), VALIDATED.sites.covariance()
    covariance[:known], covariance[:, :known] = 0, 0
    covariance[:known, :known] = stored["covariance"]
    return [list(map(float, row)) for row in covariance]


def build_table(card: Gpu | None, measurements: Collection[Measurement]) -> CostTable:
    """Kernel times alone. Without a card the measurements are a CPU's, and the table is empty whichever GPU asks."""
    return CostTable(card, kernel_times_s(card, measurements), fallback=builtin_table(card)) if card else CostTable()


def memory_margins(record: TableRecord) -> dict[str, float]:
    """By framework."""
    sites = record.content.get("sites", {})
    return {framework: site["memory_margin"] for framework, site in sites.items() if "memory_margin" in site}


def kernel_times_s(card: Gpu | None, measurements: Iterable[Measurement]) -> dict[Kernel, float]:
    timed = ((measured_kernel(card, measurement), measurement.time_us * 1e-6) for measurement in measurements)
    return mean_times_s((kernel, time_s) for kernel, time_s in timed if kernel)


def table_content(
    card: Gpu | None,
    measurement_ids: Iterable[int],
    held_back: str | None,
    sites: Mapping[str, Any] | None = None,
    outdated_to: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """What is stored of a table beside its site factors. Later versions must go on reading these keys."""
    described = card and card.model_dump(mode="json", exclude={"aliases", "sources", "doubts"})
    return {
        "card": described,
        "measurement_ids": sorted(measurement_ids),
        "held_back": held_back,
        "sites": sites or {},
        "outdated_to": outdated_to or {},
    }


def card_of_table(record: TableRecord) -> Gpu | None:
    return record.content["card"] and Gpu.model_validate(record.content["card"])


def measurements_of(store: Store, record: TableRecord | None) -> dict[int, Measurement]:
    return load_measurements(store, record.content["measurement_ids"]) if record else {}


def is_waiting(record: TableRecord, records: Sequence[TableRecord]) -> bool:
    """Whether it was held back for --accept, and nothing has happened to its GPU's tables since."""
    own = [other for other in records if other.gpu == record.gpu]
    active_id = next((other.cost_table_id for other in own if other.active), None)
    return bool(record.content["held_back"]) and record == own[-1] and record.parent_id == active_id


def waiting_tables(store: Store, gpu: str | None = None) -> list[TableRecord]:
    records = list_tables(store, gpu)
    return [record for record in records if record.content["held_back"] and is_waiting(record, records)]


def waiting_note(record: TableRecord) -> str:
    return (
        f"cost table {record.cost_table_id} of {record.gpu} is far from the last one ({record.content['held_back']}), "
        "so it is stored but not active. If it is right, run `meshplan calibrate --accept`."
    )
