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
from torch._inductor.utils import clear_caches

Inputs = Sequence[tuple[Any, ...]]
Run = tuple[Callable[..., Any], Inputs]
Case = Callable[[], Callable[[], dict[str, Any]]]  # compiles and checks, then returns what times

_FLUSH_BYTES = 256 * 2**20
_EAGER_CALLS = 128
_HEAD_START_CYCLES = 6_000_000


def rotation(n_bytes: int) -> int:
    """How many sets of inputs to take in turn, so that none is still in L2 when it comes round again."""
    return min(32, max(2, 2 * _FLUSH_BYTES // n_bytes))


def _events_us(works: Sequence[Callable[[], Any]], before: Callable[[], Any], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in works]
    for _ in range(repeats):
        for work, samples in zip(works, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            work()  # so that it does not pay for what the one before it left in the TLB
            before()
            start.record()
            work()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000)
    return [statistics.median(samples) for samples in times]


def graph_us(runs: dict[str, Run]) -> dict[str, float]:
    """Device time of a call, from a CUDA graph with one call for each set of inputs, replayed on a cold L2.

    All graphs are captured first and then take turns: a process's later graphs were seen to take 0.4 us more a kernel.
    """
    graphs, outputs = [], []
    stream, flush = torch.cuda.Stream(), torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    for function, inputs in runs.values():
        function(*inputs[0])
        torch.cuda.synchronize()
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.stream(stream):
            graph.capture_begin()
            outputs.append([function(*arguments) for arguments in inputs])  # kept, so that each call writes new memory
            graph.capture_end()
    times = _events_us([graph.replay for graph in graphs], flush.sum, repeats=15)
    return {name: time_us / len(calls) for name, time_us, calls in zip(runs, times, outputs, strict=True)}


def queued_us(function: Callable[..., Any], inputs: Inputs) -> float:
    """Device time of a long call. The GPU first spins for some milliseconds, so that Python stays ahead of it."""

    def work() -> None:
        for arguments in inputs:
            function(*arguments)

    return _events_us([work], lambda: torch.cuda._sleep(_HEAD_START_CYCLES), repeats=7)[0] / len(inputs)


def eager_us(functions: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Wall time of a call with no graph, in a loop. The functions take turns, as the host's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(101):
        for name, function in functions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_EAGER_CALLS):
                function()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / _EAGER_CALLS)
    return {name: statistics.median(samples) for name, samples in times.items()}


def copy_inputs(n_bytes: int) -> Inputs:
    """Inputs on which an elementwise kernel reads and writes `n_bytes` in all."""
    return [(torch.randn(n_bytes // 8, device="cuda"),) for _ in range(rotation(n_bytes))]


def copy_us(n_bytes: int) -> float:
    """The time of a long copy, by an elementwise kernel or a memcpy, whichever is faster."""
    inputs = copy_inputs(n_bytes)
    return min(queued_us(copy, inputs) for copy in (torch.neg, torch.clone))


def run_cases(cases: Sequence[Case], jobs: int) -> list[dict[str, Any]]:
    """Each case's result, in order. A case that fails gives {"error": ...}. Call it before CUDA is in use.

    A case is prepared twice: among the others, to fill the compilers' caches on disk, and then alone on the GPU, as
    torch.compile chooses its block sizes by timing them.
    """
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
        taken = []
        while True:
            with next_case.get_lock():
                index, next_case.value = next_case.value, next_case.value + 1
            if index >= len(cases):
                break
            if attempt(index, cases[index]):
                taken.append(index)
            print(f"compiled case {index + 1} of {len(cases)}", file=sys.stderr, flush=True)
        compiled.wait()
        with gpu:
            for index in taken:
                torch.compiler.reset()
                clear_caches()
                if (timer := attempt(index, cases[index])) and (row := attempt(index, timer)):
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
