"""Ops that attention, MLPs and the head share.

Traffic is counted from the kernels that run: each reads its inputs and writes its outputs once. Eager PyTorch
runs a kernel for every arithmetic step, and autograd saves what each step's own derivative needs.
"""

from typing import Literal

from ..architecture.model import Architecture
from .ops import Elementwise, Exchange, Linear, Module, Op, Share, Style, Tensor

FP32 = 4


def norm(
    model: Architecture,
    style: Style,
    width: int,
    share: Share,
    *,
    feeds_matmul: bool = True,
    weighted: bool = True,
    module: Module = "norm",
) -> list[Op]:
    size = style.element_bytes
    output = (Tensor(style.matmul_input_bytes * width, share),) if feeds_matmul else ()
    if style.fused_norm or model.norm == "layer":
        work = Elementwise(2 * size * width, 4 * size * width, share, "rmsnorm")
        # The input belongs to whichever op made it, so recomputing the norm does not free it.
        keep_input = Op("residual", Elementwise(0, 0, share), (0, 0), (Tensor(size * width, share),))
        return [keep_input, Op(module, work, (1, 2), output)]
    normalized_bytes = FP32 if model.norm == "rms_fp32_scale" else size
    saved = (Tensor((FP32 + normalized_bytes * weighted) * width, share), *output)
    # Backward's five fp32 temporaries peak when only the input is still saved.
    scratch = Tensor(6 * FP32 * width - sum(tensor.bytes_per_token for tensor in saved), share)
    extra = 2 * (normalized_bytes - size)
    work = Elementwise((36 + 2 * extra) * width, (92 + 4 * extra) * width, share)
    return [Op(module, work, (8, 16), saved, scratch=(scratch,))]


def linear(
    style: Style,
    inputs: int,
    outputs: int,
    split: Literal["column", "row", "none"],
    *,
    saved: tuple[Tensor, ...] = (),
    module: Module = "projection",
    copies: int = 0,
) -> list[Op]:
    """`copies` is the experts that a token visits, or 0 for a dense matrix."""
    narrow, wide = (Share.EXPERT, Share.ROUTED) if copies else (Share.TENSOR, Share.SEQUENCE)
    input_share, output_share = narrow if split == "row" else wide, narrow if split == "column" else wide
    rows = max(copies, 1)
    work = Linear(inputs, outputs, split, style.precision, routed=copies > 0)
    output = Tensor(style.element_bytes * rows * outputs, output_share)
    gradient = Tensor(style.element_bytes * rows * inputs, input_share)
    ops = [Op(module, work, (1, 2), saved, output, scratch=(gradient,))]
    if style.precision == "fp8":
        # Each operand is read, and written as fp8 in both orientations: the input now, the gradient in backward.
        ops.insert(0, Op(module, Elementwise(4 * rows * inputs, 0, input_share), (1, 0)))
        ops.append(Op(module, Elementwise(0, 4 * rows * outputs, output_share), (0, 1)))
    return ops


def enter_tp(model: Architecture, style: Style) -> Op:
    size = style.element_bytes * model.hidden_size
    return Op("projection", Exchange("enter_tp", size), (0, 0))


def leave_tp(model: Architecture, style: Style) -> Op:
    size = style.element_bytes * model.hidden_size
    return Op("projection", Exchange("leave_tp", size), (0, 0))


def residual_add(model: Architecture, style: Style) -> Op:
    """Backward adds the two gradients that meet where the stream forked."""
    size, width = style.element_bytes, model.hidden_size
    if not model.residual_dropout:
        return Op("residual", Elementwise(3 * size * width, 3 * size * width, Share.SEQUENCE))
    forward = 3 * size + 1 + (0 if style.fused_elementwise else 2 * size)
    work = Elementwise(forward * width, (5 * size + 1) * width, Share.SEQUENCE)
    return Op("residual", work, (2, 2), (Tensor(width, Share.SEQUENCE),))


def bias_gradient(style: Style, width: int, share: Share) -> Op:
    return Op("projection", Elementwise(0, style.element_bytes * width, share), (0, 1))
