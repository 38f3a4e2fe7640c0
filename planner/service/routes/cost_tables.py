"""Cost tables, and how near their measurements come to the roofline."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path

from ....models.base.values import Frozen
from ....models.catalogue import builtin_gpus
from ....models.catalogue.cost_tables import builtin_table
from ....models.hardware.gpu import Gpu
from ....models.hardware.kernels import Collective, Kernel, Stream
from ....models.hardware.measurements import describe_kernel
from ....models.hardware.rooflines import floor_time_s, flops, hbm_bytes
from ....models.hardware.table import CostTable
from ....storage.cost_tables import list_tables
from ....storage.errors import NotFoundError
from ...calibration.tables import is_waiting, load_cost_table
from ..context import Context, ContextDep
from ..errors import documented

BUILTIN_PREFIX = "builtin-"

router = APIRouter(prefix="/cost-tables", tags=["cost tables"])


class TableSummary(Frozen):
    id: str
    cost_table_id: int | None  # None: it ships with meshplan
    gpu: str
    active: bool  # a built-in table that is not still prices what the active one has not measured
    waiting: bool  # for `calibrate --accept`
    source: str
    created_at: datetime | None


class Measurement(Frozen):
    op: str
    dtype: str
    shape: dict[str, Any]
    time_us: float
    roofline_us: float  # the least that the datasheet allows
    flops: float | None  # None for memory-bound kernels and collectives
    bytes: float  # through HBM; for a collective, its buffer


class TableDetail(TableSummary):
    card: Gpu | None
    site_factors: dict[str, dict[str, float]]
    measurements: tuple[Measurement, ...]


@router.get("")
def get_cost_tables(context: ContextDep) -> list[TableSummary]:
    """The database's tables, newest first, then the built-in ones."""
    return _summaries(context)


@router.get("/{id}", responses=documented(404))
def get_cost_table(
    id: Annotated[str, Path(description="A `cost_table_id`, or `builtin-` and a GPU's name.")], context: ContextDep
) -> TableDetail:
    summary = next((summary for summary in _summaries(context) if summary.id == id), None)
    if summary is None:
        raise NotFoundError("there is no such cost table", field="id")
    stored_id = summary.cost_table_id
    table = _builtin_tables()[summary.gpu] if stored_id is None else load_cost_table(context.store, stored_id)
    card = table.card
    measurements = [_measurement(card, *timed) for timed in table.times_s.items()] if card else []
    return TableDetail(**dict(summary), card=card, site_factors=table.factors, measurements=tuple(measurements))


def _builtin_tables() -> dict[str, CostTable]:
    tables = (builtin_table(gpu) for gpu in builtin_gpus())
    return {table.card.name: table for table in tables if table.card}


def _summaries(context: Context) -> list[TableSummary]:
    records = list_tables(context.store)
    stored = [
        TableSummary(
            id=str(table.cost_table_id),
            cost_table_id=table.cost_table_id,
            gpu=table.gpu,
            active=table.active,
            waiting=is_waiting(table, records),
            source=table.source,
            created_at=table.created_at,
        )
        for table in reversed(records)
    ]
    replaced = {table.gpu for table in stored if table.active}
    return stored + [
        TableSummary(
            id=BUILTIN_PREFIX + gpu,
            cost_table_id=None,
            gpu=gpu,
            active=gpu not in replaced,
            waiting=False,
            source="built-in",
            created_at=None,
        )
        for gpu in _builtin_tables()
    ]


def _measurement(card: Gpu, kernel: Kernel, time_s: float) -> Measurement:
    op, dtype, shape = describe_kernel(kernel)
    return Measurement(
        op=op,
        dtype=dtype,
        shape=shape,
        time_us=time_s * 1e6,
        roofline_us=floor_time_s(card, kernel) * 1e6,
        flops=None if isinstance(kernel, Collective | Stream) else flops(kernel),
        bytes=kernel.size_bytes if isinstance(kernel, Collective) else hbm_bytes(kernel),
    )
