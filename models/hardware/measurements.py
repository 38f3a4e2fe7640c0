"""How a measurement's op, dtype and shape name the kernel that it prices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import geometric_mean
from typing import Any, cast, get_args, get_type_hints

from ..base.values import Precision
from .kernels import (
    CausalConvolution,
    ChunkedScan,
    Collective,
    CollectiveOp,
    FusedAttention,
    Gemm,
    GroupedGemm,
    IndexScores,
    Kernel,
    SelectedAttention,
    Stream,
)

COLLECTIVE_OPS: tuple[str, ...] = get_args(CollectiveOp)
STREAM_OPS: tuple[str, ...] = get_args(get_type_hints(Stream)["op"])
# The ops whose shape is the kernel's fields, one for one.
MIXER_OPS: dict[str, Any] = {
    "attention": FusedAttention,
    "scan": ChunkedScan,
    "convolution": CausalConvolution,
    "sparse_attention": SelectedAttention,
    "indexer": IndexScores,
}
_OPS_BY_TYPE = {Gemm: "gemm", GroupedGemm: "grouped_gemm"} | {kind: op for op, kind in MIXER_OPS.items()}


def kernel_of(op: str, dtype: str, shape: Mapping[str, Any]) -> Kernel | None:
    """None for what is kept only to be looked at: eager and compiled twins, launches and graph capture."""
    if op == "gemm":
        return Gemm(cast(Precision, dtype), shape["m"], shape["n"], shape["k"])
    if op == "grouped_gemm":
        return GroupedGemm(cast(Precision, dtype), shape["groups"], shape["m"], shape["n"], shape["k"])
    if kind := MIXER_OPS.get(op):
        return cast(Kernel, kind(*[shape[field] for field in kind._fields]))
    if op in STREAM_OPS and shape.get("variant", "fused") == "fused":
        return Stream(cast(Any, op), shape["bytes"])
    if op in COLLECTIVE_OPS:
        return Collective(cast(CollectiveOp, op), shape["size_bytes"], shape["ranks"], shape["nodes"])
    return None


def describe_kernel(kernel: Kernel) -> tuple[str, str, dict[str, Any]]:
    """The op, dtype and shape that `kernel_of` turns back into the kernel."""
    if isinstance(kernel, Collective):
        return kernel.op, "bf16", {"size_bytes": kernel.size_bytes, "ranks": kernel.ranks, "nodes": kernel.nodes}
    shape = kernel._asdict()
    return _OPS_BY_TYPE.get(type(kernel)) or shape.pop("op"), shape.pop("dtype", "bf16"), shape


def mean_times_s(timed: Iterable[tuple[Kernel, float]]) -> dict[Kernel, float]:
    """One time for each kernel. Several measurements can price the same one, such as a square GEMM's three passes."""
    times_s: dict[Kernel, list[float]] = defaultdict(list)
    for kernel, time_s in timed:
        times_s[kernel].append(time_s)
    return {kernel: times[0] if len(times) == 1 else geometric_mean(times) for kernel, times in times_s.items()}
