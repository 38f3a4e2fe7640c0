"""GEMMs and grouped GEMMs, with their operands laid out as in each pass of training."""

from ..extra import torch
from .cases import Call, Case, Inputs, require_close

PASSES = ("forward", "input_gradient", "weight_gradient")
CHECKED_LINES = 32  # rows and columns, spread over the result


def pass_shape(which: str, tokens: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    """The m, n and k of one pass through a linear layer."""
    shapes = (tokens, outputs, inputs), (tokens, inputs, outputs), (outputs, inputs, tokens)
    return shapes[PASSES.index(which)]


def gemm_case(dtype: str, m: int, n: int, k: int, which: str = "forward") -> Case:
    layout = "forward" if dtype == "fp8" else which  # fp8 tensor cores take one layout only

    def prepare(inputs: Inputs) -> Call:
        left = inputs.take(dtype, k, m).T if layout == "weight_gradient" else inputs.take(dtype, m, k)
        right = inputs.take(dtype, n, k).T if layout == "forward" else inputs.take(dtype, k, n)
        if dtype != "fp8":
            return Call(lambda: torch.mm(left, right), lambda product: _check_product(product, left, right))
        scale = torch.ones((), device=inputs.device)
        fast = which == "forward"  # as Transformer Engine and torchao set it
        return Call(
            lambda: torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=fast),
            lambda product: _check_product(product, left, right),
        )

    return Case("gemm", dtype, {"m": m, "n": n, "k": k, "pass": which}, prepare)


def grouped_gemm_case(dtype: str, groups: int, m: int, n: int, k: int, which: str = "forward") -> Case:
    """Every expert gets the same number of rows: m of them, or k in the weight gradient."""

    def prepare(inputs: Inputs) -> Call:
        rows = k if which == "weight_gradient" else m
        ends = torch.arange(rows, groups * rows + 1, rows, dtype=torch.int32, device=inputs.device)
        if which == "weight_gradient":
            left, right = inputs.take(dtype, groups * k, m).T, inputs.take(dtype, groups * k, n)
        else:
            left = inputs.take(dtype, groups * m, k)
            right = inputs.take(dtype, groups, n, k).mT if which == "forward" else inputs.take(dtype, groups, k, n)

        def check(products: torch.Tensor) -> None:
            for group in {0, groups - 1}:
                own = slice(group * rows, (group + 1) * rows)
                if which == "weight_gradient":
                    _check_product(products[group], left[:, own], right[own])
                else:
                    _check_product(products[own], left[own], right[group])

        return Call(lambda: torch._grouped_mm(left, right, offs=ends), check)

    return Case("grouped_gemm", dtype, {"groups": groups, "m": m, "n": n, "k": k, "pass": which}, prepare)


def _check_product(product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    rows, columns = _spread(left.shape[0]), _spread(right.shape[1])
    require_close(product[rows, columns], left[rows].float() @ right[:, columns].float())


def _spread(size: int) -> slice:
    """An odd stride, so that the lines fall on different places in their tiles; the last line is always one."""
    stride = size // CHECKED_LINES | 1
    return slice((size - 1) % stride, size, stride)
