"""Cross-entropy's kernels: one read of the logits forward, one read and one write backward.

With an odd vocabulary such as 50,257, rows start anywhere. Each is cut into an aligned body, moved 16 bytes at a
time, and the few logits before and after it.
"""

import torch
import triton
import triton.language as tl

from .launch import cdiv, next_power_of_2, plan, unit_column_stride

_LOG2_E = tl.constexpr(1.4426950408889634)
_NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_FORWARD_TILE = (256, 8)  # vectors a step, and warps
_BACKWARD_TILE = (4096, 8)  # logits a program, and warps


@triton.jit
def _cut(start, V: tl.constexpr, ALIGN: tl.constexpr):
    """For the row at offset `start`: the columns before its body, the body's length, and the columns outside it."""
    head = tl.minimum((-start & (ALIGN - 1)).to(tl.int32), V)
    length = (V - head) // ALIGN * ALIGN
    edge = tl.arange(0, 2 * ALIGN)
    return head, length, tl.where(edge < head, edge, edge + length)


@triton.jit
def _aligned(offset, ALIGN: tl.constexpr):
    """Round up, in a way that lets the compiler see the alignment."""
    return (offset + (ALIGN - 1)) // ALIGN * ALIGN


@triton.jit
def _forward_kernel(
    logits_ptr,
    target_ptr,
    losses_ptr,
    statistics_ptr,
    stride,
    ignore_index,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    VECTORS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    if target == ignore_index:
        tl.store(losses_ptr + row, 0.0)
        tl.store(statistics_ptr + 2 * row + tl.arange(0, 2), 0.0)
        return
    start = row * stride
    _, length, edge = _cut(start, V, ALIGN)
    picked = tl.load(logits_ptr + start + target, mask=(target >= 0) & (target < V), other=float("nan"))
    outside = tl.load(logits_ptr + start + edge, mask=edge < V, other=_NEGATIVE_INFINITY).to(tl.float32)

    # Each thread keeps a running maximum and sum of its own, so the loop has no barrier.
    body_ptr = logits_ptr + _aligned(start, ALIGN)
    tile = tl.arange(0, VECTORS)[:, None] * ALIGN + tl.arange(0, ALIGN)[None, :]
    tops = tl.full((VECTORS,), _LOWEST, tl.float32)
    sums = tl.zeros((VECTORS,), tl.float32)
    ahead = tl.load(body_ptr + tile, mask=tile < length, other=_NEGATIVE_INFINITY)
    for offset in range(VECTORS * ALIGN, V + VECTORS * ALIGN, VECTORS * ALIGN):
        logits = ahead.to(tl.float32)
        ahead = tl.load(body_ptr + offset + tile, mask=offset + tile < length, other=_NEGATIVE_INFINITY)
        higher = tl.maximum(tops, tl.max(logits, axis=1))
        sums = sums * tl.exp2((tops - higher) * _LOG2_E) + tl.sum(tl.exp2((logits - higher[:, None]) * _LOG2_E), axis=1)
        tops = higher

    top = tl.maximum(tl.max(tops), tl.max(outside))
    log_sum = tl.log(tl.sum(sums * tl.exp(tops - top)) + tl.sum(tl.exp(outside - top)))
    tl.store(losses_ptr + row, log_sum + (top - picked.to(tl.float32)))
    # Kept apart: their sum would lose the low bits of log_sum when the logits are large.
    tl.store(statistics_ptr + 2 * row, top)
    tl.store(statistics_ptr + 2 * row + 1, log_sum)


@triton.jit
def _logit_grad(logits, is_target, top, log_sum, grad):
    probabilities = tl.exp2((logits.to(tl.float32) - top) * _LOG2_E - log_sum * _LOG2_E)
    return tl.where(is_target, probabilities - 1.0, probabilities) * grad


@triton.jit
def _backward_kernel(
    logits_ptr,
    target_ptr,
    statistics_ptr,
    grad_ptr,
    logits_grad_ptr,
    stride,
    grad_stride,
    ignore_index,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    blocks = tl.cdiv(V, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    head, length, edge = _cut(row * V, V, ALIGN)
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + _aligned(row * stride, ALIGN) + offsets, mask=offsets < length)

    target = tl.load(target_ptr + row)
    counted = target != ignore_index
    top = tl.load(statistics_ptr + 2 * row)
    log_sum = tl.load(statistics_ptr + 2 * row + 1)
    grad = tl.where((target >= 0) & (target < V), tl.load(grad_ptr + row * grad_stride), float("nan"))
    column = target.to(tl.int32)
    body_grad = tl.where(counted, _logit_grad(logits, offsets == column - head, top, log_sum, grad), 0.0)
    tl.store(logits_grad_ptr + _aligned(row * V, ALIGN) + offsets, body_grad, mask=offsets < length)
    if V % ALIGN != 0:  # noqa: SIM102 - the outer test is decided at compile time
        if block == 0:
            outside = tl.load(logits_ptr + row * stride + edge, mask=edge < V)
            edge_grad = tl.where(counted, _logit_grad(outside, edge == column, top, log_sum, grad), 0.0)
            tl.store(logits_grad_ptr + row * V + edge, edge_grad, mask=edge < V)


def cross_entropy_forward(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int, losses: torch.Tensor, statistics: torch.Tensor
) -> None:
    logits = unit_column_stride(logits)
    n_rows, vocabulary = logits.shape
    align = 16 // logits.element_size()
    vectors, warps = _FORWARD_TILE
    vectors = min(vectors, next_power_of_2(cdiv(vocabulary, align)))
    forward = plan(_forward_kernel, (vocabulary, align, vectors), min(warps, max(1, vectors // 32)))
    tensors = (logits, target.contiguous(), losses, statistics)
    forward.launch(n_rows, tensors, (logits.stride(0), ignore_index))


def cross_entropy_backward(
    logits: torch.Tensor,
    target: torch.Tensor,
    statistics: torch.Tensor,
    grad: torch.Tensor,
    ignore_index: int,
    logits_grad: torch.Tensor,
) -> None:
    logits = unit_column_stride(logits)
    n_rows, vocabulary = logits.shape
    align = 16 // logits.element_size()
    if (logits.stride(0) - vocabulary) % align:
        align = 1  # a row and its gradient start at different places in a vector
    block, warps = _BACKWARD_TILE
    block = min(block, next_power_of_2(vocabulary))
    backward = plan(_backward_kernel, (vocabulary, align, block), min(warps, max(1, block // 256)))
    tensors = (logits, target.contiguous(), statistics, grad, logits_grad)
    numbers = (logits.stride(0), grad.stride(0), ignore_index)
    backward.launch(n_rows * cdiv(vocabulary, block), tensors, numbers)
