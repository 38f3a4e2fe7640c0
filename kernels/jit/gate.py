"""The kernels of `sigmoid_gate_topk_renorm`."""

import functools

import torch
import triton
import triton.language as tl

from . import layout, portable
from .launch import Plan, cdiv, next_power_of_2, plan, unit_column_stride
from .layout import QUEUES, TOURNAMENT
from .ptx import sigmoid, wait_for_inputs
from .rows import FIRST_TIME, MASKED, SECOND_TIME, load_rows, program_rows
from .selection import any_of, select_anywhere, select_near
from .tournament import play_anywhere, play_near

_BACKWARD_TILE = (8, 1)  # rows a program, and warps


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
        scores += (sigmoid(logits[index], True) + biases[index],)
    return scores


@triton.jit
def _chosen_logits(row_ptr, bias_ptr, chosen, K: tl.constexpr, MAY_BE_MASKED: tl.constexpr):
    """-inf for a masked expert, and for the ranks past K."""
    LANES: tl.constexpr = row_ptr.shape[2]
    logits = ()
    for part in tl.static_range(len(chosen)):
        is_rank = part * LANES + tl.arange(0, LANES)[None, None, :] < K
        logit = _gather(row_ptr + chosen[part], is_rank)
        if MAY_BE_MASKED:
            logit = tl.where((logit > MASKED) & (_gather(bias_ptr + chosen[part], is_rank) > MASKED), logit, MASKED)
        logits += (logit,)
    return logits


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
    SELECTION: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
):
    first, rows, exists = program_rows(n_tokens, ROWS)
    lane = tl.arange(0, LANES)[None, None, :]
    row_ptr = tl.broadcast_to(logits_ptr + rows[None] * stride, (1, ROWS, LANES))
    wait_for_inputs(EARLY_LAUNCH)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)
    shared = ()
    for start in tl.static_range(0, S, LANES):
        logit = _gather(row_ptr + N + start + lane, start + lane < S)
        shared += (tl.where(logit > MASKED, sigmoid(logit, False), 0.0),)

    if SELECTION == TOURNAMENT:
        expert, doubts = play_near((row_ptr, bias_ptr), N, K, WIDTH)
        chosen = (expert,)
        logits = _chosen_logits(row_ptr, bias_ptr, chosen, K, False)
        if any_of(doubts | ((lane < K) & (logits[0] == MASKED))):
            chosen = (play_anywhere((row_ptr, bias_ptr), N, WIDTH),)
            logits = _chosen_logits(row_ptr, bias_ptr, chosen, K, True)
    elif SELECTION == QUEUES:
        scores = _scores(logits_ptr, bias_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, FIRST_TIME)
        chosen, failed = select_near(scores, N, K, WIDTH)
        if failed:  # only then can a masked expert be among the chosen
            again = _scores(logits_ptr, bias_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, SECOND_TIME)
            chosen = select_anywhere(again, N, K, WIDTH)
            logits = _chosen_logits(row_ptr, bias_ptr, chosen, K, True)
        else:
            logits = _chosen_logits(row_ptr, bias_ptr, chosen, K, False)
    else:
        scores = _scores(logits_ptr, bias_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, FIRST_TIME)
        chosen = select_anywhere(scores, N, K, WIDTH)
        logits = _chosen_logits(row_ptr, bias_ptr, chosen, K, True)

    routed = ()
    total = tl.zeros((1, ROWS, LANES), tl.float32)
    for part in tl.static_range(len(chosen)):
        routed += (sigmoid(logits[part], False),)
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
    first_row, rows, exists = program_rows(n_tokens, ROWS)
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

    active = tl.where((logit > MASKED) & (bias > MASKED), sigmoid(logit, False), 0.0)
    total = tl.sum(active, axis=1, keep_dims=True)
    share = active / tl.where(total > 0, total, 1.0)
    mean_grad = tl.sum(share * grad, axis=1, keep_dims=True)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)
    logit_grad = scale * share * (1.0 - active) * (grad - mean_grad)
    tl.store(logits_grad_ptr + rows * (N + S) + column, logit_grad, mask=exists & (slot < K + S))
    tl.store(scale_grad_ptr + rows, route_scale * mean_grad, mask=exists)


@functools.cache
def _plan(
    n: int, n_shared: int, k: int, phase: int, tier: int, device: torch.device, force_portable: bool
) -> tuple[int, Plan]:
    if force_portable or layout.needs_portable(device):
        return portable.gate_plan(n, n_shared, k)
    return layout.router_plan(_gate_kernel, (n, n_shared, k), phase, tier, device)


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
    if bias.data_ptr() & 15:  # it is loaded four at a time
        bias = bias.clone()
    n_tokens, n_columns = logits.shape
    phase, tier = layout.row_phase(logits), layout.token_tier(n_tokens)
    rows, gate = _plan(n_columns - n_shared, n_shared, k, phase, tier, logits.device, force_portable)
    tensors = (logits, global_scale, bias, routed, indices, shared)
    gate.launch(cdiv(n_tokens, rows), tensors, (n_tokens, logits.stride(0), route_scale))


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
