"""Launching a kernel on its tensors' device, with little time spent in Python."""

import functools
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret
NVIDIA = torch.version.cuda is not None and not INTERPRETED
WARP_SIZE = 64 if torch.version.hip else 32


class Config(NamedTuple):
    """A kernel's compile-time arguments, in the order of its signature, and how many warps run one program."""

    constants: tuple[Any, ...]
    num_warps: int


_compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def launch(
    kernel: Any, programs: int, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...], config: Config
) -> None:
    """Run `kernel(*tensors, *numbers, *config.constants)` as `programs` programs on the current stream.

    Triton's own launch takes several times as long as a small kernel runs. On NVIDIA it is used once for each
    specialization (dtypes, 16-byte alignment, integers that are 1, multiples of 16 or wide); later calls go
    straight to the compiled kernel.
    """
    first = tensors[0]
    if not (NVIDIA and first.is_cuda):
        _launch_through_triton(kernel, programs, tensors, numbers, config)
        return
    index = first.get_device()
    pointers = [tensor.data_ptr() for tensor in tensors]
    key = (
        id(kernel),
        index,
        config,
        *[tensor.dtype for tensor in tensors],
        *[pointer & 15 for pointer in pointers],
        *[type(n) is int and (n == 1, n & 15 == 0, -(2**31) <= n < 2**31) for n in numbers],
    )
    entry = _compiled.get(key)
    if entry is None or index != torch._C._cuda_getDevice():
        compiled = _launch_through_triton(kernel, programs, tensors, numbers, config)
        _compiled[key] = (compiled.run, compiled.function, compiled.packed_metadata)
        return
    run, function, metadata = entry
    stream = torch._C._cuda_getCurrentRawStream(index)
    run(programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *numbers, *config.constants)


def _launch_through_triton(
    kernel: Any, programs: int, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...], config: Config
) -> Any:
    arguments = (*tensors, *numbers, *config.constants)
    if INTERPRETED:
        return kernel[(programs,)](*arguments)
    device = tensors[0].device
    with torch.get_device_module(device).device(device):
        # The router's keys wrap around on purpose, which TRITON_DEBUG=1 would otherwise report.
        return kernel[(programs,)](*arguments, num_warps=config.num_warps, sanitize_overflow=False)


def cdiv(total: int, part: int) -> int:
    """As `triton.cdiv`, which takes a microsecond."""
    return -(-total // part)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def unit_column_stride(matrix: torch.Tensor) -> torch.Tensor:
    """The kernels take any stride between rows; a matrix with strided columns is copied."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """How many programs a persistent kernel needs to fill the device."""
    if device.type == "cpu":
        return 2
    return getattr(torch.get_device_module(device).get_device_properties(device), "multi_processor_count", 64)
