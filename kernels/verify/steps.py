"""Training steps of one rank, and what they measure."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any

import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from ..device import resolve_device, synchronize
from ..extra import torch
from ..profiler.records import device_fields
from .model import RankSpec, build_model
from .peers import LocalAllGather

# AdamW makes its moments at the end of the first step, so the second is the first to need all the memory.
WARM_UP_STEPS = 2
TIMED_STEPS = 3
MAX_MICRO_BATCHES = 3  # later ones repeat the last of these, in time and in memory
LISTED_KERNELS = 30


@dataclass
class RankResult:
    device: dict[str, Any]
    oom_in_step: int | None = None  # from 1; 0 is while building the model
    compute_time_s: float | None = None
    step_times_s: list[float] = field(default_factory=list)
    loss: float | None = None
    # The rest stays empty off CUDA.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    allocator_flushes: int = 0  # in the timed steps; each stalls the device
    busy_share: float | None = None  # of a step, in which some kernel ran: the rest waits for the host
    kernel_times_s: dict[str, float] = field(default_factory=dict)  # the longest, over the micro-batches that ran


def run_rank(
    spec: RankSpec, device: str = "auto", progress: Callable[[str, int, int], None] = lambda phase, done, total: None
) -> RankResult:
    target = resolve_device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target.index or 0)
    result = RankResult(device_fields(target))
    result.device["software"]["transformers"] = transformers.__version__
    torch.manual_seed(0)
    dist.init_process_group("fake", rank=0, world_size=spec.ranks, store=FakeStore())
    try:
        _measure(spec, target, result, progress)
    except torch.OutOfMemoryError:
        result.compute_time_s = None
    else:
        result.oom_in_step = None
    finally:
        dist.destroy_process_group()
    gc.collect()
    if target.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    return result


def _measure(
    spec: RankSpec, device: torch.device, result: RankResult, progress: Callable[[str, int, int], None]
) -> None:
    on_gpu, steps = device.type == "cuda", WARM_UP_STEPS + TIMED_STEPS
    result.oom_in_step = 0
    progress("building the model", 0, steps)
    all_gather = LocalAllGather(spec.shard_size, device)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        not_ours = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    model = build_model(spec, device, all_gather)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    micro_batches = min(spec.micro_batches, MAX_MICRO_BATCHES)
    shape = micro_batches, spec.micro_batch_size, spec.seq_len
    batches = torch.randint(getattr(model, "module", model).config.vocab_size, shape, device=device)

    def step() -> tuple[float, float]:
        """Its time, and that of the micro-batches that it left out."""
        ends = [_now(device)]
        for index, tokens in enumerate(batches):
            with model.no_sync() if spec.ddp and spec.ranks > 1 and index < micro_batches - 1 else nullcontext():
                loss = model(input_ids=tokens, labels=tokens).loss
                loss.backward()
            if spec.micro_batches > micro_batches and index > 0:
                ends.append(_now(device))
        optimizer.step()
        optimizer.zero_grad(set_to_none=not spec.ddp)
        elapsed_s = _now(device) - ends[0]
        result.loss = loss.item()
        return elapsed_s, (spec.micro_batches - micro_batches) * (ends[-1] - ends[-2]) if len(ends) > 1 else 0.0

    times_s, flushes = [], []
    for done in range(steps):
        progress("training steps", done, steps)
        result.oom_in_step = done + 1
        times_s.append(step())
        flushes.append(torch.cuda.memory_stats()["num_alloc_retries"] if on_gpu else 0)
    result.step_times_s = [sum(parts) for parts in times_s[WARM_UP_STEPS:]]
    result.compute_time_s = median(result.step_times_s)
    result.allocator_flushes = flushes[-1] - flushes[WARM_UP_STEPS - 1]
    if on_gpu:
        result.peak_allocated_bytes = torch.cuda.max_memory_allocated() - not_ours[0]
        result.peak_reserved_bytes = torch.cuda.max_memory_reserved() - not_ours[1]
        busy_s, result.kernel_times_s = _trace(step)
        if busy_s:
            result.busy_share = min(busy_s / median(ran_s for ran_s, _ in times_s[WARM_UP_STEPS:]), 1.0)


def _now(device: torch.device) -> float:
    synchronize(device)
    return perf_counter()


def _trace(step: Callable[[], Any]) -> tuple[float, dict[str, float]]:
    """One more step, traced: how long the device was busy, and with what. Both are empty where tracing is barred."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with warnings.catch_warnings(action="ignore"), profiler:
        step()
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = [it for it in profiler.profiler.kineto_results.events() if it.device_type().name == "CUDA"]
    by_name: Counter[str] = Counter()
    busy_ns = covered_ns = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        start_ns, end_ns = event.start_ns(), event.start_ns() + event.duration_ns()
        busy_ns += max(end_ns - max(start_ns, covered_ns), 0)
        covered_ns = max(covered_ns, end_ns)
        by_name[event.name()[:200]] += event.duration_ns()
    return busy_ns / 1e9, {name: time_ns / 1e9 for name, time_ns in by_name.most_common(LISTED_KERNELS)}
