"""Replaying a function as CUDA graphs, one for each bucket of batch sizes. Only `GraphRunner` needs PyTorch."""

from __future__ import annotations

import bisect
import math
import numbers
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_WARM_UP_CALLS = 2
_TIMED_CALLS = 5


def bucket_slots(batches: Iterable[int], buckets: Iterable[int]) -> list[int]:
    """For each batch size, the smallest bucket that holds it."""
    sizes = _sorted_buckets(buckets)
    return [_slot(batch, sizes) for batch in batches]


def padding_waste(batches: Iterable[int], buckets: Iterable[int]) -> float:
    """The share of all replayed rows that are padding."""
    batches = list(batches)
    return _waste(sum(batches), sum(bucket_slots(batches, buckets)))


def first_profitable(capture_us: float, eager_us: float, replay_us: float) -> int | None:
    """The first replay count at which capturing and replaying has cost less than eager calls; None if never."""
    for name, value in (("capture_us", capture_us), ("eager_us", eager_us), ("replay_us", replay_us)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value}")
    # As decimals, so that 0.6 / (0.012 - 0.010) breaks even at exactly 300.
    capture, eager, replay = (Fraction(str(float(value))) for value in (capture_us, eager_us, replay_us))
    return capture // (eager - replay) + 1 if replay < eager else None


def _sorted_buckets(buckets: Iterable[int]) -> list[int]:
    sizes = list(buckets)
    if not sizes or not all(isinstance(size, numbers.Integral) and size > 0 for size in sizes):
        raise ValueError(f"buckets must be one or more positive integers, not {sizes}")
    return sorted(set(map(int, sizes)))


def _slot(batch: int, sizes: list[int]) -> int:
    if batch < 0:
        raise ValueError(f"a batch cannot have {batch} rows")
    if batch > sizes[-1]:
        raise ValueError(f"a batch of {batch} is past the largest bucket, {sizes[-1]}: add a bucket or split the batch")
    return sizes[bisect.bisect_left(sizes, batch)]


def _waste(rows: int, slots: int) -> float:
    return (slots - rows) / slots if slots else 0.0


@dataclass
class BucketReport:
    """One captured bucket. Times are wall times, taken at capture; a replay's includes copying in and out."""

    bucket: int
    capture_us: float
    eager_us: float
    replay_us: float
    replays: int = 0
    rows: int = 0

    @property
    def padding_waste(self) -> float:
        return _waste(self.rows, self.replays * self.bucket)

    @property
    def first_profitable(self) -> int | None:
        return first_profitable(self.capture_us, self.eager_us, self.replay_us)

    def __str__(self) -> str:
        count = self.first_profitable
        pay_off = "never pays off" if count is None else f"pays off at replay {count}"
        return f"bucket {self.bucket}: {self.replays} replays, {self.padding_waste:.0%} padding; capture {pay_off}"


@dataclass
class _Graph:
    """A captured call and its fixed buffers."""

    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    outputs: Any

    def run(self, inputs: tuple[torch.Tensor, ...], pad_value: float, copy: bool) -> Any:
        batch = inputs[0].shape[0]
        _fill(self.inputs, inputs, pad_value)
        self.replay()
        return _map_tensors(lambda output: output[:batch].clone() if copy else output[:batch], self.outputs)


class GraphRunner:
    """Calls `function(*tensors)` through CUDA graphs, without gradients.

    The first dim of every input and output is the batch. A call copies its inputs into the buffers of the smallest
    bucket that holds them, pads with `pad_value`, replays, and cuts the padding off the outputs. A bucket is captured
    on first use, which calls `function` several times: it must have no side effects, never wait for the device, and
    treat rows independently. It may return a tensor, or tuples, lists and dicts of them.
    """

    def __init__(self, function: Callable[..., Any], buckets: Iterable[int], *, pad_value: float = 0) -> None:
        self.function = function
        self.buckets = _sorted_buckets(buckets)
        self.pad_value = pad_value
        self._graphs: dict[int, _Graph] = {}
        self._reports: dict[int, BucketReport] = {}
        self._signature: list[tuple[Any, ...]] = []
        self._recorder: _Recorder | None = None

    def __call__(self, *inputs: torch.Tensor, copy: bool = True) -> Any:
        """The outputs for `inputs`. With `copy=False` they alias buffers that this runner's next replay overwrites."""
        from .extra import torch

        if not inputs or not all(isinstance(x, torch.Tensor) and x.dim() and len(x) == len(inputs[0]) for x in inputs):
            raise ValueError("the inputs must be one or more tensors whose first dims are equal")
        batch = inputs[0].shape[0]
        bucket = _slot(batch, self.buckets)
        signature = [(x.shape[1:], x.dtype, x.device) for x in inputs]
        if self._graphs and signature != self._signature:
            raise ValueError(f"only the batch size may change: captured for {self._signature}, called with {signature}")
        # Buffers made in inference mode could not be filled outside it.
        with torch.inference_mode(False), torch.no_grad():
            if bucket not in self._graphs:
                self._capture(bucket, inputs)
                self._signature = signature
            outputs = self._graphs[bucket].run(inputs, self.pad_value, copy)
        self._reports[bucket].replays += 1
        self._reports[bucket].rows += batch
        return outputs

    def report(self) -> list[BucketReport]:
        """Use and pay-off of each bucket captured so far."""
        return [self._reports[bucket] for bucket in sorted(self._reports)]

    @property
    def padding_waste(self) -> float:
        """The share of all rows replayed so far that were padding."""
        reports = self.report()
        return _waste(sum(each.rows for each in reports), sum(each.replays * each.bucket for each in reports))

    def _capture(self, bucket: int, inputs: tuple[torch.Tensor, ...]) -> None:
        recorder = self._recorder if self._graphs and self._recorder else _Recorder({x.device for x in inputs})
        buffers = [x.new_empty((bucket, *x.shape[1:])) for x in inputs]
        _fill(buffers, inputs, self.pad_value)

        def check_output(output: torch.Tensor) -> None:
            if output.shape[:1] != (bucket,):
                raise ValueError(f"an output's first dim must be the batch, {bucket}, but it is {list(output.shape)}")

        _map_tensors(check_output, self.function(*buffers))
        replay, outputs, capture_us = recorder.record(lambda: self.function(*buffers))
        graph = _Graph(replay, buffers, outputs)
        eager_us = recorder.time_us(lambda: self.function(*inputs))
        replay_us = recorder.time_us(lambda: graph.run(inputs, self.pad_value, copy=True))
        self._recorder, self._graphs[bucket] = recorder, graph
        self._reports[bucket] = BucketReport(bucket, capture_us, eager_us, replay_us)


class _Recorder:
    """Captures and times calls on one GPU. Its graphs share one memory pool, as only one replays at a time."""

    def __init__(self, devices: set[torch.device]) -> None:
        from .extra import torch

        self.device = next(iter(devices))
        if len(devices) > 1 or self.device.type != "cuda":
            raise ValueError(f"CUDA graphs need all inputs on one CUDA device, not on {sorted(map(str, devices))}")
        self.cuda = torch.cuda
        self.stream = torch.cuda.Stream(self.device)
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any, float]:
        """A function that replays `call`, the outputs that it writes, and the microseconds that capture took."""
        graph = self.cuda.CUDAGraph()
        self.cuda.synchronize(self.device)
        with self.cuda.device(self.device), self.cuda.stream(self.stream):
            for _ in range(_WARM_UP_CALLS):  # libraries set up their work space once for each stream
                call()
            self.stream.synchronize()
            start = time.perf_counter()
            graph.capture_begin(pool=self.pool)
            try:
                outputs = call()
            finally:
                graph.capture_end()
        return graph.replay, outputs, (time.perf_counter() - start) * 1e6

    def time_us(self, call: Callable[[], Any]) -> float:
        call()
        self.cuda.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(_TIMED_CALLS):
            call()
        self.cuda.synchronize(self.device)
        return (time.perf_counter() - start) * 1e6 / _TIMED_CALLS


def _fill(buffers: list[torch.Tensor], inputs: tuple[torch.Tensor, ...], pad_value: float) -> None:
    for buffer, rows in zip(buffers, inputs, strict=True):
        if rows.shape[0] == buffer.shape[0]:
            buffer.copy_(rows)
        else:
            buffer[: rows.shape[0]].copy_(rows)
            buffer[rows.shape[0] :].fill_(pad_value)


def _map_tensors(change: Callable[[torch.Tensor], Any], outputs: Any) -> Any:
    from torch import Tensor
    from torch.utils._pytree import tree_map_only

    return change(outputs) if isinstance(outputs, Tensor) else tree_map_only(Tensor, change, outputs)
