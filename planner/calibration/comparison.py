"""How far two cost tables lie apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import exp, log

from ...models.hardware.kernels import (
    CausalConvolution,
    ChunkedScan,
    Collective,
    FusedAttention,
    Gemm,
    GroupedGemm,
    IndexScores,
    Kernel,
    SelectedAttention,
    Timing,
)

# A card drifts by a few percent and a fabric by ten. A datasheet can be far off without anything being amiss.
FAR_FROM_MEASURED = 1.25
FAR_FROM_DATASHEET = 3.0


@dataclass(frozen=True)
class Change:
    kind: str
    count: int
    time_ratio: float  # new over old; each kernel counts by its time, as it would in a step
    least_ratio: float
    most_ratio: float
    far: bool

    def __str__(self) -> str:
        return f"{self.kind}: {self.time_ratio:.2f} times the time"


def kind_of(kernel: Kernel) -> str:
    if isinstance(kernel, Gemm):
        return f"{kernel.dtype} GEMM"
    if isinstance(kernel, GroupedGemm):
        return "grouped GEMM"
    if isinstance(kernel, FusedAttention):
        return f"{kernel.kernel} attention"
    if isinstance(kernel, ChunkedScan):
        return f"{kernel.rule} scan"
    if isinstance(kernel, CausalConvolution):
        return f"{kernel.kernel} convolution"
    if isinstance(kernel, SelectedAttention | IndexScores):
        return "sparse attention"
    if isinstance(kernel, Collective):
        return f"{kernel.op} {'in a node' if kernel.nodes == 1 else 'across nodes'}"
    return "memory-bound kernels"


def kernel_changes(old: Mapping[Kernel, Timing], new_s: Mapping[Kernel, float]) -> list[Change]:
    """By kind, over the kernels in both."""
    by_kind: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in new_s:
        if kernel in old:
            by_kind[kind_of(kernel)].append(kernel)
    changes = []
    for kind, kernels in sorted(by_kind.items()):
        # One collective says less of another than one GEMM does of the next.
        known = ("measured",) if isinstance(kernels[0], Collective) else ("measured", "interpolated")
        was_measured = 2 * sum(old[kernel].basis in known for kernel in kernels) > len(kernels)
        changes.append(change_of(kind, [(old[kernel].time_s, new_s[kernel]) for kernel in kernels], was_measured))
    return changes


def change_of(kind: str, old_and_new_s: Iterable[tuple[float, float]], was_measured: bool) -> Change:
    weights, ratios = zip(*((old_s, new_s / old_s) for old_s, new_s in old_and_new_s), strict=True)
    ratio = exp(sum(weight * log(ratio) for weight, ratio in zip(weights, ratios, strict=True)) / sum(weights))
    far = max(ratio, 1 / ratio) > (FAR_FROM_MEASURED if was_measured else FAR_FROM_DATASHEET)
    return Change(kind, len(ratios), ratio, min(ratios), max(ratios), far)
