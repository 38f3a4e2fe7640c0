"""Interpolation between measured kernels: which ones are alike, how far apart they are, and what lies between."""

from collections.abc import Sequence
from math import log2

import numpy as np

from .gpu import Gpu
from .kernels import (
    CausalConvolution,
    ChunkedScan,
    FusedAttention,
    Gemm,
    GroupedGemm,
    IndexScores,
    Kernel,
    MixingKernel,
    SelectedAttention,
    Stream,
)
from .rooflines import analytic_time_s, floor_time_s

Family = tuple[str, ...]

# Distances are in octaves. A measurement speaks fully for shapes within NEAR of it, and not at all beyond FAR.
NEAR = 2.0
FAR = 5.0
CORRELATION_LENGTH = 8.0
SHAPE_NOISE = 0.03  # the share of variance that belongs to one shape alone: tile fit, kernel choice, timing noise

_PASSES = ("forward", "backward")


def families(kernel: Kernel) -> tuple[Family, ...]:
    """The kernel's own family of measurements, then those that stand in where it has none."""
    if isinstance(kernel, Gemm):
        return (("gemm", "bf16" if kernel.dtype == "fp16" else kernel.dtype),)
    if isinstance(kernel, GroupedGemm):
        own = ("grouped_gemm", "bf16" if kernel.dtype == "fp16" else kernel.dtype)
        return (own, ("grouped_gemm", "bf16")) if kernel.dtype in ("fp8", "fp4") else (own,)
    if isinstance(kernel, FusedAttention):
        return (("attention", kernel.kernel, _PASSES[kernel.backward]),)
    if isinstance(kernel, ChunkedScan):
        return (("scan", kernel.rule, _PASSES[kernel.backward]),)
    if isinstance(kernel, CausalConvolution):
        return (("convolution", kernel.kernel, _PASSES[kernel.backward]),)
    if isinstance(kernel, SelectedAttention):
        return (("sparse_attention", _PASSES[kernel.backward]),)
    if isinstance(kernel, IndexScores):
        return (("indexer", _PASSES[kernel.backward]),)
    if isinstance(kernel, Stream):
        return ("stream", kernel.op), ("stream", "copy")
    link = "scaleup" if kernel.nodes == 1 else "scaleout"
    # A reduce-scatter is an all-gather run backwards, over the same ring.
    return (link, "all_gather" if kernel.op == "reduce_scatter" else kernel.op), (link,)


def position(gpu: Gpu, kernel: Kernel) -> tuple[float, ...]:
    """Where a kernel lies among its family. Kernels that lie close have nearly the same efficiency."""
    if isinstance(kernel, Gemm):
        short, long = sorted((kernel.m, kernel.n))  # a product and its transpose cost about the same
        return _octaves(short, 8192), _octaves(long, 8192), _octaves(kernel.k, 8192)
    if isinstance(kernel, GroupedGemm):
        return _octaves(kernel.m, 4096), _octaves(kernel.n, 4096), _octaves(kernel.k, 4096), log2(kernel.groups) / 2
    if isinstance(kernel, FusedAttention):
        band = min(kernel.window, kernel.seq_len)
        return (
            _octaves(band, 16384),
            _octaves(kernel.batch * kernel.heads * kernel.seq_len, 2**19),  # the rows that fill the GPU
            3 * log2(kernel.head_dim),  # each head size is another kernel
            log2(kernel.value_dim),
            log2(kernel.heads / kernel.kv_heads) / 3,
            _octaves(kernel.seq_len / band, 2),
        )
    if isinstance(kernel, MixingKernel):
        return _mixing_position(kernel)
    if isinstance(kernel, Stream):
        return (_octaves(kernel.bytes, 2**28),)
    # Wire time over latency says which of the two decides, whatever the group's size.
    latency_s = analytic_time_s(gpu, kernel._replace(size_bytes=1))
    regime = log2(max(floor_time_s(gpu, kernel), 1e-15) / max(latency_s, 1e-9))
    return min(max(regime, -10.0), 10.0), log2(kernel.nodes) / 6, log2(kernel.ranks / kernel.nodes) / 3


def _mixing_position(kernel: MixingKernel) -> tuple[float, ...]:
    if isinstance(kernel, ChunkedScan):
        return (
            _octaves(kernel.seq_len, 4096),
            _octaves(kernel.batch * kernel.heads, 64),  # the states that advance side by side
            1.5 * log2(kernel.key_dim),  # each size of state or chunk is another kernel
            1.5 * log2(kernel.value_dim),
            log2(kernel.chunk),
            log2(kernel.heads / kernel.key_heads) / 3,
        )
    if isinstance(kernel, CausalConvolution):
        elements = kernel.batch * kernel.seq_len * kernel.channels
        return _octaves(elements, 2**25), log2(kernel.channels) / 3, log2(kernel.taps)
    return _octaves(kernel.queries, 4096), _octaves(kernel.keys, 2048), log2(kernel.heads), 3 * log2(kernel.head_dim)


def _octaves(size: float, knee: float) -> float:
    """Past `knee`, efficiency hardly changes with size, so distances shrink."""
    octaves = log2(max(size, 1) / knee)
    return octaves if octaves < 0 else octaves / 3


class Surface:
    """Kriging with an exponential covariance: along one axis, that is close to joining neighbours with lines."""

    def __init__(self, positions: Sequence[Sequence[float]], values: Sequence[float]) -> None:
        points = np.asarray(positions) / CORRELATION_LENGTH
        squares = (points**2).sum(axis=1, keepdims=True)
        ones = np.ones_like(squares)
        # One product with (x, 1, |x|^2) then gives the squared distance to every point.
        self._points = np.asfortranarray(np.hstack([-2 * points, squares + 1e-12, ones]))
        covariance = np.exp(-np.sqrt(self._points @ np.hstack([points, ones, squares]).T))
        covariance[np.diag_indices_from(covariance)] += SHAPE_NOISE
        solved = np.linalg.solve(covariance, np.column_stack([values, ones]))
        self._mean = float(solved[:, 0].sum() / solved[:, 1].sum())
        self._weights = solved[:, 0] - self._mean * solved[:, 1]
        self._range = min(values), max(values)

    def at(self, position: Sequence[float]) -> tuple[float, float]:
        """The value there, and how far it is to be trusted: from 1 among the points to 0 in a hole."""
        point = [coordinate / CORRELATION_LENGTH for coordinate in position]
        distances = np.sqrt(self._points.dot([*point, 1.0, sum([x * x for x in point])]))
        nearest = float(distances[distances.argmin()]) * CORRELATION_LENGTH
        closeness = min(max((FAR - nearest) / (FAR - NEAR), 0.0), 1.0)
        value = self._mean + float(np.exp(-distances).dot(self._weights))
        return min(max(value, self._range[0]), self._range[1]), closeness * closeness * (3 - 2 * closeness)
