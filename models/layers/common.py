"""Ops that parts share.

Traffic is counted from the kernels that run: each reads its inputs and writes its outputs once. Eager PyTorch
runs a kernel for every arithmetic step, and autograd saves what each step's own derivative needs.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

from ..graph.ops import NO_LAUNCHES, Elementwise, Launches, Linear, Module, Op, Region, Routes, TensorExchange
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight, WeightSplit
from ..layout.savings import OffloadedModule
from .casts import with_casts
from .part import Build

FP32 = 4

Split = Literal["column", "row", "none"]


def keep(module: Module, *tensors: Tensor) -> Op:
    return Op(module, None, NO_LAUNCHES, tensors)


def matmul_input(build: Build, elements: int, share: Share | ByHeads, of: OffloadedModule | None = None) -> Tensor:
    """A tensor that is saved only because a `linear` reads it."""
    return Tensor(build.style.saved_input_bytes(elements), share, "matmul", of)


def within(region: Region | None, ops: Iterable[Op]) -> list[Op]:
    return [op._replace(regions=op.regions | {region}) if region else op for op in ops]


def saving_for(module: OffloadedModule, op: Op) -> Op:
    """The op, with what it saves counted as that module's input."""
    return op._replace(saved=tuple(tensor._replace(input_of=tensor.input_of or module) for tensor in op.saved))


def stream_norm_weights(build: Build) -> tuple[Weight, ...]:
    return (Weight("norm", (build.hidden_size,)),) * (2 if build.norm_bias else 1)


def stream_norm(build: Build, feeds_matmul: bool = True) -> list[Op]:
    """A norm of the residual stream."""
    return norm(build, build.hidden_size, Share.SEQUENCE, stream_norm_weights(build), "norm", feeds_matmul)


def norm(
    build: Build, width: int, share: Share | ByHeads, weights: tuple[Weight, ...], module: Module, feeds_matmul: bool
) -> list[Op]:
    style, size = build.style, build.style.element_bytes
    output = (matmul_input(build, width, share),) if feeds_matmul else ()
    if style.fused_norm or build.norm == "layer":
        work = Elementwise(2 * size * width, 4 * size * width, share, "rmsnorm")
        # The input belongs to whichever op made it, so recomputing the norm does not free it.
        return [
            keep("residual", Tensor(size * width, share)),
            Op(module, work, Launches(1, 2), output, weights=weights),
        ]
    normalized_bytes = FP32 if build.norm == "rms_fp32_scale" else size
    normalized = (Tensor(normalized_bytes * width, share, "own_weight"),) if weights else ()
    saved = (Tensor(FP32 * width, share), *normalized, *output)
    # Backward's five fp32 temporaries peak when only the input is still saved.
    scratch = Tensor(6 * FP32 * width - sum(tensor.bytes_per_token for tensor in saved), share)
    extra = 2 * (normalized_bytes - size)
    work = Elementwise((36 + 2 * extra) * width, (92 + 4 * extra) * width, share)
    return [Op(module, work, Launches(8, 16), saved, scratch=(scratch,), weights=weights)]


def matrices(
    inputs: int, outputs: Mapping[str, int], split: Split, bias: bool = False, routes: Routes | None = None
) -> tuple[Weight, ...]:
    """One for each name in `outputs`. A row-parallel layer adds its bias after the sum, so every rank holds it."""
    cut, uncut = (
        (WeightSplit.EXPERT, WeightSplit.EXPERT_ONLY) if routes else (WeightSplit.TENSOR, WeightSplit.REPLICATED)
    )
    stack, weights = (routes.experts,) if routes else (), []
    for name, width in outputs.items():
        weights.append(Weight(name, (*stack, width, inputs), uncut if split == "none" else cut, matmul=True))
        weights += [Weight(f"{name}.bias", (*stack, width), cut if split == "column" else uncut)] * bias
    return tuple(weights)


def linear(
    build: Build,
    inputs: int,
    outputs: Mapping[str, int],
    split: Split,
    *,
    bias: bool = False,
    module: Module = "projection",
    routes: Routes | None = None,
    saves_output: bool = False,
) -> list[Op]:
    """One GEMM for all the matrices that `outputs` names, with their widths."""
    style, width, rows = build.style, sum(outputs.values()), routes.top_k if routes else 1
    narrow, wide = (Share.EXPERT, Share.ROUTED) if routes else (Share.TENSOR, Share.SEQUENCE)
    input_share, output_share = narrow if split == "row" else wide, narrow if split == "column" else wide
    output = Tensor(style.element_bytes * rows * width, output_share)
    gradient = Tensor(style.element_bytes * rows * inputs, input_share)
    work = Linear(inputs, width, split, style.precision, routes)
    weights = matrices(inputs, outputs, split, bias, routes)
    saved = output
    if module == "experts_up" and style.quantized and style.saves_fp8_activation_inputs:
        saved = Tensor(style.saved_input_bytes(rows * width), output_share)
    gemm = Op(module, work, Launches(1, 2), (saved,) * saves_output, output, (gradient,), weights)
    gemm = gemm._replace(input=matmul_input(build, rows * inputs, input_share))
    return with_casts(style, gemm, gradient, output) if style.quantized else [gemm]


def enter_tp(build: Build) -> Op:
    return Op("projection", TensorExchange("enter", build.style.element_bytes * build.hidden_size), NO_LAUNCHES)


def leave_tp(build: Build) -> Op:
    return Op("projection", TensorExchange("leave", build.style.element_bytes * build.hidden_size), NO_LAUNCHES)


def bias_gradient(build: Build, width: int, share: Share) -> Op:
    return Op("projection", Elementwise(0, build.style.element_bytes * width, share), Launches(0, 1))


def rotary(build: Build, width: int, module: Module) -> Op:
    size = build.style.element_bytes * width
    if build.style.fused_elementwise:
        return Op(module, Elementwise(2 * size, 2 * size, Share.TENSOR), Launches(2, 2))
    return Op(module, Elementwise(10 * size, 15 * size, Share.TENSOR), Launches(10, 18))
