"""The router's kernels."""

import functools

import torch
import triton
import triton.language as tl

from . import portable
from .launch import INTERPRETED, Plan, cdiv, launches_early, next_power_of_2, plan, unit_column_stride
from .ptx import sigmoid_or_nan, wait_for_inputs
from .rows import MASKED, load_rows, row_layout
from .selection import select_anywhere, select_near

# Below this, rows spread over whole warps: the GPU is not full, and only the time of one row counts.
_FEW_TOKENS = 4096
_BACKWARD_TILE = (8, 1)  # rows a program, and warps
# Where the quick selection fails, rows are loaded again: to hold on to them would take a third more registers. The
# cache hints mean the same, but keep the compiler from merging the loads.
_FIRST_TIME = tl.constexpr("")
_SECOND_TIME = tl.constexpr(".ca")


@triton.jit
def _program_rows(n_tokens, ROWS: tl.constexpr):
    """This program's first row, its rows [ROWS, 1], and which exist. The rest repeat the last: loads need no mask."""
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
    EARLY_LAUNCH: tl.constexpr,
):
    first, rows, exists = _program_rows(n_tokens, ROWS)
    wait_for_inputs(EARLY_LAUNCH)
    scores = load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, _FIRST_TIME)
    chosen, failed = select_near(scores, N, K, WIDTH)
    if failed:
        again = load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, _SECOND_TIME)
        chosen = select_anywhere(again, N, K, WIDTH)
    for part in tl.static_range(len(chosen)):
        rank = part * LANES + tl.arange(0, LANES)[None, None, :]
        tl.store(indices_ptr + rows * K + rank, chosen[part].to(tl.int64), mask=exists & (rank < K))


@triton.jit
def _gather(pointers, mask):
    """Float32 values, or -inf. Loaded flat, as Triton would deal scattered loads out to threads in another order."""
    flat_mask = tl.ravel(tl.broadcast_to(mask, pointers.shape))
    return tl.reshape(tl.load(tl.ravel(pointers), mask=flat_mask, other=MASKED).to(tl.float32), pointers.shape)


@triton.jit
def _scores(
    logits_ptr,
    bias_ptr,
    first,
    last,
    stride,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    CACHE: tl.constexpr,
):
    logits = load_rows(logits_ptr, first, last, stride, N, ROWS, LANES, WIDTH, CACHE)
    biases = load_rows(bias_ptr, 0, 0, 0, N, ROWS, LANES, WIDTH, CACHE)
    scores = ()
    for index in tl.static_range(len(logits)):
        scores += (sigmoid_or_nan(logits[index]) + biases[index],)
    return scores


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
    EARLY_LAUNCH: tl.constexpr,
):
    first, rows, exists = _program_rows(n_tokens, ROWS)
    lane = tl.arange(0, LANES)[None, None, :]
    row_ptr = logits_ptr + rows[None] * stride
    wait_for_inputs(EARLY_LAUNCH)
    scores = _scores(logits_ptr, bias_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, _FIRST_TIME)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)
    shared = ()
    for start in tl.static_range(0, S, LANES):
        logit = _gather(row_ptr + N + start + lane, start + lane < S)
        shared += (tl.where(logit > MASKED, sigmoid_or_nan(logit), 0.0),)

    chosen, failed = select_near(scores, N, K, WIDTH)
    weighted = ()
    for part in tl.static_range(len(chosen)):
        weighted += (tl.broadcast_to(part * LANES + lane < K, chosen[part].shape),)
    if failed:  # only then can a masked expert be among the chosen
        again = _scores(logits_ptr, bias_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, _SECOND_TIME)
        chosen = select_anywhere(again, N, K, WIDTH)
        unmasked = ()
        for part in tl.static_range(len(chosen)):
            has_bias = _gather(bias_ptr + chosen[part], weighted[part]) > MASKED
            unmasked += (_gather(row_ptr + chosen[part], has_bias) > MASKED,)
        weighted = unmasked

    routed = ()
    total = tl.zeros((1, ROWS, LANES), tl.float32)
    for part in tl.static_range(len(chosen)):
        routed += (tl.where(weighted[part], sigmoid_or_nan(_gather(row_ptr + chosen[part], weighted[part])), 0.0),)
        total += routed[part]
    for part in tl.static_range(len(shared)):
        total += shared[part]
    total = tl.sum(total, axis=2, keep_dims=True)
    half_inverse = 0.5 / tl.where(total > 0, total, 1.0)  # the whole inverse of the least sum, 2^-128, is not finite

    for part in tl.static_range(len(chosen)):
        rank = part * LANES + lane
        tl.store(indices_ptr + rows * K + rank, chosen[part], mask=exists & (rank < K))
        tl.store(routed_ptr + rows * K + rank, routed[part] * half_inverse * (2 * scale), mask=exists & (rank < K))
    for part in tl.static_range(len(shared)):
        expert = part * LANES + lane
        tl.store(shared_ptr + rows * S + expert, shared[part] * half_inverse * (2 * scale), mask=exists & (expert < S))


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


def _needs_portable(device: torch.device) -> bool:
    return device.type != "cuda" and not INTERPRETED


@functools.cache
def _topk_plan(
    n: int, k: int, phase: int, few_tokens: bool, device: torch.device, force_portable: bool
) -> tuple[int, Plan]:
    """Rows a program, and the plan. All that can be is worked out once: at 512 tokens, Python decides the speed."""
    if force_portable or _needs_portable(device):
        return portable.topk_plan(n, k)
    rows, lanes, width, warps = row_layout(n, k, phase, few_tokens)
    return rows, plan(_topk_kernel, (n, k, rows, lanes, width, launches_early(device)), warps)


@functools.cache
def _gate_plan(
    n: int, n_shared: int, k: int, phase: int, few_tokens: bool, device: torch.device, force_portable: bool
) -> tuple[int, Plan]:
    if force_portable or _needs_portable(device):
        return portable.gate_plan(n, n_shared, k)
    rows, lanes, width, warps = row_layout(n, k, phase, few_tokens)
    return rows, plan(_gate_kernel, (n, n_shared, k, rows, lanes, width, launches_early(device)), warps)


def topk_gate(scores: torch.Tensor, k: int, force_portable: bool, indices: torch.Tensor) -> None:
    stride, column_stride = scores.stride()
    n_tokens, n_experts = scores.shape
    if column_stride != 1:
        scores, stride = scores.contiguous(), n_experts
    phase = 1 if scores.data_ptr() & 15 else stride & 3
    rows, topk = _topk_plan(n_experts, k, phase, n_tokens < _FEW_TOKENS, scores.device, force_portable)
    topk.launch(cdiv(n_tokens, rows), (scores, indices), (n_tokens, stride))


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
    logits, bias = unit_column_stride(logits), bias.contiguous()
    n_tokens, n_columns = logits.shape
    stride = logits.stride(0)
    phase = 1 if (logits.data_ptr() | bias.data_ptr()) & 15 else stride & 3
    few_tokens = n_tokens < _FEW_TOKENS
    rows, gate = _gate_plan(n_columns - n_shared, n_shared, k, phase, few_tokens, logits.device, force_portable)
    tensors = (logits, global_scale, bias, routed, indices, shared)
    gate.launch(cdiv(n_tokens, rows), tensors, (n_tokens, stride, route_scale))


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
    rows, warps = _BACKWARD_TILE
    inputs = (logits, global_scale, bias.contiguous(), indices, routed_grad.contiguous(), shared_grad.contiguous())
    constants = (n_columns - n_shared, n_shared, k, rows, next_power_of_2(k + n_shared), 256)
    numbers = (n_tokens, logits.stride(0), route_scale)
    plan(_gate_backward_kernel, constants, warps).launch(
        cdiv(n_tokens, rows), (*inputs, logits_grad, scale_grads), numbers
    )
