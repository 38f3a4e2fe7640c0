"""Training steps of one rank, and what they measure."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter
from typing import Any

from ..device import synchronize
from ..extra import torch
from .run import Progress, RankResult

# AdamW makes its moments at the end of the first step, so the second is the first to need all the memory.
WARM_UP_STEPS = 2
TIMED_STEPS = 3
STEPS = WARM_UP_STEPS + TIMED_STEPS
MAX_MICRO_BATCHES = 3  # those left out repeat the middle one, in time and in memory
LISTED_KERNELS = 30


class Measurement:
    """Fills `result`. Make it just before the model is built."""

    def __init__(self, result: RankResult, device: torch.device, micro_batches: int, progress: Progress) -> None:
        self.result, self.device, self.progress = result, device, progress
        self.left_out = max(micro_batches - MAX_MICRO_BATCHES, 0)
        self.starts_s: list[float] = []
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self.not_ours = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        result.oom_in_step = 0
        progress("building the model", 0, STEPS)

    def clocked(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if self.left_out:
                self.starts_s.append(_now(self.device))
            yield batch

    def train(self, step: Callable[[], torch.Tensor]) -> None:
        result, times_s, flushes = self.result, [], []
        if self.on_gpu:  # the estimate is of training, and so is the peak
            result.phase_peak_bytes["building"] = torch.cuda.max_memory_allocated() - self.not_ours[0]
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        for done in range(STEPS):
            self.progress("training steps", done, STEPS)
            result.oom_in_step = done + 1
            times_s.append(self._timed(step))
            flushes.append(torch.cuda.memory_stats()["num_alloc_retries"] if self.on_gpu else 0)
        result.step_times_s = [sum(parts) for parts in times_s[WARM_UP_STEPS:]]
        result.compute_time_s = median(result.step_times_s)
        result.allocator_flushes = flushes[-1] - flushes[WARM_UP_STEPS - 1]
        if self.on_gpu:
            result.peak_allocated_bytes = torch.cuda.max_memory_allocated() - self.not_ours[0]
            result.peak_reserved_bytes = torch.cuda.max_memory_reserved() - self.not_ours[1]
            result.phase_peak_bytes["between_steps"] = torch.cuda.memory_allocated() - self.not_ours[0]
            busy_s, result.kernel_times_s = _trace(lambda: self._timed(step))
            if busy_s:
                result.busy_share = min(busy_s / median(ran_s for ran_s, _ in times_s[WARM_UP_STEPS:]), 1.0)

    def _timed(self, step: Callable[[], torch.Tensor]) -> tuple[float, float]:
        """A step's time, and that of the micro-batches that it left out."""
        start_s = _now(self.device)
        loss = step().item()
        elapsed_s = _now(self.device) - start_s
        self.result.loss = loss if math.isfinite(loss) else None
        return elapsed_s, self.left_out and self.left_out * (self.starts_s[-1] - self.starts_s[-2])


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
