"""Tab 2: the traffic and time of one layout."""

from math import prod
from typing import Literal

from ....models.base.errors import InputError
from ....models.base.values import SECONDS_PER_DAY, SECONDS_PER_HOUR, Frozen
from ....models.estimates.estimate import estimate_layout
from ....models.jobs.results import Estimate
from ...api import active_workload
from ..context import Context
from .layouts import Parallel, layout_of, micro_batch_notes
from .requests import Tab2Request, gpu_of, ignored_key_notes, job_of, model_of

TIB = 2**40
_THEIR_FIELDS = {f"layout.{axis}": f"parallel.{axis}_size" for axis in Parallel._fields}


class CollectiveTraffic(Frozen):
    allreduce: float
    all2all: float
    allgather: float
    reducescatter: float
    send: float
    recv: float
    other: float


class Tab2Response(Frozen):
    comm_bytes_per_rank_tb: float
    comm_by_collective_tb: CollectiveTraffic
    comm_time_scaleup_s: float
    comm_time_scaleout_s: float
    step_time: float  # without the margin
    time_unit: Literal["s"]
    step_time_s: float
    step_gpu_hours: float
    Total_gpu_hours: float | None
    Total_days: float | None
    ratio_compute: float
    ratio_hbm: float
    ratio_comm: float
    notes: tuple[str, ...]


def analyze_layout(request: Tab2Request, context: Context) -> Tab2Response:
    train, notes = request.sim.train, ignored_key_notes(request)
    job = job_of(request, model_of(request, notes), gpu_of(request.gpu.gpu_sku, "gpu.gpu_sku"))
    workload, parallel = active_workload(job, context.store), _parallel(request)
    try:
        layout = layout_of(workload, train, parallel, train.zero)
    except InputError as error:
        error.field = _THEIR_FIELDS.get(error.field or "", "parallel")
        raise
    estimate = estimate_layout(workload, layout)
    notes += [*micro_batch_notes(train, layout), *estimate.warnings]
    needed_gib = max(estimate.peak_memory_gib, estimate.peak_allocated_gib * (1 + request.margin))
    if needed_gib > estimate.capacity_gib:
        notes.append(f"This layout does not fit: it needs {needed_gib:.1f} GB of {estimate.capacity_gib:.1f} GB.")
    step_time_s = estimate.step_time_s * (1 + request.margin)
    step_gpu_hours = step_time_s * estimate.num_gpus / SECONDS_PER_HOUR
    steps, traffic = job.train.total_steps, _traffic(estimate)
    return Tab2Response(
        comm_bytes_per_rank_tb=sum(traffic.model_dump().values()),
        comm_by_collective_tb=traffic,
        comm_time_scaleup_s=estimate.exposed_by_link_s["scaleup"],
        comm_time_scaleout_s=estimate.exposed_by_link_s["scaleout"],
        step_time=estimate.step_time_s,
        time_unit="s",
        step_time_s=step_time_s,
        step_gpu_hours=step_gpu_hours,
        Total_gpu_hours=steps and steps * step_gpu_hours,
        Total_days=steps and steps * step_time_s / SECONDS_PER_DAY,
        ratio_compute=estimate.compute_time_s / step_time_s,
        ratio_hbm=estimate.memory_bound_share,
        ratio_comm=sum(estimate.exposed_by_link_s.values()) / step_time_s,
        notes=tuple(notes),
    )


def _parallel(request: Tab2Request) -> Parallel:
    sizes, batch = request.parallel, request.sim.train.global_batch_size
    parallel = Parallel(sizes.dp_size, sizes.tp_size, sizes.pp_size, sizes.ep_size)
    if request.gpu.num_gpus not in (None, prod(parallel)):
        problem = f"dp_size * tp_size * pp_size * ep_size is {prod(parallel)}, not {request.gpu.num_gpus}"
        raise InputError(problem, field="gpu.num_gpus")
    if batch % (parallel.dp * parallel.ep):
        problem = f"dp_size * ep_size = {parallel.dp * parallel.ep} does not divide the global batch of {batch}"
        raise InputError(problem, field="parallel.dp_size")
    return parallel


def _traffic(estimate: Estimate) -> CollectiveTraffic:
    sent_tb = {name: size / TIB for name, size in estimate.traffic_bytes.by_collective.items()}
    pipeline_tb = sent_tb.pop("send_recv", 0.0)  # a stage receives as much as it sends
    return CollectiveTraffic(
        allreduce=sent_tb.pop("all_reduce", 0.0),
        all2all=sent_tb.pop("all_to_all", 0.0),
        allgather=sent_tb.pop("all_gather", 0.0),
        reducescatter=sent_tb.pop("reduce_scatter", 0.0),
        send=pipeline_tb,
        recv=pipeline_tb,
        other=sum(sent_tb.values()),
    )
