"""Choosing a device, and asking it about autocast and memory."""

from __future__ import annotations

import os
import platform
import threading
import warnings
from dataclasses import dataclass
from typing import Self

from .extra import torch

_AMP_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class DeviceError(ValueError):
    """The device that was asked for is not on this machine."""


def available_backends() -> list[str]:
    """The device types that work here, best first. ROCm goes by "cuda", as in PyTorch."""
    backends = [name for name in ("cuda", "mps") if torch.get_device_module(name).is_available()]
    backends.append("cpu")
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type not in backends:
        backends.append(other.type)
    return backends


def available_devices() -> list[str]:
    """Every device on this machine, by a name that `resolve_device` takes."""
    names: list[str] = []
    for backend in available_backends():
        if backend in ("cpu", "mps"):
            names.append(backend)
        else:
            names += [f"{backend}:{index}" for index in range(torch.get_device_module(backend).device_count())]
    return names


def resolve_device(requested: str | torch.device = "auto") -> torch.device:
    """The device to run on: "auto" is cuda, then mps, then cpu. A missing one is an error, never a fall-back."""
    name = str(requested).strip().lower()
    backends = available_backends()
    if name == "auto":
        return torch.device(backends[0])
    devices = available_devices()
    # Compared as text: torch.device wraps an index past 127, so "cuda:256" would become cuda:0.
    if name in backends or name in devices or (name.endswith(":0") and name[:-2] in devices):
        return torch.device(name)
    raise DeviceError(f"device {str(requested)!r} is not available; this machine has: {', '.join(devices)}")


def describe_device(device: str | torch.device = "auto") -> str:
    """One line for a person, such as "cuda:0 (NVIDIA H200, 139.8 GiB, sm90, 132 multiprocessors)"."""
    device = resolve_device(device)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        card = torch.cuda.get_device_properties(index)
        arch = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
        memory = f"{card.total_memory / 2**30:.1f} GiB"
        return f"cuda:{index} ({card.name}, {memory}, {arch}, {card.multi_processor_count} multiprocessors)"
    if device.type == "mps":
        return f"mps (Apple GPU, {torch.mps.recommended_max_memory() / 2**30:.1f} GiB of unified memory)"
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {os.cpu_count()} cores)"
    return f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def synchronize(device: str | torch.device = "auto") -> None:
    """Wait until the device has finished all queued work."""
    # Timing loops call this, so a device object is taken as it is.
    device = device if isinstance(device, torch.device) else resolve_device(device)
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def pin_memory_helps(device: str | torch.device = "auto") -> bool:
    """Whether pinned host memory speeds up copies to the device: only where it has memory of its own."""
    return _device_type(device) not in ("cpu", "mps")


def resolve_amp(setting: bool | str = "auto", device: str | torch.device = "auto") -> bool:
    """Whether to use autocast. "auto" is on for CUDA only; true is off, with a warning, where there is no autocast."""
    word = str(setting).strip().lower()
    device_type = _device_type(device)
    if word == "auto":
        return device_type == "cuda"
    if word not in _AMP_WORDS:
        raise ValueError(f"the autocast setting must be auto, true or false, not {setting!r}")
    if _AMP_WORDS[word] and not torch.amp.is_autocast_available(device_type):
        warnings.warn(f"PyTorch has no autocast for {device_type}: it stays off", stacklevel=2)
        return False
    return _AMP_WORDS[word]


def _device_type(device: str | torch.device) -> str:
    """For questions about a kind of device, which need not be present."""
    try:
        return torch.device(device).type
    except RuntimeError:
        return resolve_device(device).type


@dataclass(frozen=True)
class MemoryStats:
    """PyTorch's memory on one device. A figure that the device does not keep is None."""

    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    total_bytes: int | None = None


def memory_stats(device: str | torch.device = "auto") -> MemoryStats:
    """Memory in use now. PyTorch keeps no count for the CPU."""
    device = resolve_device(device)
    if device.type == "cpu":
        return MemoryStats()
    if device.type == "mps":
        return MemoryStats(
            allocated_bytes=torch.mps.current_allocated_memory(),
            reserved_bytes=torch.mps.driver_allocated_memory(),
            total_bytes=torch.mps.recommended_max_memory(),
        )
    module = torch.get_device_module(device)
    return MemoryStats(
        allocated_bytes=module.memory_allocated(device),
        reserved_bytes=module.memory_reserved(device),
        peak_allocated_bytes=module.max_memory_allocated(device),
        total_bytes=module.get_device_properties(device).total_memory,
    )


class PeakMemory:
    """The most memory that tensors held on a device inside a `with` block, what was there before included.

    `exact` is true where the allocator keeps the peak (CUDA); entering resets that counter, and trackers may nest.
    On MPS a thread samples every `interval_s`, so `peak_bytes` is a lower bound. On the CPU it stays None.
    """

    _open: list[PeakMemory] = []  # noqa: RUF012 - shared on purpose: all trackers use the allocator's one counter

    def __init__(self, device: str | torch.device = "auto", interval_s: float = 0.001) -> None:
        if not interval_s > 0:
            raise ValueError(f"interval_s must be positive, not {interval_s}")
        self.device = resolve_device(device)
        self.exact = self.device.type not in ("cpu", "mps")
        self.interval_s = interval_s
        self.start_bytes: int | None = None
        self.peak_bytes: int | None = None
        self._stop = threading.Event()
        self._sampler: threading.Thread | None = None

    def __enter__(self) -> Self:
        if self.exact:
            for outer in self._open:
                outer.sample()
            torch.get_device_module(self.device).reset_peak_memory_stats(self.device)
            self._open.append(self)
        self.start_bytes = self.peak_bytes = memory_stats(self.device).allocated_bytes
        if self.device.type == "mps":
            self._stop.clear()
            self._sampler = threading.Thread(target=self._sample_until_stopped, daemon=True)
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._sampler is not None:
            self._stop.set()
            self._sampler.join()
        if self.exact:
            self._open.remove(self)
        self.sample()

    def sample(self) -> None:
        """Bring `peak_bytes` up to date. On MPS, call it where the peak is expected."""
        stats = memory_stats(self.device)
        seen = stats.peak_allocated_bytes if self.exact else stats.allocated_bytes
        if seen is not None:
            self.peak_bytes = max(self.peak_bytes or 0, seen)

    def _sample_until_stopped(self) -> None:
        while not self._stop.wait(self.interval_s):
            self.sample()

    def __str__(self) -> str:
        if self.peak_bytes is None:
            return f"peak memory on {self.device}: not measured"
        how = "exact" if self.exact else "a sampled lower bound"
        return f"peak memory on {self.device}: {self.peak_bytes / 2**20:,.1f} MiB ({how})"
