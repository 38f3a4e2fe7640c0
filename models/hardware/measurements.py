"""How a measurement's op, dtype and shape name the kernel that it prices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import geometric_mean
from typing import Any, cast, get_args, get_type_hints

from ..base.values import Precision
from .kernels import Collective, CollectiveOp, FusedAttention, Gemm, GroupedGemm, Kernel, Stream

COLLECTIVE_OPS: tuple[str, ...] = get_args(CollectiveOp)
STREAM_OPS: tuple[str, ...] = get_args(get_type_hints(Stream)["op"])


def kernel_of(op: str, dtype: str, shape: Mapping[str, Any]) -> Kernel | None:
    """None for what is kept only to be looked at: eager and compiled twins, launches and graph capture."""
    if op == "gemm":
        return Gemm(cast(Precision, dtype), shape["m"], shape["n"], shape["k"])
    if op == "grouped_gemm":
        return GroupedGemm(cast(Precision, dtype), shape["groups"], shape["m"], shape["n"], shape["k"])
    if op == "attention":
        return FusedAttention(*[shape[field] for field in FusedAttention._fields])
    if op in STREAM_OPS and shape.get("variant", "fused") == "fused":
        return Stream(cast(Any, op), shape["bytes"])
    if op in COLLECTIVE_OPS:
        return Collective(cast(CollectiveOp, op), shape["size_bytes"], shape["ranks"], shape["nodes"])
    return None


def describe_kernel(kernel: Kernel) -> tuple[str, str, dict[str, Any]]:
    """The op, dtype and shape that `kernel_of` turns back into the kernel."""
    shape = kernel._asdict()
    kinds = {Gemm: "gemm", GroupedGemm: "grouped_gemm", FusedAttention: "attention"}
    return kinds.get(type(kernel)) or shape.pop("op"), shape.pop("dtype", "bf16"), shape


def mean_times_s(timed: Iterable[tuple[Kernel, float]]) -> dict[Kernel, float]:
    """One time for each kernel. Several measurements can price the same one, such as a square GEMM's three passes."""
    times_s: dict[Kernel, list[float]] = defaultdict(list)
    for kernel, time_s in timed:
        times_s[kernel].append(time_s)
    return {kernel: times[0] if len(times) == 1 else geometric_mean(times) for kernel, times in times_s.items()}
