"""Tab 1: the whole model's needs, and the best schemes for each GPU type."""

from typing import NamedTuple

from fastapi import Request

from ....models.architecture.counts import parameter_counts
from ....models.base.arithmetic import ceil_div
from ....models.base.errors import InputError
from ....models.base.values import GIB, SECONDS_PER_HOUR, Frozen
from ....models.estimates.estimate import estimate_layout
from ....models.hardware.gpu import Gpu
from ....models.jobs.job import Job
from ....models.jobs.results import Estimate
from ...api import active_workload
from ..context import Context
from ..workers import search_call
from .layouts import Parallel, layout_of, micro_batch_notes, parallel_of
from .requests import DEFAULT_GPUS, Tab1Request, gpu_of, ignored_key_notes, job_of, model_of
from .schemes import BestSchemes, best_schemes
from .tab2 import TIB

DEFAULT_POD_SIZES = (128, 256, 512, 1024, 2048, 4096)
LARGEST_POD = 4096


class Degrees(Frozen):
    dp: int
    tp: int
    pp: int
    ep: int


class Roles(Frozen):
    """The worst stage's allocated memory, without the margin."""

    param: float
    master_param: float
    optimizer_state: float
    param_gradient: float
    activation: float
    input_gradient: float


class Scheme(Frozen):
    total_gpus: int
    parallel: Degrees
    zero_stage: int
    per_gpu_hbm_gb: float
    per_gpu_hbm_cap_gb: float
    hbm_util: float
    hbm_headroom_gb: float
    worst_stage: int
    role_breakdown_gb: Roles
    note: str
    step_time_s: float | None = None
    train_wall_hours: float | None = None
    train_gpu_hours: float | None = None


class GpuRow(Frozen):
    gpu_sku: str
    hbm_gb: float
    feasible_schemes: tuple[Scheme, ...]


class Tab1Response(Frozen):
    total_params_b: float
    active_params_b: float
    hbm_total_need_tb: float
    hbm_system_overhead_gb: float
    step_flops_eflops: float
    step_hbm_throughput_tb: float
    total_steps: int | None
    notes: tuple[str, ...]
    gpu_rows: tuple[GpuRow, ...]


class _Study(NamedTuple):
    gpus: dict[str, Gpu]  # by the name that the client used
    jobs: dict[str, Job]  # of the GPUs that have the precision
    on_one_gpu: Estimate
    pod_sizes: list[int]
    notes: list[str]


async def analyze_model(request: Tab1Request, context: Context, client: Request) -> Tab1Response:
    study = await context.compute(_study, request, context)
    found = await _search(request, study, context, client)
    notes = list(study.notes)
    for sku, best in found.items():
        if not best.proven:
            notes.append(f"{sku}: the time budget ran out, so a better scheme may exist.")
        if not best.estimates:
            limit = request.sim.train.tab1_max_hbm_util
            notes.append(f"{sku}: no layout of these pod sizes divides the batch and fits in {limit:.0%} of memory.")
    job = next(iter(study.jobs.values()))
    parameters, whole, steps = parameter_counts(job.model), study.on_one_gpu, job.train.total_steps
    schemes = {sku: tuple(_scheme(request, each, steps) for each in best.estimates) for sku, best in found.items()}
    rows = [
        GpuRow(gpu_sku=sku, hbm_gb=gpu.memory_gib, feasible_schemes=schemes.get(sku, ()))
        for sku, gpu in study.gpus.items()
    ]
    return Tab1Response(
        total_params_b=parameters.total / 1e9,
        active_params_b=parameters.active / 1e9,
        hbm_total_need_tb=whole.peak_allocated_gib * (1 + request.margin) * GIB / TIB,
        hbm_system_overhead_gb=whole.peak_allocated_gib * request.margin,
        step_flops_eflops=whole.model_flops / 1e18,
        step_hbm_throughput_tb=whole.hbm_bytes / TIB,
        total_steps=steps,
        notes=tuple(notes),
        gpu_rows=tuple(rows),
    )


def _study(request: Tab1Request, context: Context) -> _Study:
    train, notes = request.sim.train, ignored_key_notes(request)
    model = model_of(request, notes)
    gpus = {sku: gpu_of(sku, "gpu_skus") for sku in request.gpu_skus or DEFAULT_GPUS}
    jobs, refusals = {}, []
    for sku, gpu in gpus.items():
        try:
            jobs[sku] = job_of(request, model, gpu)
        except InputError as error:
            refusals.append(error)
            notes.append(f"{sku}: {error}")
    if not jobs:
        raise refusals[0]
    pod_sizes = sorted(set(train.tab1_pod_sizes or DEFAULT_POD_SIZES))
    if pod_sizes[-1] > LARGEST_POD:
        notes.append(f"Pod sizes over {LARGEST_POD:,} were left out.")
    workload = active_workload(next(iter(jobs.values())), context.store)
    on_one_gpu = estimate_layout(workload, layout_of(workload, train, Parallel(1, 1, 1, 1), zero=0))
    notes += micro_batch_notes(train, on_one_gpu.layout)
    return _Study(gpus, jobs, on_one_gpu, [size for size in pod_sizes if size <= LARGEST_POD], notes)


async def _search(request: Tab1Request, study: _Study, context: Context, client: Request) -> dict[str, BestSchemes]:
    train = request.sim.train
    turns = ceil_div(len(study.jobs), context.pool.workers)
    settings = train, study.pod_sizes, request.margin, train.tab1_sim_time_budget_s / turns
    calls = [search_call(best_schemes, job, context.store.location, *settings) for job in study.jobs.values()]
    return dict(zip(study.jobs, await context.in_workers(calls, client), strict=True))


def _scheme(request: Tab1Request, estimate: Estimate, steps: int | None) -> Scheme:
    train, layout = request.sim.train, estimate.layout
    worst, stage = max(enumerate(estimate.stages), key=lambda numbered: numbered[1].peak_allocated_gib)
    roles = {
        "param": stage.memory_gib["weights"],
        "master_param": stage.master_weights_gib,
        "optimizer_state": stage.memory_gib["optimizer"] - stage.master_weights_gib,
        "param_gradient": stage.memory_gib["gradients"],
        "input_gradient": stage.activation_gradients_gib,
    }
    used_gib = estimate.peak_allocated_gib * (1 + request.margin)
    times = {}
    if train.tab1_enable_timeline_rerank:
        step_time_s = estimate.step_time_s * (1 + request.margin)
        hours = steps and steps * step_time_s / SECONDS_PER_HOUR
        times = {
            "step_time_s": step_time_s,
            "train_wall_hours": hours,
            "train_gpu_hours": hours and hours * estimate.num_gpus,
        }
    return Scheme(
        total_gpus=estimate.num_gpus,
        parallel=Degrees(**parallel_of(layout)._asdict()),
        zero_stage=layout.zero,
        per_gpu_hbm_gb=used_gib,
        per_gpu_hbm_cap_gb=estimate.capacity_gib,
        hbm_util=used_gib / estimate.capacity_gib,
        hbm_headroom_gb=estimate.capacity_gib - used_gib,
        worst_stage=worst,
        # That API has no role for workspaces, so they count as activations.
        role_breakdown_gb=Roles(**roles, activation=stage.peak_allocated_gib - sum(roles.values())),
        note=" ".join(
            [f"ZeRO-{layout.zero}, micro-batch size {layout.micro_batch_size}.", *micro_batch_notes(train, layout)]
        ),
        **times,
    )
