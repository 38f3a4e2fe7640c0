"""The two requests, and what they mean in meshplan's terms."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ....models.architecture.model import Architecture
from ....models.base.errors import InputError
from ....models.base.limits import MAX_GLOBAL_BATCH_SIZE, MAX_GPUS, MAX_SEQ_LEN, MAX_TOTAL_TOKENS
from ....models.base.messages import located, shown
from ....models.catalogue import find_gpu, load_model
from ....models.hardware.gpu import Gpu
from ....models.inputs.jobs import load_job
from ....models.jobs.job import Job

DEFAULT_GPUS = ("A100 80G", "H100 80G", "H800 80G", "H20 96G", "Ascend 910C")
DEFAULT_MARGIN = 0.10
BILLIONS_BELOW = 1e8
PRECISION_KEYS = ("precision", "name", "dtype", "compute_dtype")

Count = Annotated[int, Field(ge=1, le=MAX_GPUS)]
Share = Annotated[float, Field(ge=0, le=1)]
Margin = Annotated[float, Field(ge=0, le=0.5)]


class Lenient(BaseModel):
    """Existing clients may send keys that mean nothing here. They get a note, not an error."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class SimTrain(Lenient):
    seq_len: Annotated[int, Field(ge=1, le=MAX_SEQ_LEN)]
    global_batch_size: Annotated[int, Field(ge=1, le=MAX_GLOBAL_BATCH_SIZE)]
    total_tokens: Annotated[float, Field(gt=0, le=MAX_TOTAL_TOKENS, description="Under 1e8: billions.")] | None = None
    num_micro_batches: Annotated[int, Field(ge=1, le=MAX_GLOBAL_BATCH_SIZE)] | None = None
    use_zero: bool = True
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    use_activation_checkpoint: bool = True
    ckpt_ratio: Share = 0.5
    system_overhead_ratio: Margin | None = None
    tab1_pod_sizes: Annotated[list[Count], Field(max_length=64)] | None = None
    tab1_optimize_objective: Literal["time", "gpu_hours", "balanced"] = "time"
    tab1_sim_time_budget_s: Annotated[float, Field(ge=0)] = 10.0
    tab1_enable_timeline_rerank: bool = True
    tab1_max_tp_ep_product: Annotated[int, Field(ge=1)] = 128
    tab1_min_hbm_util: Share = 0.70
    tab1_target_hbm_util: Share = 0.88
    tab1_max_hbm_util: Share = 0.93
    tab1_same_cards_preference: Literal["dp", "pp_ep", "balanced"] = "dp"
    # The search is exact, so these three have nothing to limit.
    tab1_beam_per_pod: int | None = None
    tab1_max_candidates_total: int | None = None
    tab1_sim_per_pod: int | None = None

    @property
    def zero(self) -> int:
        return self.zero_stage if self.use_zero else 0

    @property
    def tokens(self) -> int | None:
        if self.total_tokens is None:
            return None
        return max(round(self.total_tokens * (1e9 if self.total_tokens < BILLIONS_BELOW else 1)), 1)


class Sim(Lenient):
    model: dict[str, Any] | str
    train: SimTrain
    precision: dict[str, Any] | str | None = None


class AnalyzeRequest(Lenient):
    sim: Sim
    system_overhead_ratio: Margin | None = None

    @property
    def margin(self) -> float:
        ratios = self.system_overhead_ratio, self.sim.train.system_overhead_ratio
        return next((ratio for ratio in ratios if ratio is not None), DEFAULT_MARGIN)


class Tab1Request(AnalyzeRequest):
    gpu_skus: Annotated[list[str], Field(max_length=32)] | None = None


class GpuChoice(Lenient):
    num_gpus: Count | None = None
    gpu_sku: str


class ParallelSizes(Lenient):
    dp_size: Count = 1
    tp_size: Count = 1
    pp_size: Count = 1
    ep_size: Count = 1


class Tab2Request(AnalyzeRequest):
    gpu: GpuChoice
    parallel: ParallelSizes


def model_of(request: AnalyzeRequest, notes: list[str]) -> Architecture:
    with located(within="sim.model"):
        return load_model(request.sim.model, allow_files=False, infer_family=True, notes=notes)


def gpu_of(sku: str, field: str) -> Gpu:
    with located(within=field):
        return find_gpu(sku)


def job_of(request: AnalyzeRequest, model: Architecture, gpu: Gpu) -> Job:
    train = request.sim.train
    sizes = {"seq_len": train.seq_len, "global_batch_size": train.global_batch_size, "total_tokens": train.tokens}
    job = {
        "model": model,
        "cluster": {"gpu": gpu},
        "train": sizes | {"precision": _precision(request.sim)},
        "software": {"framework": "generic"},
    }
    try:
        return load_job(job, allow_files=False)
    except InputError as error:
        error.field = "sim.precision" if error.field == "train.precision" else f"sim.{error.field}"
        raise


def _precision(sim: Sim) -> Any:
    if not isinstance(sim.precision, dict):
        return sim.precision
    return next((sim.precision[key] for key in PRECISION_KEYS if key in sim.precision), None)


def ignored_key_notes(request: AnalyzeRequest) -> list[str]:
    precision = request.sim.precision
    keys = list(_extra_keys(request, ""))
    if isinstance(precision, dict):
        keys += [f"sim.precision.{key}" for key in precision if key not in PRECISION_KEYS]
    return [f"Ignored the unknown key {shown(key)}." for key in keys]


def _extra_keys(section: Lenient, prefix: str) -> Iterator[str]:
    yield from (prefix + key for key in section.model_extra or ())
    for name in type(section).model_fields:
        if isinstance(inner := getattr(section, name), Lenient):
            yield from _extra_keys(inner, f"{prefix}{name}.")
