"""One job on several GPU types and counts: a search for each, so that each has its own best plans, and one ranking."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Response
from fastapi.concurrency import run_in_threadpool

from ....models.base.errors import InputError
from ....models.base.limits import check_limit
from ....models.base.values import SECONDS_PER_HOUR, Frozen, Objective
from ....models.catalogue.evidence import datasheet_only
from ....models.jobs.job import Cluster, Job
from ....models.jobs.outlook import expected_outlook, likely_days
from ....models.jobs.results import Estimate, Plan, SearchResult
from ....models.workload.workload import Workload
from ....storage.searches import load_search
from ....storage.settings import active_cost_table_ids
from ...calibration.tables import load_cost_table
from ...search.choices import covered
from ..context import Context, ContextDep
from ..errors import documented
from ..ranking import Contender, rank_together, workload_of_plan
from ..tasks import Progress, SearchWithoutResult
from .jobs import JobBody, job_of, stated_keys

MAX_SEARCHES = 32

router = APIRouter(prefix="/sweeps", tags=["searches"])

SweepId = Annotated[str, Path(description="The ids of searches of one job, joined by commas.")]


class Sweep(Frozen):
    id: str
    searches: int
    ended: int
    running: tuple[Progress, ...]


class Cell(Frozen):
    """One search of a sweep."""

    id: str
    gpus: tuple[str, ...]
    num_gpus: tuple[int, ...]  # empty: 8, 16 and so on
    status: str  # as the search's own
    error: str | None = None
    result: SearchResult | None = None  # its plans stand in the ranking, and its `trials` are left out
    covered: tuple[str, ...] = ()  # the layout's switches and savings that the search chose


class Compared(Estimate):
    """With what sets one GPU type against another."""

    datasheet_only: bool
    cost_per_billion_tokens: float | None  # without failures


class RankedPlan(Plan, Compared):
    """`rank` is among all of the sweep's plans."""

    search_id: int
    stale: bool
    roomy: bool  # within 1% of its search's best, with much more memory to spare
    expected_days: float | None
    expected_cost: float | None
    likely_days: tuple[float, float] | None


class Ranking(Frozen):
    job: dict[str, Any]  # by dotted key, without those that have their default
    objective: Objective
    searches: tuple[Cell, ...]
    plans: tuple[RankedPlan, ...]  # of the searches that have ended
    best_by_gpu: tuple[Compared, ...]  # of the types that a search over several has no plan for
    recommended_rank: int | None
    recommended_because: str | None
    cheapest_rank: int | None  # None unless every GPU type has a price


@router.post("", status_code=202, responses=documented(413, 429))
async def start_sweep(body: JobBody, context: ContextDep, response: Response) -> Sweep:
    """Queues a search for each of the job's GPU types and counts. Together they take one place in the queue."""
    jobs = _cells_of(await context.compute(job_of, body, response))
    ids = await context.write(context.tasks.start_all, jobs)
    response.headers["Location"] = f"/v1/sweeps/{','.join(ids)}"
    return Sweep(id=",".join(ids), searches=len(ids), ended=0, running=())


@router.get("/{id}", responses=documented(404))
def get_sweep(id: SweepId, context: ContextDep) -> Sweep:
    """How far it is."""
    states = [context.tasks.find("search", each) for each in _ids(id)]
    under_way = [it for it in states if not isinstance(it, int) and it.status in ("queued", "running")]
    running = tuple(each.progress for each in under_way if each.progress)
    return Sweep(id=id, searches=len(states), ended=len(states) - len(under_way), running=running)


@router.delete("/{id}", responses=documented(404))
async def cancel_sweep(id: SweepId, context: ContextDep) -> Sweep:
    """Stops those of its searches that have not ended."""
    await context.write(context.tasks.cancel_all, _ids(id))
    return await run_in_threadpool(get_sweep, id, context)


@router.get("/{id}/ranking", responses=documented(404))
async def get_ranking(id: SweepId, context: ContextDep) -> Ranking:
    """Its job, how each search ended, and all their plans in the order of the job's objective."""
    return await context.compute(_ranking, _ids(id), context)


def _ids(sweep_id: str) -> list[str]:
    ids = list(dict.fromkeys(sweep_id.split(",")))
    check_limit(len(ids), MAX_SEARCHES, "searches in a sweep", field="id")
    return ids


def _cells_of(job: Job) -> list[Job]:
    """Without counts, a GPU type's one search tries them all."""
    cluster = job.cluster
    each_count: list[tuple[int, ...]] = [(count,) for count in cluster.num_gpus]
    clusters = [
        Cluster(gpus=(gpu,), num_gpus=counts, prices_per_gpu_hour=(price,))
        for counts in each_count or [()]
        for gpu, price in zip(cluster.gpus, cluster.prices_per_gpu_hour, strict=True)
    ]
    check_limit(len(clusters), MAX_SEARCHES, "GPU types times counts", field="cluster.num_gpus")
    return [job.model_copy(update={"cluster": each}) for each in clusters]


def _whole_job(jobs: list[Job]) -> Job:
    """The job that `_cells_of` parted."""
    priced = {
        pair: None for job in jobs for pair in zip(job.cluster.gpus, job.cluster.prices_per_gpu_hour, strict=True)
    }
    gpus, prices = zip(*priced, strict=True)
    counts = tuple(dict.fromkeys(count for job in jobs for count in job.cluster.num_gpus))
    cluster = Cluster(gpus=gpus, num_gpus=counts, prices_per_gpu_hour=prices)
    wholes = {job.model_copy(update={"cluster": cluster}) for job in jobs}
    if len(wholes) > 1 or len({gpu.name for gpu in gpus}) < len(gpus):
        raise InputError("these searches are of different jobs, so they have no common ranking", field="id")
    return wholes.pop()


def _ranking(ids: list[str], context: Context) -> Ranking:
    store, cells, jobs, ended = context.store, [], [], {}
    for each in ids:
        found = context.tasks.find("search", each)
        outcome: dict[str, Any]
        if isinstance(found, SearchWithoutResult):
            job, outcome = context.tasks.job(each), {"status": found.status, "error": found.error}
        else:
            job, result = ended[found] = load_search(store, found)[:2]
            outline = result.model_copy(update={"plans": (), "best_by_gpu": (), "trials": ()})
            outcome = {"status": result.status, "result": outline, "covered": covered(job) * job.search.refine}
        jobs.append(job)
        cells.append(
            Cell(id=each, gpus=tuple(gpu.name for gpu in job.cluster.gpus), num_gpus=job.cluster.num_gpus, **outcome)
        )
    whole, active_ids = _whole_job(jobs), active_cost_table_ids(store)
    table_ids = {plan.cost_table_id for _, result in ended.values() for plan in (*result.plans, *result.best_by_gpu)}
    tables = {table_id: load_cost_table(store, table_id) for table_id in table_ids if table_id}
    contenders, recommended, cheapest_rank = rank_together(list(ended.values()), tables)
    return Ranking(
        job=stated_keys(whole),
        objective=whole.search.objective,
        searches=tuple(cells),
        plans=tuple(_ranked(each, rank, active_ids) for rank, each in enumerate(contenders, start=1)),
        best_by_gpu=tuple(
            _compared(best, workload_of_plan(job, best, tables))
            for job, result in ended.values()
            for best in result.best_by_gpu
        ),
        recommended_rank=recommended and recommended.rank,
        recommended_because=recommended and recommended.because,
        cheapest_rank=cheapest_rank,
    )


def _compared(estimate: Estimate, workload: Workload) -> Compared:
    gpu_hours = 1e9 / estimate.tokens_per_s / SECONDS_PER_HOUR * estimate.num_gpus
    return Compared(
        **{name: getattr(estimate, name) for name in Estimate.model_fields},
        datasheet_only=datasheet_only(workload.gpu, estimate.cost_table_id),
        cost_per_billion_tokens=workload.price_per_gpu_hour and gpu_hours * workload.price_per_gpu_hour,
    )


def _ranked(contender: Contender, rank: int, active_ids: dict[str, int]) -> RankedPlan:
    plan, search, workload = contender
    expected = expected_outlook(plan)
    own: dict[str, Any] = dict(plan) | dict(_compared(plan, workload)) | {"rank": rank}
    assert search.search_id is not None
    return RankedPlan(
        **own,
        search_id=search.search_id,
        stale=plan.cost_table_id != active_ids.get(plan.gpu),
        roomy=plan.rank == search.roomy_rank,
        expected_days=expected.days,
        expected_cost=expected.cost,
        likely_days=likely_days(plan),
    )
