"""A case: one kernel at one shape, with the check that it must pass before its time counts."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ..extra import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
TOLERANCE = 0.02  # of the norm; rounding to bf16 alone costs about 0.003
ALIGNMENT = 512  # elements, so that a view is as well aligned as a new tensor


class WrongResult(RuntimeError):
    """A kernel disagrees with its reference."""


class Inputs:
    """Random tensors as views that move on through one large buffer: they cost nothing, and are never in cache.

    Zeros would do for a memory-bound kernel, but a matmul on zeros draws less power and so runs faster.
    """

    def __init__(self, device: torch.device, elements: int) -> None:
        self.device = device
        self.bytes_taken = 0
        self._elements = elements
        self._buffers: dict[str, torch.Tensor] = {}
        self._offset = 0

    def take(self, dtype: str, *shape: int) -> torch.Tensor:
        """Not to be written to."""
        size = prod(shape)
        self.bytes_taken += size * DTYPES[dtype].itemsize
        if size > self._elements:
            return self._random(dtype, size).view(shape)
        if dtype not in self._buffers:
            self._buffers[dtype] = self._random(dtype, self._elements)
        start = self._offset if self._offset + size <= self._elements else 0
        self._offset = start + -(-size // ALIGNMENT) * ALIGNMENT
        return self._buffers[dtype][start : start + size].view(shape)

    def _random(self, dtype: str, size: int) -> torch.Tensor:
        drawn = torch.randn(size, device=self.device, dtype=DTYPES["bf16" if dtype == "fp8" else dtype])
        return drawn.to(DTYPES[dtype])


class Call(NamedTuple):
    """Good for one use: only `run` is timed, and `check` takes what it returned."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    shape: dict[str, Any]
    prepare: Callable[[Inputs], Call]
    ballasts: int = 1  # before each sample: the host must queue a call within their time

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} " + " ".join(f"{key}={value}" for key, value in self.shape.items())


def require_close(result: torch.Tensor, reference: torch.Tensor, what: str = "the result") -> None:
    """Raises WrongResult unless the two agree. NaN never does."""
    if result.shape != reference.shape:
        raise WrongResult(f"{what} has shape {tuple(result.shape)}, its reference {tuple(reference.shape)}")
    reference = reference.detach().float()
    error = float((result.detach().float() - reference).norm() / reference.norm().clamp_min(1e-30))
    if not error <= TOLERANCE:
        raise WrongResult(f"{what} is {error:.1%} off its reference")
