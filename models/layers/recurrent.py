"""What the recurrent mixers share: a short convolution before the scan, and a gated norm after it."""

from ..graph.mixing import ShortConvolution
from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight, WeightSplit
from .common import FP32, keep, linear, matmul_input
from .part import Build

SCALARS_PER_HEAD = 6  # decays, their sums and their exponentials, which a scan in PyTorch saves for each token


def has_scan_kernels(build: Build) -> bool:
    """flash-linear-attention or mamba-ssm. Only model code has a fallback in PyTorch."""
    return build.style.fused_scan or not build.style.runs_model_code


def by_heads(*sizes: int) -> tuple[Tensor, ...]:
    return tuple(Tensor(size, Share.TENSOR) for size in sizes)


def head_weights(**sizes: int) -> tuple[Weight, ...]:
    return tuple(Weight(name, (size,), WeightSplit.TENSOR) for name, size in sizes.items())


def input_projections(build: Build, widths: dict[str, int]) -> list[Op]:
    if build.style.fused_projections:
        return linear(build, build.hidden_size, widths, "column")
    ops = [op for name, width in widths.items() for op in linear(build, build.hidden_size, {name: width}, "column")]
    sums = len(widths) - 1  # of their input gradients
    summed = Elementwise(0, 3 * sums * build.style.element_bytes * build.hidden_size, Share.WHOLE)
    return [*ops, Op("projection", summed, Launches(0, sums))]


def convolution(build: Build, channels: int, taps: int, fused: bool, bias: bool = False) -> Op:
    """The fused kernel saves its input, and works the SiLU's input out again."""
    row = build.style.element_bytes * channels
    weights = (
        Weight("conv1d", (channels, 1, taps), WeightSplit.TENSOR),
        *head_weights(**{"conv1d.bias": channels}) * bias,
    )
    saved, launches = (by_heads(row), Launches(1, 3)) if fused else (by_heads(row, row), Launches(3, 7))
    work = ShortConvolution(channels, taps, fused)
    return Op("convolution", work, launches, saved, scratch=by_heads(2 * row), weights=weights)


def gated_norm(build: Build, width: int, weight: Weight, eager_bytes: int) -> list[Op]:
    """A norm of each head's output, times a gate. Eager code works in fp32, and saves `eager_bytes` an element."""
    row, output = build.style.element_bytes * width, matmul_input(build, width, Share.TENSOR)
    if build.style.fused_norm or build.style.fused_elementwise:  # a norm's kernel, and one for the product
        work, saved = Elementwise(5 * row, 9 * row, Share.TENSOR), (*by_heads(row), output)
        return [
            keep("projection", *by_heads(row, row)),
            Op("gated_norm", work, Launches(2, 3), saved, scratch=by_heads(2 * row), weights=(weight,)),
        ]
    work, saved = Elementwise(66 * width, 140 * width, Share.TENSOR), (*by_heads(eager_bytes * width), output)
    return [Op("gated_norm", work, Launches(12, 24), saved, scratch=by_heads(3 * FP32 * width), weights=(weight,))]
