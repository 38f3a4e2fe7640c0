"""SwiGLU's kernels. The backward computes the sigmoid again, which costs less than storing it."""

from typing import Any

import torch
import triton
import triton.language as tl

from .launch import cdiv, launches_early, next_power_of_2, plan, unit_column_stride
from .ptx import wait_for_inputs

_TILE = 1024
_WARPS = 4


@triton.jit
def _tile(n_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.cdiv(WIDTH, BLOCK)
    program = tl.program_id(0)
    rows = (program // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return rows, columns, (rows < n_rows) & (columns < WIDTH)


@triton.jit
def _forward_kernel(
    gate_ptr,
    up_ptr,
    out_ptr,
    n_rows,
    gate_stride,
    up_stride,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
):
    rows, columns, inside = _tile(n_rows, WIDTH, ROWS, BLOCK)
    wait_for_inputs(EARLY_LAUNCH)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, mask=inside).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, mask=inside).to(tl.float32)
    tl.store(out_ptr + rows * WIDTH + columns, gate / (1.0 + tl.exp2(gate * -1.4426950408889634)) * up, mask=inside)


@triton.jit
def _backward_kernel(
    grad_ptr,
    gate_ptr,
    up_ptr,
    gate_grad_ptr,
    up_grad_ptr,
    n_rows,
    grad_stride,
    gate_stride,
    up_stride,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
):
    rows, columns, inside = _tile(n_rows, WIDTH, ROWS, BLOCK)
    wait_for_inputs(EARLY_LAUNCH)
    grad = tl.load(grad_ptr + rows * grad_stride + columns, mask=inside).to(tl.float32)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, mask=inside).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, mask=inside).to(tl.float32)
    sigmoid = 1.0 / (1.0 + tl.exp2(gate * -1.4426950408889634))
    silu = gate * sigmoid
    tl.store(gate_grad_ptr + rows * WIDTH + columns, grad * up * (sigmoid + silu * (1.0 - sigmoid)), mask=inside)
    tl.store(up_grad_ptr + rows * WIDTH + columns, grad * silu, mask=inside)


def _run(kernel: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]) -> None:
    width = inputs[0].shape[-1]
    matrices = [unit_column_stride(x if x.dim() == 2 else x.reshape(-1, width)) for x in inputs]
    n_rows = matrices[0].shape[0]
    # The largest power of two that divides the width leaves no lane idle; a short one would waste memory bursts.
    block = min(_TILE, next_power_of_2(width), max(256, width & -width))
    rows = _TILE // block
    numbers = (n_rows, *[matrix.stride(0) for matrix in matrices])
    programs = cdiv(n_rows, rows) * cdiv(width, block)
    constants = (width, rows, block, launches_early(matrices[0].device))
    plan(kernel, constants, _WARPS).launch(programs, (*matrices, *outputs), numbers)


def swiglu_forward(gate: torch.Tensor, up: torch.Tensor, out: torch.Tensor) -> None:
    _run(_forward_kernel, (gate, up), (out,))


def swiglu_backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, gate_grad: torch.Tensor, up_grad: torch.Tensor
) -> None:
    _run(_backward_kernel, (grad, gate, up), (gate_grad, up_grad))
