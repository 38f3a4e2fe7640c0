"""A line of a profile."""

import platform
from datetime import UTC, datetime
from importlib import metadata
from statistics import median, quantiles
from typing import Any, NamedTuple

from ... import __version__
from ..extra import torch

FORMAT = 1


class Timed(NamedTuple):
    op: str
    dtype: str
    shape: dict[str, Any]
    samples_s: list[float]


def device_fields(device: torch.device) -> dict[str, Any]:
    """What every line says of the device and the software. `device_type` keeps a CPU from passing for a GPU."""
    software = {"meshplan": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type != "cuda":
        return {"device": f"{device.type} ({platform.machine()})", "device_type": device.type, "software": software}
    card = torch.cuda.get_device_properties(device)
    others = {
        "triton": _installed_version("triton"),
        "fla-core": _installed_version("fla-core"),
        "mamba-ssm": _installed_version("mamba-ssm"),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
    }
    software |= {name: str(version) for name, version in others.items() if version}
    return {"device": card.name, "device_type": "cuda", "memory_mib": card.total_memory >> 20, "software": software}


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def record(timed: Timed, device: dict[str, Any]) -> dict[str, Any]:
    """`time_us` is the samples' median, `spread_us` their interquartile range."""
    low, _, high = quantiles(timed.samples_s, method="inclusive")
    return {
        "format": FORMAT,
        "op": timed.op,
        "dtype": timed.dtype,
        "shape": timed.shape,
        "time_us": round(median(timed.samples_s) * 1e6, 3),
        "spread_us": round((high - low) * 1e6, 3),
        "samples": len(timed.samples_s),
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        **device,
    }
