"""Token permutation. A program serves one token, so each row is read once and sums need no atomics.

A slot out of range is skipped: wrong slots give wrong rows, but never touch other memory.
"""

import torch
import triton
import triton.language as tl

from .launch import cdiv, next_power_of_2, plan, unit_column_stride


@triton.jit
def _token_and_columns(H: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.cdiv(H, BLOCK)
    program = tl.program_id(0)
    return (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _inside(columns, slot, n_rows, H: tl.constexpr):
    return tl.where((slot >= 0) & (slot < n_rows), columns < H, False)


@triton.jit
def _scatter_kernel(
    tokens_ptr, slots_ptr, rows_ptr, n_rows, stride, H: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = _token_and_columns(H, BLOCK)
    values = tl.load(tokens_ptr + token * stride + columns, mask=columns < H)
    slots = ()
    for choice in tl.static_range(K):
        slots += (tl.load(slots_ptr + token * K + choice).to(tl.int64),)
    for choice in tl.static_range(K):
        slot = slots[choice]
        tl.store(rows_ptr + slot * H + columns, values, mask=_inside(columns, slot, n_rows, H))


@triton.jit
def _gather_kernel(
    rows_ptr,
    slots_ptr,
    weights_ptr,
    tokens_ptr,
    n_rows,
    stride,
    H: tl.constexpr,
    K: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, columns = _token_and_columns(H, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(K):
        slot = tl.load(slots_ptr + token * K + choice).to(tl.int64)
        inside = _inside(columns, slot, n_rows, H)
        row = tl.load(rows_ptr + slot * stride + columns, mask=inside, other=0.0).to(tl.float32)
        if WEIGHTED:
            row *= tl.load(weights_ptr + token * K + choice).to(tl.float32)
        total += row
    tl.store(tokens_ptr + token * H + columns, total, mask=columns < H)


@triton.jit
def _weighted_gather_backward_kernel(
    grad_ptr,
    rows_ptr,
    slots_ptr,
    weights_ptr,
    rows_grad_ptr,
    weights_grad_ptr,
    n_rows,
    grad_stride,
    rows_stride,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program serves one choice. A token's k programs run together, so all but one find its gradient in L2."""
    choice = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + choice).to(tl.int64)
    weight = tl.load(weights_ptr + choice).to(tl.float32)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, H, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = _inside(columns, slot, n_rows, H)
        grad = tl.load(grad_ptr + choice // K * grad_stride + columns, mask=columns < H, other=0.0).to(tl.float32)
        products += grad * tl.load(rows_ptr + slot * rows_stride + columns, mask=inside, other=0.0).to(tl.float32)
        tl.store(rows_grad_ptr + slot * H + columns, grad * weight, mask=inside)
    tl.store(weights_grad_ptr + choice, tl.sum(products))


def _block(hidden: int, largest: int) -> tuple[int, int]:
    """Columns a program, and warps."""
    block = min(next_power_of_2(hidden), largest)
    return block, min(8, max(1, block // 256))


def scatter_rows(tokens: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    tokens = unit_column_stride(tokens)
    n_tokens, hidden = tokens.shape
    block, warps = _block(hidden, 1024)
    tensors, numbers = (tokens, slots.contiguous(), rows), (rows.shape[0], tokens.stride(0))
    plan(_scatter_kernel, (hidden, slots.shape[1], block), warps).launch(
        n_tokens * cdiv(hidden, block), tensors, numbers
    )


def gather_rows(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor | None, tokens: torch.Tensor) -> None:
    rows = unit_column_stride(rows)
    n_tokens, hidden = tokens.shape
    block, warps = _block(hidden, 1024)
    tensors = (rows, slots.contiguous(), rows if weights is None else weights.contiguous(), tokens)
    gather = plan(_gather_kernel, (hidden, slots.shape[1], weights is not None, block), warps)
    gather.launch(n_tokens * cdiv(hidden, block), tensors, (rows.shape[0], rows.stride(0)))


def weighted_gather_backward(
    grad: torch.Tensor,
    rows: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor,
    rows_grad: torch.Tensor,
    weights_grad: torch.Tensor,
) -> None:
    grad, rows = unit_column_stride(grad), unit_column_stride(rows)
    n_rows, hidden = rows.shape
    block, warps = _block(hidden, 4096)
    tensors = (grad, rows, slots.contiguous(), weights.contiguous(), rows_grad, weights_grad)
    backward = plan(_weighted_gather_backward_kernel, (hidden, slots.shape[1], block), warps)
    backward.launch(n_rows, tensors, (n_rows, grad.stride(0), rows.stride(0)))
