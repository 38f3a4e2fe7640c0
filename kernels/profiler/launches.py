"""What the host pays to start a kernel: from Python, through Triton and from a CUDA graph, and to capture one."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from .. import norm
from ..device import synchronize
from ..extra import torch
from .records import Timed

LAUNCHES = 100  # few enough to fit the driver's queue, so that the host never waits for the device
SAMPLES = 15


def time_launches(device: torch.device) -> Iterator[Timed]:
    tiny = torch.randn(8, 128, device=device, dtype=torch.bfloat16)
    weight = tiny[0]

    def eager() -> None:
        for _ in range(LAUNCHES):
            torch.add(tiny, tiny)

    def through_triton() -> None:
        for _ in range(LAUNCHES):
            norm.rms_norm(tiny, weight)

    yield Timed("launch", "bf16", {"variant": "eager"}, _samples_s(device, eager, LAUNCHES))
    if device.type != "cuda":
        return
    yield Timed("launch", "bf16", {"variant": "triton"}, _samples_s(device, through_triton, LAUNCHES))
    stream = torch.cuda.Stream(device)

    def capture() -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            eager()
            graph.capture_end()
        return graph

    yield Timed("graph_capture", "bf16", {"kernels": LAUNCHES}, _samples_s(device, capture, 1))
    yield Timed("launch", "bf16", {"variant": "graph"}, _samples_s(device, capture().replay, LAUNCHES))


def _samples_s(device: torch.device, run: Callable[[], Any], count: int) -> list[float]:
    samples_s = []
    for _ in range(SAMPLES + 1):
        synchronize(device)
        started = perf_counter()
        result = run()
        synchronize(device)
        samples_s.append((perf_counter() - started) / count)
        del result  # outside the timed part
    return samples_s[1:]
