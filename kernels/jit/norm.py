"""RMSNorm's kernels. Whole rows stay in registers, so every tensor is read once."""

import torch
import triton
import triton.language as tl

from .launch import NVIDIA, cdiv, launches_early, multiprocessors, next_power_of_2, plan, unit_column_stride
from .ptx import wait_for_inputs


@triton.jit
def _forward_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    inverse_rms_ptr,
    n_rows,
    stride,
    eps,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (columns < H)
    wait_for_inputs(EARLY_LAUNCH)
    # The hint gave 2-3% on an H200, at widths 4,096 and 7,168.
    x = tl.load(x_ptr + rows * stride + columns, mask=inside, other=0.0, eviction_policy="evict_last").to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < H).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / H + eps)
    tl.store(y_ptr + rows * H + columns, x * inverse_rms * weight, mask=inside)
    tl.store(inverse_rms_ptr + rows, inverse_rms, mask=rows < n_rows)


@triton.jit
def _backward_kernel(
    grad_ptr,
    x_ptr,
    weight_ptr,
    inverse_rms_ptr,
    x_grad_ptr,
    partial_ptr,
    n_rows,
    grad_stride,
    x_stride,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Each program walks over many rows and leaves one partial sum of the weight's gradient."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + columns, mask=columns < H, other=0.0).to(tl.float32)
    weight_grad = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(program * ROWS, n_rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < n_rows) & (columns < H)
        x = tl.load(x_ptr + rows * x_stride + columns, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, mask=inside, other=0.0).to(tl.float32)
        inverse_rms = tl.load(inverse_rms_ptr + rows, mask=rows < n_rows, other=0.0)
        normed = x * inverse_rms
        weight_grad += grad * normed
        if BLOCK > 8192:  # no registers are left to keep it in
            grad *= tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
        else:
            grad *= weight
        along = tl.sum(grad * normed, axis=1, keep_dims=True) / H
        tl.store(x_grad_ptr + rows * H + columns, (grad - normed * along) * inverse_rms, mask=inside)
    tl.store(partial_ptr + program * H + columns, tl.sum(weight_grad, axis=0, keep_dims=True), mask=columns < H)


@triton.jit
def _column_sum_kernel(partial_ptr, total_ptr, n_rows, H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, n_rows, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(partial_ptr + rows * H + columns, mask=(rows < n_rows) & (columns < H), other=0.0)
    tl.store(total_ptr + columns, tl.sum(total, axis=0), mask=columns < H)


def _forward_tile(block: int) -> tuple[int, int]:
    """Rows a program, and warps."""
    rows = max(1, 2048 // block)
    return rows, 4 if block <= 2048 else min(32, max(8, block // 1024))


def _backward_tile(hidden: int, block: int, element_bytes: int) -> tuple[int, int, int, int]:
    """Rows a step, warps, steps whose loads are under way, and programs for each multiprocessor."""
    if block * element_bytes > 16384:  # loading ahead would take too much shared memory
        return 1, 16, 1, 1
    if block <= 256 or not NVIDIA:
        return max(1, 4096 // block), 8, 1, 4
    # A width such as 5,120 leaves much of each load idle: one more under way took it from 3.5 to 4.0 TB/s on an H200.
    return 16384 // (block * element_bytes), 8, 4 if 4096 < hidden < 6144 else 3, 1


def rms_norm_forward(
    x: torch.Tensor, weight: torch.Tensor, eps: float, y: torch.Tensor, inverse_rms: torch.Tensor
) -> None:
    x = unit_column_stride(x)
    n_rows, hidden = x.shape
    block = next_power_of_2(hidden)
    rows, warps = _forward_tile(block)
    tensors, numbers = (x, weight.contiguous(), y, inverse_rms), (n_rows, x.stride(0), eps)
    constants = (hidden, rows, block, launches_early(x.device))
    plan(_forward_kernel, constants, warps).launch(cdiv(n_rows, rows), tensors, numbers)


def rms_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    inverse_rms: torch.Tensor,
    x_grad: torch.Tensor,
    weight_grad: torch.Tensor,
) -> None:
    grad, x = unit_column_stride(grad), unit_column_stride(x)
    n_rows, hidden = x.shape
    block = next_power_of_2(hidden)
    rows, warps, stages, per_multiprocessor = _backward_tile(hidden, block, x.element_size())
    programs = min(cdiv(n_rows, rows), per_multiprocessor * multiprocessors(x.device))
    partial = inverse_rms.new_empty((programs, hidden))
    tensors = (grad, x, weight.contiguous(), inverse_rms, x_grad, partial)
    backward = plan(_backward_kernel, (hidden, rows, block, stages), warps)
    backward.launch(programs, tensors, (n_rows, grad.stride(0), x.stride(0)))
    columns = max(16, block // 128) if x.is_cuda else block
    column_sum = plan(_column_sum_kernel, (hidden, max(1, 8192 // columns), columns), 8)
    column_sum.launch(cdiv(hidden, columns), (partial, weight_grad), (programs,))
