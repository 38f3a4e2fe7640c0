"""The single changes that a check tries, each with the keys that must follow it."""

from collections.abc import Iterator
from math import isqrt
from typing import Any, NamedTuple, get_args

from ...models.base.values import CudaGraphs, Dispatcher, Precision
from ...models.jobs.changes import Change, offload_change
from ...models.jobs.job import Job
from ...models.layout.savings import Offload
from ...models.layout.schedules import SCHEDULES
from ...models.layout.seating import idle_gpus_of
from ...models.workload.workload import Workload

MOST_TP = 8
RECOMPUTED_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of each chunk's layers
LORA_RANK = 16
_VALUES = {"tp_overlap": (True,), "cuda_graphs": get_args(CudaGraphs), "dispatcher": get_args(Dispatcher)}
_ON = {
    "tp_overlap": "overlap tp traffic",
    "dp_overlap": "overlap dp traffic",
    "ep_overlap": "overlap ep traffic",
    "fused_loss": "fuse the loss",
}

_LOWER_PRECISION: dict[Precision, Precision] = {"fp32": "bf16", "bf16": "fp8"}


class Move(NamedTuple):
    lever: str  # two moves of one lever are alternatives
    summary: str
    keys: Change


def pinned(job: Job, axis: str, default: Any = 1) -> Any:
    return next(iter(getattr(job.layout, axis)), default)


def gpu_count(job: Job) -> int:
    """Those with a rank."""
    if not job.cluster.num_gpus:
        return int(pinned(job, "dp")) * _model_gpus(job)
    held, pins = job.cluster.num_gpus[0], job.layout
    return held - idle_gpus_of(job.cluster.gpus[0], held, pins.gpus_per_rack, pins.idle_gpus)


def ordinary_moves(job: Job, workload: Workload) -> Iterator[Move]:
    """They keep the GPUs, the batch and the numerics. Launch rules weed out what the framework lacks."""
    yield from _micro_batches(job)
    yield from _recompute(job, workload)
    yield from _degrees(job, workload)
    yield from _pipeline(job, workload)
    yield from _sharding(job, workload)
    yield from _switches(job, workload)


def numeric_moves(job: Job, workload: Workload) -> Iterator[Move]:
    train, replicas = job.train, _data_parallel(job) * pinned(job, "micro_batch_size")
    if train.optimizer_state_dtype == "fp32":
        for dtype in ("bf16", "int8"):
            yield Move("state", f"{dtype} optimizer state", {"train.optimizer_state_dtype": dtype})
    if train.precision == "bf16" and train.gradient_dtype != "bf16":
        yield Move("gradients", "bf16 gradients", {"train.gradient_dtype": "bf16"})
    if (lower := _LOWER_PRECISION.get(train.precision)) and workload.gpu.peak_tflops(lower):
        yield Move("precision", f"train in {lower}", {"train.precision": lower})
    whole = replicas * (pinned(job, "pp") if pinned(job, "vpp") > 1 else 1)
    if train.global_batch_size % whole:
        batch = whole * max(round(train.global_batch_size / whole), 1)
        yield Move("batch", f"a global batch of {batch:,}", {"train.global_batch_size": batch})


def last_resorts(job: Job) -> Iterator[Move]:
    for count in (gpu_count(job) << doublings for doublings in (1, 2, 3)):
        yield Move("gpus", f"{count:,} GPUs", {"cluster.num_gpus": count})
    if not job.train.lora:
        yield Move("lora", f"LoRA of rank {LORA_RANK}", {"train.lora.rank": LORA_RANK})


def completed(job: Job, workload: Workload, keys: Change) -> Change:
    """With a new value for each of the job's pins that the keys would leave wrong."""
    pins, change = job.layout, dict(keys)

    def new(axis: str) -> Any:
        return change.get(f"layout.{axis}", pinned(job, axis))

    def follow(axis: str, value: Any) -> None:
        if getattr(pins, axis) not in ((), None, (value,)):
            change.setdefault(f"layout.{axis}", value)

    if new("pp") == 1:
        follow("vpp", 1)
    if new("vpp") != pinned(job, "vpp") or new("pp") == 1:
        follow("schedule", "interleaved" if new("vpp") > 1 else "1f1b")
    if (new("pp"), new("vpp")) != (pinned(job, "pp"), pinned(job, "vpp")):
        follow("stage_layers", [])
        follow("recompute_layers", [])
    if "layout.recompute" in keys:
        follow("recompute_layers", [])
        follow("recompute_modules", [])
    if (new("tp") > 1) != (pinned(job, "tp") > 1):
        follow("sequence_parallel", new("tp") > 1 and workload.framework.has_sequence_parallel)
    dp = max(change.get("cluster.num_gpus", gpu_count(job)) // (new("tp") * new("pp") * new("cp")), 1)
    follow("dp", dp)
    shard_size = pinned(job, "shard_size")
    if shard_size == _data_parallel(job) * pinned(job, "cp") or dp * new("cp") % shard_size:
        follow("shard_size", dp * new("cp"))
    if (flushed := pins.pipeline_micro_batches) and "layout.micro_batch_size" in keys:  # as many sequences as before
        follow("pipeline_micro_batches", max(flushed * pinned(job, "micro_batch_size") // new("micro_batch_size"), 1))
    return change


def _model_gpus(job: Job) -> int:
    return int(pinned(job, "tp") * pinned(job, "pp") * pinned(job, "cp"))


def _data_parallel(job: Job) -> int:
    return max(gpu_count(job) // _model_gpus(job), 1)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _around(values: list[int], own: int, below: int, above: int) -> list[int]:
    return [each for each in values if each < own][-below:] + [each for each in values if each > own][:above]


def _micro_batches(job: Job) -> Iterator[Move]:
    own, sizes = pinned(job, "micro_batch_size"), _divisors(max(job.train.global_batch_size // _data_parallel(job), 1))
    for size in sorted({1, *_around(sizes, own, 3, 3)} - {own}):
        yield Move("micro_batch", f"micro-batch {size}", {"layout.micro_batch_size": size})


def _recompute(job: Job, workload: Workload) -> Iterator[Move]:
    pins, pp, vpp = job.layout, pinned(job, "pp"), pinned(job, "vpp")
    for mode in workload.framework.recompute_modes:
        if mode != pinned(job, "recompute", "none") or any(pins.recompute_layers or ()):
            summary = "no recompute" if mode == "none" else f"{mode} recompute"
            yield Move("recompute", summary, {"layout.recompute": mode})
    chunk = job.model.num_layers // (pp * vpp)
    for count in sorted({round(share * chunk) for share in RECOMPUTED_SHARES} - {0, chunk}):
        keys = {"layout.recompute": "none", "layout.recompute_layers": [count * vpp] * pp}
        yield Move("recompute", f"recompute {count * vpp} layers{' a stage' * (pp > 1)}", keys)


def _degrees(job: Job, workload: Workload) -> Iterator[Move]:
    count, experts = gpu_count(job), job.model.experts
    plain = [each for each in _divisors(count) if each.bit_count() == 1]
    choices = {
        "tp": [each for each in plain if each <= min(MOST_TP, workload.gpu.gpus_per_node)],
        "cp": plain,
        "pp": [each for each in _divisors(count) if each in plain or job.model.num_layers % each == 0],
        "ep": [each for each in _divisors(count) if experts and experts.count % each == 0] or [1],
        "etp": [1],
    }
    for axis, values in choices.items():
        for value in _around(values, pinned(job, axis), 2, 3):
            kind = _usual_cp_kind(job, workload) if axis == "cp" and value > 1 else {}
            yield Move(axis, f"{axis} {value}", {f"layout.{axis}": value, **kind})
    if pinned(job, "dp", _data_parallel(job)) != _data_parallel(job):
        yield Move("dp", f"dp {_data_parallel(job)}", {"layout.dp": _data_parallel(job)})
    if spare := count % _model_gpus(job):
        usable = max(count - spare, _model_gpus(job))
        yield Move("gpus", f"{usable:,} GPUs", {"cluster.num_gpus": usable})
    if pinned(job, "tp") > 1:
        on = not pinned(job, "sequence_parallel", workload.framework.has_sequence_parallel)
        yield Move("sequence", f"{'' if on else 'no '}sequence parallelism", {"layout.sequence_parallel": on})


def _usual_cp_kind(job: Job, workload: Workload) -> Change:
    """Left unsaid, it is priced with the buffers of any kind that the run may have used."""
    if workload.stack.cp_kind:
        return {}
    rivals = workload.framework.menu(job, workload.stack, workload.gpu).rivals
    return next(({"software.cp_kind": first.keys["cp_kind"]} for first, *_ in rivals if "cp_kind" in first.keys), {})


def _pipeline(job: Job, workload: Workload) -> Iterator[Move]:
    pins, pp = job.layout, pinned(job, "pp")
    own = pinned(job, "schedule", "interleaved" if pinned(job, "vpp") > 1 else "1f1b"), pinned(job, "vpp")
    whole = [each for each in _divisors(max(job.model.num_layers // pp, 1)) if each > 1]
    for name in workload.framework.schedules if pp > 1 else ("1f1b",):
        for vpp in [fixed] if (fixed := SCHEDULES[name].vpp) else _around(whole, own[1], 2, 2) or [2]:
            if (name, vpp) != own:
                summary = f"the {name} schedule" if fixed else f"{vpp} chunks a stage"
                yield Move("schedule", summary, {"layout.schedule": name, "layout.vpp": vpp})
    if pins.stage_layers:
        yield Move("split", "an even split", {"layout.stage_layers": []})
    step = job.train.global_batch_size // (_data_parallel(job) * pinned(job, "micro_batch_size"))
    if (pins.pipeline_micro_batches or step) < step:
        yield Move("micro_batch", "flush the pipeline once a step", {"layout.pipeline_micro_batches": step})


def _sharding(job: Job, workload: Workload) -> Iterator[Move]:
    own, whole = pinned(job, "zero", workload.framework.default_zero), _data_parallel(job) * pinned(job, "cp")
    for stage in workload.framework.zero_stages:
        if stage != own:
            yield Move("zero", f"ZeRO {stage}", {"layout.zero": stage})
    in_node = max(workload.gpu.gpus_per_node // pinned(job, "tp"), 1)
    for size in {whole, in_node if own == 3 and 1 < in_node < whole else whole} - {pinned(job, "shard_size", whole)}:
        yield Move("shard", f"shard over {size:,} ranks", {"layout.shard_size": size})


def _switches(job: Job, workload: Workload) -> Iterator[Move]:
    """Those of the framework's menu, which knows what the job's release has, and the overlaps that a search assumes."""
    menu = workload.framework.menu(job, workload.stack, workload.gpu)
    options = [option.keys for options in (*menu.rivals, *menu.ladders) for option in options if option.keys]
    options += [{key: value} for key in menu.per_layout for value in _VALUES[key]]
    options += [{"tp_overlap": True}, {"dp_overlap": True}, {"fused_loss": True}]
    for key, value in dict.fromkeys(pair for keys in options for pair in keys.items()):
        if isinstance(value, Offload):
            parts = " and ".join(part for part, share in value if share)
            yield Move(f"offload {parts}", f"offload the {parts}", offload_change(value))
        elif key == "recompute_modules":
            keys = {"layout.recompute": "selective", "layout.recompute_modules": list(value)}
            yield Move("recompute", f"recompute {', '.join(value)}", keys)
        elif value != getattr(job.switched_software, key):
            summary = f"{'' if value else 'do not '}{_ON[key]}" if key in _ON else f"{key} {value}"
            section = "software" if getattr(job.layout, key) is None else "layout"
            yield Move(key, summary, {f"{section}.{key}": value})
    if job.layout.offload not in (None, Offload()):
        yield Move("offload", "no offload", dict.fromkeys(offload_change(job.layout.offload or Offload()), 0.0))
    if job.software.attention != "flash":
        yield Move("attention", "fused attention", {"software.attention": "flash"})
    if not job.software.compiled:
        yield Move("compiled", "compile the model", {"software.compiled": True})
