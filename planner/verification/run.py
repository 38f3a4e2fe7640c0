"""Predicted against measured, for rank 0 of a stored plan."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ...models.base.errors import InputError, MeshplanError
from ...models.base.values import GIB
from ...models.catalogue.gpus import known_gpu
from ...models.catalogue.huggingface.writer import transformers_config
from ...models.frameworks.transformers import Transformers
from ...models.inputs.jobs import job_to_dict
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate
from ...models.layout.axes import axes_of
from ...storage.verifications import save_verification
from .. import api
from ..calibration.local_gpu import local_device, needs_extra, why_busy

if TYPE_CHECKING:
    from ...kernels.verify.steps import RankResult

HOST_BOUND_BELOW = 0.9  # of a step, in which the GPU was busy


def verify_plan(plan_id: int, db: api.Database, device: str, progress: api.Progress) -> dict[str, Any]:
    """Runs it, stores the report and returns it."""
    job, stored = api.load_plan(plan_id, db)
    spec = rank_spec(job, stored.plan)
    local = local_device(device, "verify")
    if local.type != "cuda":
        raise MeshplanError(
            f"verify needs a CUDA or ROCm GPU, and would run on {local.name} here. Run it on a GPU host."
        )
    notes = [f"{busy}, which may spoil both figures"] if (busy := why_busy(local)) else []
    planned, card = job.cluster.gpus[0], known_gpu(local.name)
    if card is None:
        notes.append(f"the prediction is for {planned.name}, and this is {local.name}: times may not compare")
    elif card.name not in (planned.name, planned.base):
        notes.append(f"the plan is for {planned.name}; the prediction here is for this GPU, {card.name}")
        job = job.model_copy(update={"cluster": job.cluster.model_copy(update={"gpus": (card,)})})
    if stored.stale:
        notes.append("the plan is stale; the prediction here is by today's cost table")
    predicted = api.estimate(job, db)
    report = {"plan_id": plan_id, **_report(job, predicted, _run(spec, device, progress), notes)}
    with api.opened(db, create=True) as store:
        return {"verification_id": save_verification(store, report), **report}


def rank_spec(job: Job, plan: Estimate) -> dict[str, Any]:
    """The fields of a `RankSpec`. Refuses, before torch is imported, what one rank of FSDP2 cannot show."""
    workload, layout = workload_of(job), plan.layout
    if not isinstance(workload.framework, Transformers):
        problem = f"verify runs transformers plans (FSDP2) only, and this is a {plan.framework} plan"
        raise InputError(problem, fix="Launch a few steps from `meshplan export`, and give them to `calibrate --runs`.")
    if not plan.launchable:
        raise InputError(f"the framework would refuse this plan: {'; '.join(plan.warnings)}")
    if plan.precision == "fp8" or workload.stack.style.fused_loss:
        setting = "train.precision: fp8" if plan.precision == "fp8" else "software.fused_loss: true"
        raise InputError(f"transformers' own model code has no `{setting}`", fix="Plan it without, and verify that.")
    return {
        "config": transformers_config(job.model),
        "seq_len": plan.seq_len,
        "ranks": layout.dp,
        "shard_size": layout.shard_size if layout.zero else 1,
        "micro_batch_size": layout.micro_batch_size,
        "micro_batches": axes_of(layout).micro_batches(plan.global_batch_size),
        "reshard": layout.zero == 3,
        "ddp": layout.zero == 0,
        "recompute": layout.recompute == "full",
        "precision": plan.precision,
        "fused_attention": job.software.attention == "flash",
        "compiled": job.software.compiled,
    }


def _run(spec: dict[str, Any], device: str, progress: api.Progress) -> "RankResult":
    with needs_extra("verify"):
        from ...kernels.verify.model import NoFusedAttention, RankSpec
        from ...kernels.verify.steps import run_rank
    try:
        return run_rank(RankSpec(**spec), device, progress)
    except NoFusedAttention as error:
        raise InputError(str(error), fix="Plan it with `software.attention: unfused`, and verify that.") from error
    except Exception as error:  # the model code is transformers', and may raise anything
        raise MeshplanError(f"the rank did not run: {type(error).__name__}: {str(error).strip()[:500]}") from error


def _report(job: Job, predicted: Estimate, result: "RankResult", notes: list[str]) -> dict[str, Any]:
    allocated_gib, reserved_gib = (
        None if size is None else size / GIB for size in (result.peak_allocated_bytes, result.peak_reserved_bytes)
    )
    oom, time_s = result.oom_in_step is not None, result.compute_time_s
    disturbances = []
    if result.allocator_flushes:
        disturbances.append("memory is so tight that the allocator had to flush its cache, which slows each step")
    if result.busy_share is not None and result.busy_share < HOST_BOUND_BELOW:
        disturbances.append(f"the GPU was busy for {result.busy_share:.0%} of a step, and waited for this host's CPU")
    measured = {"oom": oom, "compute_time_s": time_s, "peak_allocated_gib": allocated_gib}
    measured["peak_reserved_gib"] = reserved_gib
    return {
        "device": result.device["device"],
        "gpu": predicted.gpu,
        "cost_table_id": predicted.cost_table_id,
        "predicted_fits": predicted.fits,
        "oom": oom,
        "predicted_allocated_gib": predicted.peak_allocated_gib,
        "measured_allocated_gib": allocated_gib,
        "memory_error": predicted.peak_allocated_gib / allocated_gib - 1 if allocated_gib else None,
        "predicted_compute_time_s": predicted.compute_time_s,
        "measured_compute_time_s": time_s,
        "time_error": predicted.compute_time_s / time_s - 1 if time_s else None,
        "notes": notes + disturbances,
        "details": asdict(result),
        "run": {"job": job_to_dict(job), "measured": {key: it for key, it in measured.items() if it is not None}},
    }
