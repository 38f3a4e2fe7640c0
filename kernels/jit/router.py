"""The router's kernels."""

import functools

import torch
import triton
import triton.language as tl

from . import portable
from .launch import INTERPRETED, Config, cdiv, launch, next_power_of_2, unit_column_stride
from .ptx import sigmoid_or_nan
from .selection import MASKED, load_rows, row_layout, select, vector_width

# Below this, rows spread over whole warps: the GPU is not full, and only the time of one row counts.
_FEW_TOKENS = 2048


@triton.jit
def _program_rows(n_tokens, ROWS: tl.constexpr):
    """This program's first row, its rows [ROWS, 1], and which exist. The rest repeat the last, to spare loads a mask."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    return first, tl.minimum(rows, n_tokens - 1), rows < n_tokens


@triton.jit(do_not_specialize=["n_tokens"])
def _topk_kernel(
    scores_ptr,
    indices_ptr,
    n_tokens,
    stride,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    first, rows, exists = _program_rows(n_tokens, ROWS)
    chosen = select(load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH), N, K, WIDTH)
    for part in tl.static_range(len(chosen)):
        rank = part * LANES + tl.arange(0, LANES)[None, None, :]
        tl.store(indices_ptr + rows * K + rank, chosen[part].to(tl.int64), mask=exists & (rank < K))


@triton.jit(do_not_specialize=["n_tokens"])
def _gate_kernel(
    logits_ptr,
    global_scale_ptr,
    bias_ptr,
    routed_ptr,
    indices_ptr,
    shared_ptr,
    n_tokens,
    stride,
    route_scale,
    N: tl.constexpr,
    S: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    first, rows, exists = _program_rows(n_tokens, ROWS)
    lane = tl.arange(0, LANES)[None, None, :]
    row_ptr = logits_ptr + rows * stride
    logits = load_rows(logits_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH)
    biases = load_rows(bias_ptr, 0, 0, 0, N, ROWS, LANES, WIDTH)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)

    total = tl.zeros((1, ROWS, LANES), tl.float32)
    shared = ()
    for start in tl.static_range(0, S, LANES):
        logit = tl.load(row_ptr + N + start + lane, mask=start + lane < S, other=MASKED).to(tl.float32)
        sigmoid = tl.where(logit > MASKED, sigmoid_or_nan(logit), 0.0)
        shared += (sigmoid,)
        total += sigmoid

    scores = ()
    for index in tl.static_range(len(logits)):
        scores += (sigmoid_or_nan(logits[index]) + biases[index],)
    chosen = select(scores, N, K, WIDTH)

    routed = ()
    for part in tl.static_range(len(chosen)):
        logit = tl.load(row_ptr + chosen[part]).to(tl.float32)
        counts = (logit > MASKED) & (tl.load(bias_ptr + chosen[part]) > MASKED) & (part * LANES + lane < K)
        sigmoid = tl.where(counts, sigmoid_or_nan(logit), 0.0)
        routed += (sigmoid,)
        total += sigmoid
    total = tl.sum(total, axis=2, keep_dims=True)
    total = tl.where(total > 0, total, 1.0)

    for part in tl.static_range(len(chosen)):
        rank = part * LANES + lane
        tl.store(indices_ptr + rows * K + rank, chosen[part], mask=exists & (rank < K))
        tl.store(routed_ptr + rows * K + rank, routed[part] / total * scale, mask=exists & (rank < K))
    for part in tl.static_range(len(shared)):
        expert = part * LANES + lane
        tl.store(shared_ptr + rows * S + expert, shared[part] / total * scale, mask=exists & (expert < S))


@triton.jit(do_not_specialize=["n_tokens"])
def _gate_backward_kernel(
    logits_ptr,
    global_scale_ptr,
    bias_ptr,
    indices_ptr,
    routed_grad_ptr,
    shared_grad_ptr,
    logits_grad_ptr,
    scale_grad_ptr,
    n_tokens,
    stride,
    route_scale,
    N: tl.constexpr,
    S: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    first_row, rows, exists = _program_rows(n_tokens, ROWS)
    slot = tl.arange(0, SLOTS)[None, :]
    is_routed = slot < K
    is_shared = (slot >= K) & (slot < K + S)
    column = tl.where(is_routed, tl.load(indices_ptr + rows * K + slot, mask=is_routed, other=0), N - K + slot)
    grad = tl.load(routed_grad_ptr + rows * K + slot, mask=is_routed, other=0.0).to(tl.float32)
    if S > 0:
        grad += tl.load(shared_grad_ptr + rows * S + (slot - K), mask=is_shared, other=0.0).to(tl.float32)
    logit = tl.load(logits_ptr + rows * stride + column, mask=slot < K + S, other=MASKED).to(tl.float32)
    bias = tl.load(bias_ptr + column, mask=is_routed, other=0.0)

    # Nearly all of the gradient is zero: clear the rows as one run of memory, then write the few that are not.
    block_ptr = logits_grad_ptr + first_row * (N + S)
    if first_row + ROWS <= n_tokens:
        for start in range(0, ROWS * (N + S), BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(block_ptr + offsets, 0.0, mask=offsets < ROWS * (N + S))
    else:
        for start in range(0, ROWS * (N + S), BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            tl.store(block_ptr + offsets, 0.0, mask=offsets < (n_tokens - first_row) * (N + S))
    tl.debug_barrier()

    sigmoid = tl.where((logit > MASKED) & (bias > MASKED), sigmoid_or_nan(logit), 0.0)
    total = tl.sum(sigmoid, axis=1, keep_dims=True)
    share = sigmoid / tl.where(total > 0, total, 1.0)
    mean_grad = tl.sum(share * grad, axis=1, keep_dims=True)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)
    logit_grad = scale * share * (1.0 - sigmoid) * (grad - mean_grad)
    tl.store(logits_grad_ptr + rows * (N + S) + column, logit_grad, mask=exists & (slot < K + S))
    tl.store(scale_grad_ptr + rows, route_scale * mean_grad, mask=exists)


@functools.cache
def _topk_config(n_experts: int, k: int, width: int, few_tokens: bool) -> tuple[int, Config]:
    rows, lanes, width, warps = row_layout(n_experts, k, width, few_tokens)
    return rows, Config((n_experts, k, rows, lanes, width), warps)


@functools.cache
def _gate_config(n_experts: int, n_shared: int, k: int, width: int, few_tokens: bool) -> tuple[int, Config]:
    rows, lanes, width, warps = row_layout(n_experts, k, width, few_tokens)
    return rows, Config((n_experts, n_shared, k, rows, lanes, width), warps)


def _is_portable(tensor: torch.Tensor, forced: bool) -> bool:
    return forced or not (tensor.is_cuda or INTERPRETED)


def topk_gate(scores: torch.Tensor, k: int, force_portable: bool, indices: torch.Tensor) -> None:
    scores = unit_column_stride(scores)
    if _is_portable(scores, force_portable):
        portable.topk_gate(scores, k, indices)
        return
    n_tokens, n_experts = scores.shape
    rows, config = _topk_config(n_experts, k, vector_width(scores, n_experts), n_tokens < _FEW_TOKENS)
    launch(_topk_kernel, cdiv(n_tokens, rows), (scores, indices), (n_tokens, scores.stride(0)), config)


def gate_forward(
    logits: torch.Tensor,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
    k: int,
    n_shared: int,
    route_scale: float,
    force_portable: bool,
    routed: torch.Tensor,
    indices: torch.Tensor,
    shared: torch.Tensor,
) -> None:
    logits = unit_column_stride(logits)
    n_tokens, n_columns = logits.shape
    n_experts = n_columns - n_shared
    bias = bias.contiguous()
    tensors = (logits, global_scale, bias, routed, indices, shared)
    numbers = (n_tokens, logits.stride(0), route_scale)
    if _is_portable(logits, force_portable):
        portable.gate_forward(tensors, numbers, n_experts, n_shared, k)
        return
    width = 1 if bias.data_ptr() & 15 else vector_width(logits, n_experts)
    rows, config = _gate_config(n_experts, n_shared, k, width, n_tokens < _FEW_TOKENS)
    launch(_gate_kernel, cdiv(n_tokens, rows), tensors, numbers, config)


def gate_backward(
    logits: torch.Tensor,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
    indices: torch.Tensor,
    routed_grad: torch.Tensor,
    shared_grad: torch.Tensor,
    route_scale: float,
    logits_grad: torch.Tensor,
    scale_grads: torch.Tensor,
) -> None:
    logits = unit_column_stride(logits)
    n_tokens, n_columns = logits.shape
    k, n_shared = indices.shape[1], shared_grad.shape[1]
    rows = 16
    inputs = (logits, global_scale, bias.contiguous(), indices, routed_grad.contiguous(), shared_grad.contiguous())
    config = Config((n_columns - n_shared, n_shared, k, rows, next_power_of_2(k + n_shared), 1024), 4)
    numbers = (n_tokens, logits.stride(0), route_scale)
    launch(_gate_backward_kernel, cdiv(n_tokens, rows), (*inputs, logits_grad, scale_grads), numbers, config)
