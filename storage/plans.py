"""Stored plans: whole, or as rows of the `plans` view."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from sqlalchemy import Boolean, ColumnElement, column, false, func, insert, select, table

from ..models.base.scalars import folded
from ..models.catalogue.evidence import datasheet_only
from ..models.catalogue.gpus import known_gpu
from ..models.jobs.job import Job
from ..models.jobs.outlook import expected_outlook, recommended_plan
from ..models.jobs.results import Plan, SearchResult
from ..models.layout.layout import Layout
from .rows import LARGEST_ID, batches, find_row
from .schema import plan_details, plan_records
from .store import Store

PlanOrder = Literal["newest", "step_time_s", "train_days", "gpu_hours", "cost", "mfu"]

_STORED_COLUMNS = plan_records.c.keys()
_AFTER_COST_TABLE = _STORED_COLUMNS.index("cost_table_id") + 1
PLAN_COLUMNS = (*_STORED_COLUMNS[:_AFTER_COST_TABLE], "stale", *_STORED_COLUMNS[_AFTER_COST_TABLE:])
_view = table(
    "plans", *(column(name, Boolean() if name == "stale" else plan_records.c[name].type) for name in PLAN_COLUMNS)
)


class PlanFilter(NamedTuple):
    """Columns of the `plans` view, and the value that each must have; None takes any."""

    search_id: int | None = None
    model: str | tuple[str, ...] | None = None  # several: any of them
    gpu: str | None = None
    num_gpus: int | None = None
    framework: str | None = None
    stale: bool | None = None
    recommended: bool | None = None


class StoredPlan(NamedTuple):
    plan: Plan
    search_id: int
    created_at: datetime
    stale: bool


class Recommended(NamedTuple):
    plan_id: int
    because: str | None  # None where it is also the first of its search


def insert_plans(
    store: Store, search_id: int, created_at: datetime, job: Job, result: SearchResult
) -> tuple[Plan, ...]:
    """Returns them with their ids."""
    if not (plans := result.plans):
        return ()
    shared = {"search_id": search_id, "created_at": created_at, **job.settings()}
    values = (shared | dict(plan) | plan.layout.columns() | _explaining(job, result, plan) for plan in plans)
    rows = [{name: value[name] for name in _STORED_COLUMNS if name != "plan_id"} for value in values]
    with store.writing() as connection:
        inserted = connection.execute(insert(plan_records).returning(plan_records.c.rank, plan_records.c.plan_id), rows)
        ids = {rank: plan_id for rank, plan_id in inserted}  # noqa: C416 - dict() takes a result for a mapping
        stored = tuple(plan.model_copy(update={"plan_id": ids[plan.rank]}) for plan in plans)
        details = [{"plan_id": plan.plan_id, "estimate_json": plan.model_dump_json()} for plan in stored]
        connection.execute(insert(plan_details), details)
    return stored


def _explaining(job: Job, result: SearchResult, plan: Plan) -> dict[str, Any]:
    """The columns that are no field of the plan or of its job's settings."""
    index = [gpu.name for gpu in job.cluster.gpus].index(plan.gpu)
    expected, recommended = expected_outlook(plan), plan is recommended_plan(result)
    failures, seats = plan.with_failures, plan.placement
    return {
        "price_per_gpu_hour": job.cluster.prices_per_gpu_hour[index],
        "step_time_low_s": plan.step_time_interval_s[0],
        "step_time_high_s": plan.step_time_interval_s[1],
        "expected_days": expected.days,
        "expected_cost": expected.cost,
        "train_days_with_failures": failures and failures.train_days,
        "gpu_hours_with_failures": failures and failures.gpu_hours,
        "cost_with_failures": failures and failures.cost,
        "recommended": recommended,
        "recommended_because": result.recommended_because if recommended else None,
        "datasheet_only": datasheet_only(job.cluster.gpus[index], plan.cost_table_id),
        "racks": seats and seats.racks,
        "pods": seats and seats.pods,
        "across_racks": ",".join(seats.across_racks if seats else ()) or None,
        "across_pods": ",".join(seats.across_pods if seats else ()) or None,
    }


def load_plan(store: Store, plan_id: int) -> StoredPlan:
    with store.reading():
        row = find_row(store, _view.c.plan_id, plan_id, "plan", fix="`meshplan plans` lists the stored ones.")
        details = find_row(store, plan_details.c.plan_id, plan_id, "plan")
    return StoredPlan(Plan.model_validate_json(details.estimate_json), row.search_id, row.created_at, row.stale)


def recommended_of_search(store: Store, search_id: int) -> Recommended:
    """Of a search that has plans."""
    (row,) = list_plans(store, PlanFilter(search_id=search_id, recommended=True))
    return Recommended(row["plan_id"], row["recommended_because"])


def plans_of_search(store: Store, search_id: int) -> tuple[Plan, ...]:
    query = (
        select(plan_details.c.estimate_json)
        .join(plan_records)
        .where(plan_records.c.search_id == search_id)
        .order_by(plan_records.c.rank)
    )
    with store.reading() as connection:
        return tuple(Plan.model_validate_json(text) for text in connection.scalars(query))


def layouts_of_plans(store: Store, plan_ids: Sequence[int]) -> dict[int, Layout]:
    """Whole, which the `plans` view's columns are not: they lack the split and the recompute by stage."""
    with store.reading() as connection:
        return {
            row.plan_id: Plan.model_validate_json(row.estimate_json).layout
            for batch in batches(plan_ids)
            for row in connection.execute(select(plan_details).where(plan_details.c.plan_id.in_(batch)))
        }


def with_stored_names(store: Store, where: PlanFilter) -> PlanFilter:
    """`h100` finds the plans on H100_80G_SXM, and `Qwen3` those of every qwen3, unless plans go by those very names."""
    card = known_gpu(where.gpu) if where.gpu else None
    if card and card.name != where.gpu and not list_plans(store, PlanFilter(gpu=where.gpu), limit=1):
        where = where._replace(gpu=card.name)
    if isinstance(typed := where.model, str) and not list_plans(store, PlanFilter(model=typed), limit=1):
        with store.reading() as connection:
            names = connection.scalars(select(plan_records.c.model).distinct()).all()
        same = tuple(name for name in names if folded(name) == folded(typed))
        where = where._replace(model=same or tuple(name for name in names if folded(typed) in folded(name)))
    return where


def list_plans(
    store: Store, where: PlanFilter | None = None, *, order: PlanOrder = "newest", limit: int = 50, offset: int = 0
) -> list[dict[str, Any]]:
    """Rows of the `plans` view, best or newest first."""
    conditions = _conditions(where)
    ordering = _ordering(order, filtered=bool(conditions))
    # Ids first: the indexes alone can usually answer that, and only one page of whole rows is then read.
    page = select(_view.c.plan_id).where(*conditions).order_by(*ordering)
    page = page.limit(min(limit, LARGEST_ID)).offset(min(offset, LARGEST_ID)).correlate(None)
    query = select(_view).where(_view.c.plan_id.in_(page)).order_by(*ordering)
    with store.reading() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]


def count_plans(store: Store, where: PlanFilter | None = None) -> int:
    with store.reading() as connection:
        return connection.execute(select(func.count()).select_from(_view).where(*_conditions(where))).scalar_one()


def _conditions(where: PlanFilter | None) -> list[ColumnElement[bool]]:
    wanted = (where or PlanFilter())._asdict().items()
    return [_condition(name, value) for name, value in wanted if value is not None]


def _condition(name: str, value: int | str | tuple[str, ...]) -> ColumnElement[bool]:
    if isinstance(value, tuple):
        return _view.c[name].in_(value)
    return _view.c[name] == value if _storable(value) else false()


def _storable(value: int | str) -> bool:
    """The drivers raise on a value that no column could hold; such a filter simply matches nothing."""
    if isinstance(value, int):
        return 0 <= value <= LARGEST_ID
    return not any(character == "\0" or "\ud800" <= character <= "\udfff" for character in value)


def _ordering(order: PlanOrder, *, filtered: bool) -> list[ColumnElement[Any]]:
    if order == "newest":
        # "+ 0" rules out the index on search_id. Under a filter that few plans pass, it would visit every row.
        return [(_view.c.search_id + 0 if filtered else _view.c.search_id).desc(), _view.c.rank]
    best_first = _view.c.mfu.desc() if order == "mfu" else _view.c[order].asc().nulls_last()
    return [best_first, _view.c.plan_id]
