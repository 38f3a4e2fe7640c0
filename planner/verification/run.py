"""Predicted against measured, for rank 0 of a stored plan."""

import re
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...kernels.verify.run import RankFailed, RankResult, run_rank
from ...models.base.errors import InputError, MeshplanError
from ...models.base.values import GIB
from ...models.catalogue.gpus import known_gpu
from ...models.frameworks.transformers import Transformers
from ...models.inputs.jobs import job_to_dict
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate
from ...models.workload.workload import features_of
from ...storage.verifications import save_verification
from .. import api
from ..calibration.local_gpu import local_device, why_busy
from ..exports.folder import save_folder
from ..exports.hugging_face import DISTRIBUTIONS
from ..exports.run import launch_folder

VERIFY_EXTRA = ("transformers", "accelerate")
HOST_BOUND_BELOW = 0.9  # of a step, in which the GPU was busy


def verify_plan(plan_id: int, db: api.Database, device: str, progress: api.Progress) -> dict[str, Any]:
    """Runs it, stores the report and returns it."""
    job, stored = api.load_plan(plan_id, db)
    files = rank_files(job, stored.plan)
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
    report = {"plan_id": plan_id, **_report(job, predicted, _run(files, device, progress), notes)}
    with api.opened(db, create=True) as store:
        return {"verification_id": save_verification(store, report), **report}


def rank_files(job: Job, plan: Estimate) -> dict[str, str]:
    """The plan's launch folder. Refuses, before torch is imported, what one rank cannot show."""
    workload = workload_of(job)
    if not isinstance(workload.framework, Transformers):
        problem = f"verify runs transformers and deepspeed plans only, and this is a {plan.framework} plan"
        raise InputError(problem, fix="Launch a few steps from `meshplan export`, and give them to `calibrate --runs`.")
    if features_of(workload, plan.layout).dispatcher != "alltoall" and plan.layout.ep > 1:
        raise InputError("DeepEP needs its peers", field="software.dispatcher", fix="Verify it with alltoall.")
    return launch_folder(workload, plan.layout, None).files


def _run(files: dict[str, str], device: str, progress: api.Progress) -> RankResult:
    with TemporaryDirectory(prefix="meshplan-verify-") as folder:
        save_folder(files, Path(folder))
        try:
            return run_rank(Path(folder), device, progress)
        except RankFailed as error:
            if missing := re.search(r"No module named '(\w+)", str(error)):
                package = (
                    "'meshplan[verify]'" if missing[1] in VERIFY_EXTRA else DISTRIBUTIONS.get(missing[1], missing[1])
                )
                raise MeshplanError(f"this plan's export needs {missing[1]}: pip install {package}") from error
            raise MeshplanError(f"the rank did not run: {str(error)[:500]}") from error


def _report(job: Job, predicted: Estimate, result: RankResult, notes: list[str]) -> dict[str, Any]:
    allocated_gib, reserved_gib = (
        None if size is None else size / GIB for size in (result.peak_allocated_bytes, result.peak_reserved_bytes)
    )
    oom, time_s = result.oom_in_step is not None, result.compute_time_s
    disturbances = []
    if result.allocator_flushes:
        disturbances.append("memory is so tight that the allocator had to flush its cache, which slows each step")
    if result.busy_share is not None and result.busy_share < HOST_BOUND_BELOW:
        disturbances.append(f"the GPU was busy for {result.busy_share:.0%} of a step, and waited for this host's CPU")
    if result.loss is None and not oom:
        disturbances.append("the loss was not finite, and such values multiply faster than real ones")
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
