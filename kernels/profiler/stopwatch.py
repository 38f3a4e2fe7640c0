"""Device time of a case, under the conditions of a training step.

A GPU that multiplies matrices for more than a moment meets its power limit and lowers its clock, so a kernel timed
alone is too fast. Here every sample follows a few milliseconds of large GEMMs, the ballast. That holds the card at
its limit, empties the cache, and lets the host queue the timed calls ahead, so Python's time stays out of them.
"""

from collections.abc import Callable
from math import ceil
from time import perf_counter
from typing import Any

from ..device import synchronize
from ..extra import torch
from .cases import Case, Inputs

BALLAST_S = 0.0025
HEAT_S = 0.6  # of ballast, after a pause
SAMPLE_S = 0.002
MAX_CALLS = 16  # in one sample
MAX_SAMPLE_BYTES = 2**30  # of inputs: far more than any cache holds
GPU_INPUT_ELEMENTS = 2**31
HOST_INPUT_ELEMENTS = 2**22

Reading = Callable[[], float]  # seconds a call; to be read once the device has finished


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        elements = HOST_INPUT_ELEMENTS
        if self.on_gpu:
            elements = min(GPU_INPUT_ELEMENTS, torch.cuda.mem_get_info(device)[0] // 32)
        self.inputs = Inputs(device, elements)
        if self.on_gpu:
            self._ballast = self.inputs.take("bf16", 4096, 8192), self.inputs.take("bf16", 4096, 8192).T
            self._ballast_product = torch.mm(*self._ballast)
            reading = self._time([lambda: torch.mm(*self._ballast, out=self._ballast_product)] * 16)
            synchronize(device)
            self._ballast_call_s = reading()

    def check(self, case: Case) -> int:
        """Runs the case against its reference, and returns how many calls make one sample."""
        taken = self.inputs.bytes_taken
        call = case.prepare(self.inputs)
        input_bytes = self.inputs.bytes_taken - taken
        call.check(call.run())
        call = case.prepare(self.inputs)
        ballast_s = BALLAST_S * case.ballasts
        self.load(ballast_s / 4)
        started = perf_counter()
        reading = self._time([call.run])
        host_s = perf_counter() - started
        synchronize(self.device)
        calls = min(MAX_CALLS, SAMPLE_S / max(reading(), 1e-9), ballast_s / 2 / host_s, MAX_SAMPLE_BYTES / input_bytes)
        return max(int(calls), 1)

    def sample(self, case: Case, calls: int) -> Reading:
        runs = [case.prepare(self.inputs).run for _ in range(calls)]
        self.load(BALLAST_S * case.ballasts)
        return self._time(runs)

    def load(self, duration_s: float) -> None:
        """Queues ballast."""
        if self.on_gpu:
            for _ in range(ceil(duration_s / self._ballast_call_s)):
                torch.mm(*self._ballast, out=self._ballast_product)

    def _time(self, runs: list[Callable[[], Any]]) -> Reading:
        count = len(runs)
        # Results are held to the end: one that reused the last one's memory would be written to the cache alone.
        results = []
        if self.on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            results += [run() for run in runs]
            end.record()
            return lambda: start.elapsed_time(end) / 1e3 / count
        synchronize(self.device)
        started = perf_counter()
        results += [run() for run in runs]
        synchronize(self.device)
        elapsed_s = perf_counter() - started
        return lambda: elapsed_s / count
