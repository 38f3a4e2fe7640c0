"""Three clocks, and a pool that compiles in parallel but times one case at a time."""

import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

Inputs = Sequence[tuple[Any, ...]]
Case = Callable[[], Callable[[], dict[str, Any]]]  # compiles and checks, then returns what times

_FLUSH_BYTES = 256 * 2**20
_HEAD_START_CYCLES = 6_000_000


def rotation(n_bytes: int) -> int:
    """How many sets of inputs to take in turn, so that none is still in L2 when it comes round again."""
    return min(32, max(2, 2 * _FLUSH_BYTES // n_bytes))


def _events_us(work: Callable[[], Any], before: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times[1:])


def graph_us(function: Callable[..., Any], inputs: Inputs) -> float:
    """Device time of a call, from a CUDA graph with one call for each set of inputs, replayed on a cold L2."""
    function(*inputs[0])
    graph, flush = torch.cuda.CUDAGraph(), torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        outputs = [function(*arguments) for arguments in inputs]  # kept, so that each call writes new memory
        graph.capture_end()
    return _events_us(graph.replay, flush.sum, repeats=15) / len(outputs)


def queued_us(function: Callable[..., Any], inputs: Inputs) -> float:
    """Device time of a long call. The GPU first spins for some milliseconds, so that Python stays ahead of it."""

    def work() -> None:
        for arguments in inputs:
            function(*arguments)

    return _events_us(work, lambda: torch.cuda._sleep(_HEAD_START_CYCLES), repeats=7) / len(inputs)


def eager_us(functions: dict[str, Callable[..., Any]], inputs: Inputs) -> dict[str, float]:
    """Wall time of a call with no graph, in a loop. The functions take turns, as the host's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(31):
        for name, function in functions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for arguments in [*inputs] * 4:
                function(*arguments)
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / (4 * len(inputs)))
    return {name: statistics.median(samples) for name, samples in times.items()}


def copy_us(n_bytes: int, clock: Callable[[Callable[..., Any], Inputs], float]) -> float:
    """The time to read and write `n_bytes` in all: by an elementwise kernel or, outside graphs, a faster memcpy.

    Once a process has replayed a graph with a memcpy in it, kernels in its later graphs were seen to take 0.4 us more.
    """
    inputs = [(torch.randn(n_bytes // 8, device="cuda"),) for _ in range(rotation(n_bytes))]
    return min(clock(copy, inputs) for copy in ([torch.neg] if clock is graph_us else [torch.neg, torch.clone]))


def run_cases(cases: Sequence[Case], jobs: int) -> list[dict[str, Any]]:
    """Each case's result, in order. A case that fails gives {"error": ...}. Call it before CUDA is in use."""
    context = multiprocessing.get_context("fork")
    jobs = min(jobs, len(cases))
    next_case, compiled, gpu, results = context.Value("i", 0), context.Barrier(jobs), context.Lock(), context.Manager()
    rows = results.dict()

    def attempt(index: int, step: Callable[[], Any]) -> Any:
        try:
            outcome = step()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except Exception:
            rows[index] = {"error": traceback.format_exc()}
            return None
        return outcome

    def work() -> None:
        timers = {}
        while True:
            with next_case.get_lock():
                index, next_case.value = next_case.value, next_case.value + 1
            if index >= len(cases):
                break
            timers[index] = attempt(index, cases[index])
            print(f"compiled case {index + 1} of {len(cases)}", file=sys.stderr, flush=True)
        compiled.wait()
        with gpu:
            for index, timer in timers.items():
                if timer and (row := attempt(index, timer)):
                    rows[index] = row
        compiled.wait()  # a process that ends disturbs the one being timed
        sys.stdout.flush()
        os._exit(0)

    workers = [context.Process(target=work) for _ in range(jobs)]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        if any(worker.exitcode for worker in workers):
            compiled.abort()
        time.sleep(0.1)
    return [rows.get(index, {"error": "a worker process died"}) for index in range(len(cases))]
