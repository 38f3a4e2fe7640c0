"""Stored plans."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel

from ....models.base.messages import located
from ....models.base.scalars import parse_count
from ....models.base.values import FrameworkName, Frozen, Precision, Recompute, ScheduleName
from ....models.catalogue.evidence import datasheet_only
from ....models.inputs.jobs import job_to_dict
from ....models.jobs.results import Plan
from ....models.layout.layout import Layout
from ....storage.plans import PlanFilter, PlanOrder, count_plans, layouts_of_plans, list_plans, with_stored_names
from ... import api
from ...exports.common import Target
from ...exports.run import Export, LaunchFolder, targets_for
from ...exports.stored import export_plan, plan_folder
from ..context import ContextDep
from ..errors import documented

MAX_PAGE_SIZE = 1000

router = APIRouter(prefix="/plans", tags=["plans"])


class PlanRow(BaseModel):
    """A row of the `plans` view, and the whole layout."""

    plan_id: int
    search_id: int
    created_at: datetime
    rank: int
    model: str
    gpu: str
    num_gpus: int
    framework: FrameworkName
    precision: Precision
    seq_len: int
    global_batch_size: int
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    vpp: int
    zero: int
    micro_batch_size: int
    recompute: Recompute
    schedule: ScheduleName
    step_time_s: float
    peak_memory_gib: float
    mfu: float
    train_days: float | None
    gpu_hours: float | None
    cost: float | None
    cost_table_id: int | None
    stale: bool
    tokens_per_s: float
    total_tokens: int | None
    optimizer: str
    optimizer_state_dtype: str
    gradient_dtype: str | None
    master_weights: bool
    mean_document_len: int | None
    lora_rank: int | None
    fp8_recipe: str | None
    loss_kernel: str | None
    dispatcher: str | None
    cuda_graphs: str | None
    cp_kind: str | None
    recompute_modules: str | None
    offload_optimizer: float
    offload_weights: float
    offload_activations: float
    offload_modules: str | None
    pipeline_micro_batches: int | None
    host_memory_gib: float | None
    trainable_params: int | None
    price_per_gpu_hour: float | None
    expected_step_time_s: float | None
    step_time_low_s: float | None
    step_time_high_s: float | None
    expected_days: float | None
    expected_cost: float | None
    train_days_with_failures: float | None
    gpu_hours_with_failures: float | None
    cost_with_failures: float | None
    recommended: bool | None
    recommended_because: str | None
    datasheet_only: bool | None
    layout: Layout


class PlanPage(Frozen):
    total: int  # of all pages
    limit: int
    offset: int
    plans: tuple[PlanRow, ...]


class PlanDetail(Plan):
    search_id: int
    created_at: datetime
    stale: bool
    datasheet_only: bool
    exports: tuple[Target, ...]
    job: dict[str, Any]  # with the layout pinned: change it, and send it to /v1/estimate


@router.get("")
def get_plans(
    context: ContextDep,
    search_id: int | None = None,
    model: Annotated[str | None, Query(description="A name, or a part of one.")] = None,
    gpu: str | None = None,
    num_gpus: Annotated[int | str | None, Query(description="As in a job file: 2048, 2,048 or 2k.")] = None,
    framework: FrameworkName | None = None,
    stale: bool | None = None,
    recommended: bool | None = None,
    order: PlanOrder = "newest",
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 50,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> PlanPage:
    """Newest or best first. A plan is stale when its GPU's active cost table is not the one that priced it."""
    with located(within="num_gpus"):
        count = None if num_gpus is None else parse_count(num_gpus, lambda note: None)
    where = PlanFilter(search_id, model, gpu, count, framework, stale, recommended)
    with context.store.reading():
        where = with_stored_names(context.store, where)
        rows = list_plans(context.store, where, order=order, limit=limit, offset=offset)
        total = count_plans(context.store, where)
        layouts = layouts_of_plans(context.store, [row["plan_id"] for row in rows])
    plans = tuple(PlanRow(**row, layout=layouts[row["plan_id"]]) for row in rows)
    return PlanPage(total=total, limit=limit, offset=offset, plans=plans)


@router.get("/{plan_id}", responses=documented(404))
def get_plan(plan_id: int, context: ContextDep) -> PlanDetail:
    """The whole estimate as it was stored, and the job that gives it."""
    job, stored = api.load_plan(plan_id, context.store)
    return PlanDetail(
        **dict(stored.plan),
        search_id=stored.search_id,
        created_at=stored.created_at,
        stale=stored.stale,
        datasheet_only=datasheet_only(job.cluster.gpus[0], stored.plan.cost_table_id),
        exports=tuple(targets_for(stored.plan.framework)),
        job=job_to_dict(job),
    )


@router.get("/{plan_id}/export", responses=documented(404))
async def get_export(plan_id: int, to: Target, context: ContextDep) -> Export:
    """What `meshplan export --json` prints."""
    return await context.compute(export_plan, plan_id, to, context.store)


@router.get("/{plan_id}/launch-folder", responses=documented(404))
async def get_launch_folder(plan_id: int, context: ContextDep) -> LaunchFolder:
    """The files that `meshplan export --dir` writes."""
    return await context.compute(plan_folder, plan_id, None, context.store)
