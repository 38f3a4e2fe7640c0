"""The built-in accelerators, and custom ones."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from ..base.errors import InputError
from ..base.fields import Reading, as_name, validate
from ..base.messages import located, nearest, shown
from ..base.scalars import folded, is_blank, with_key_names
from ..hardware.gpu import Gpu

_VENDOR = re.compile("^(nvidia|amd|huawei)?(instinct|tesla)?")
_OF_THE_SITE = (
    "gpus_per_node", "scaleout_gbps", "pod_gpus", "oversubscription", "gpus_per_host", "host_memory_gib",
    "host_link_gb_per_s",
)  # fmt: skip
_NOT_THE_CHIP = frozenset({"name", "base", "aliases", "sources", "doubts", *_OF_THE_SITE})


@cache
def builtin_gpus() -> tuple[Gpu, ...]:
    catalogue = json.loads(files(__package__).joinpath("data/gpus.json").read_bytes())
    return tuple(Gpu.model_validate(entry) for entry in catalogue["gpus"])


def known_gpu(name: str) -> Gpu | None:
    return _by_spelling().get(_spelling(name))


def find_gpu(name: str) -> Gpu:
    """By name or alias, in any case and with any spaces: "H100 80G", "h100", "NVIDIA H100 80GB HBM3"."""
    if isinstance(name, str) and (gpu := known_gpu(name)):
        return gpu
    match = nearest(_spelling(name), _by_spelling()) if isinstance(name, str) else None
    guess = f"Did you mean {_by_spelling()[match].name}? " if match else ""
    fix = f"{guess}`meshplan gpus` lists them, and a job can define its own."
    raise InputError(f"no built-in GPU is called {shown(name)}", fix=fix)


def load_gpu(reference: object, reading: Reading | None = None) -> Gpu:
    """A name, a catalogue entry with changes ({"base": "H100", "memory_gib": 95}), or a whole entry."""
    if isinstance(reference, Gpu):
        return reference
    if isinstance(reference, str):
        return find_gpu(reference)
    if not isinstance(reference, Mapping):
        raise InputError(f"expected a GPU's name or its figures, got {shown(reference)}")
    reading, entry = reading or Reading(), with_key_names(reference)
    if is_blank(entry.get("base")):
        return validate(Gpu, entry, reading)
    with located(within="base"):
        base = find_gpu(entry["base"])
    inherited = base.model_dump(exclude={"aliases", "sources", "doubts"})
    gpu = validate(Gpu, inherited | entry | {"base": base.name}, reading)
    if base.burst_matmul_tflops and "burst_matmul_tflops" not in entry:
        burst = base.burst_matmul_tflops * (gpu.bf16_tflops / base.bf16_tflops)
        gpu = gpu.model_copy(update={"burst_matmul_tflops": burst})
    return gpu if "name" in entry else gpu.model_copy(update={"name": _custom_name(gpu, base, entry)})


def _custom_name(gpu: Gpu, base: Gpu, entry: Mapping[str, object]) -> str:
    """Cost tables and stored plans go by name, so a changed chip must not pass for its base."""
    changes = [
        f"{field}={value:g}" if isinstance(value, float) else f"{field}={value}"
        for field, value in gpu
        if field in entry and field not in _NOT_THE_CHIP and value != getattr(base, field)
    ]
    return as_name(f"{base.name} ({', '.join(changes)})") if changes else base.name


def _spelling(name: str) -> str:
    return _VENDOR.sub("", re.sub(r"(?<=[0-9])gi?b(?!2)", "g", folded(name)))


@cache
def _by_spelling() -> dict[str, Gpu]:
    return {_spelling(name): gpu for gpu in builtin_gpus() for name in (gpu.name, *gpu.aliases)}
