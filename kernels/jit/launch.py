"""Launching a kernel on its tensors' device, with little time spent in Python."""

import functools
from typing import Any

import torch
import triton

from ..repeats import Launch, watched_launches

INTERPRETED = triton.knobs.runtime.interpret
NVIDIA = torch.version.cuda is not None and not INTERPRETED
WARP_SIZE = 64 if torch.version.hip else 32


class Plan:
    """A kernel with its compile-time arguments, in the order of its signature, and the warps that run one program.

    Triton's own launch takes several times as long as a small kernel runs. On NVIDIA a plan uses it once for each
    specialization (dtypes, 16-byte alignment, and integers that are 1, multiples of 16 or wide), then goes straight
    to the compiled kernel.
    """

    def __init__(self, kernel: Any, constants: tuple[Any, ...], num_warps: int, max_registers: int = 0) -> None:
        self.kernel, self.constants, self.num_warps, self.max_registers = kernel, constants, num_warps, max_registers
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def launch(self, programs: int, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...]) -> None:
        """Run `kernel(*tensors, *numbers, *constants)` as `programs` programs on the current stream."""
        if not (NVIDIA and tensors[0].is_cuda):
            self._launch_through_triton(programs, tensors, numbers)
            return
        index = tensors[0].get_device()
        traits: list[Any] = [index]
        pointers = []
        for tensor in tensors:
            pointers.append(pointer := tensor.data_ptr())
            traits += (tensor.dtype, pointer & 15)
        for n in numbers:
            if type(n) is int:
                traits += (n == 1, n & 15 == 0, -(2**31) <= n < 2**31)
        entry = self._compiled.get(key := tuple(traits))
        if entry is None or index != torch._C._cuda_getDevice():
            compiled = self._launch_through_triton(programs, tensors, numbers)
            # The kernel itself is kept too, as Triton unloads one that nobody holds.
            self._compiled.setdefault(key, (compiled.run, compiled.function, compiled.packed_metadata, compiled))
            return
        run, function, metadata, _ = entry
        rest = numbers + self.constants

        def launch_on(pointers: list[int]) -> None:
            stream = torch._C._cuda_getCurrentRawStream(index)
            run(programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *rest)

        launch_on(pointers)
        if (launches := watched_launches.get()) is not None:
            launches.append(Launch(pointers, launch_on))

    def _launch_through_triton(
        self, programs: int, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...]
    ) -> Any:
        arguments = (*tensors, *numbers, *self.constants)
        if INTERPRETED:
            return self.kernel[(programs,)](*arguments)
        device = tensors[0].device
        with torch.get_device_module(device).device(device):
            return self.kernel[(programs,)](*arguments, **self.compile_options())

    def compile_options(self) -> dict[str, Any]:
        # The router's keys wrap around on purpose, which TRITON_DEBUG=1 would otherwise report. Fused multiply-adds
        # stop being Triton's default with 3.10.
        options = {"num_warps": self.num_warps, "sanitize_overflow": False, "enable_fp_fusion": True}
        if self.kernel.arg_names[-1] == "EARLY_LAUNCH" and self.constants[-1]:
            options["launch_pdl"] = True
        if NVIDIA and self.max_registers:
            options["maxnreg"] = self.max_registers
        return options


_plans: dict[tuple[Any, ...], Plan] = {}


def plan(kernel: Any, constants: tuple[Any, ...], num_warps: int, max_registers: int = 0) -> Plan:
    """The one plan for these arguments."""
    key = (id(kernel), constants, num_warps, max_registers)  # a kernel's own hash takes a lock
    return _plans.get(key) or _plans.setdefault(key, Plan(kernel, constants, num_warps, max_registers))


@functools.cache
def launches_early(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch. A kernel asks for it by a last constant, EARLY_LAUNCH."""
    return NVIDIA and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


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
