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


def eager_us(function: Callable[..., Any], inputs: Inputs) -> float:
    """Wall time of a call with no graph, in a loop: the time of Python and the launch."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for arguments in [*inputs] * 8:
            function(*arguments)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / (8 * len(inputs)))
    return statistics.median(times)


def copy_us(n_bytes: int, clock: Callable[[Callable[..., Any], Inputs], float]) -> float:
    """The faster of an elementwise kernel and a memcpy that read and write `n_bytes` in all."""
    inputs = [(torch.randn(n_bytes // 8, device="cuda"),) for _ in range(rotation(n_bytes))]
    return min(clock(torch.neg, inputs), clock(torch.clone, inputs))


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
