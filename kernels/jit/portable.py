"""The router as a plain fused loop, for Triton accelerators other than NVIDIA's and AMD's.

It asks little of a compiler: no inline assembly, `tl.sigmoid`, unsigned integers, tuples or branches on data, and
int64 offsets. Each round takes a row's maximum, then the lowest column that holds it.
"""

import triton
import triton.language as tl

from .launch import INTERPRETED, Plan, next_power_of_2, plan

_MASKED = tl.constexpr(float("-inf"))


@triton.jit
def _select(scores, K: tl.constexpr, RANKS: tl.constexpr):
    """The columns [rows, RANKS] of the K best scores."""
    BLOCK: tl.constexpr = scores.shape[1]
    columns = tl.arange(0, BLOCK)[None, :]
    ranks = tl.arange(0, RANKS)[None, :]
    # Integers in the scores' order leave room below -inf for the columns already taken.
    bits = tl.where(scores > _MASKED, scores, _MASKED).to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    chosen = tl.zeros((scores.shape[0], RANKS), tl.int32)
    for rank in range(K):
        winner = tl.min(tl.where(order == tl.max(order, axis=1)[:, None], columns, BLOCK), axis=1)[:, None]
        chosen = tl.where(ranks == rank, winner, chosen)
        order = tl.where(columns == winner, -0x7FFFFFFF, order)
    return chosen


@triton.jit
def _sigmoid_or_zero(logit):
    return tl.where(logit > _MASKED, 1.0 / (1.0 + tl.exp(-logit)), 0.0)


@triton.jit
def _topk_kernel(
    scores_ptr,
    indices_ptr,
    n_tokens,
    stride,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    ranks = tl.arange(0, RANKS)[None, :]
    exists = rows < n_tokens
    scores = tl.load(scores_ptr + rows * stride + columns, mask=exists & (columns < N), other=_MASKED)
    chosen = _select(scores.to(tl.float32), K, RANKS)
    tl.store(indices_ptr + rows * K + ranks, chosen.to(tl.int64), mask=exists & (ranks < K))


@triton.jit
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
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    ranks = tl.arange(0, RANKS)[None, :]
    exists = rows < n_tokens
    row_ptr = logits_ptr + rows * stride
    logits = tl.load(row_ptr + columns, mask=exists & (columns < N), other=_MASKED).to(tl.float32)
    bias = tl.load(bias_ptr + columns, mask=columns < N, other=0.0)
    chosen = _select(tl.where(logits > _MASKED, _sigmoid_or_zero(logits) + bias, _MASKED), K, RANKS)

    is_routed = exists & (ranks < K)
    is_shared = exists & (ranks < S)
    routed = _sigmoid_or_zero(tl.load(row_ptr + chosen, mask=is_routed, other=_MASKED).to(tl.float32))
    routed = tl.where(tl.load(bias_ptr + chosen) > _MASKED, routed, 0.0)
    shared = _sigmoid_or_zero(tl.load(row_ptr + N + ranks, mask=is_shared, other=_MASKED).to(tl.float32))
    total = tl.sum(routed + shared, axis=1)[:, None]
    total = tl.where(total > 0, total, 1.0)
    scale = route_scale * tl.load(global_scale_ptr).to(tl.float32)
    tl.store(indices_ptr + rows * K + ranks, chosen, mask=is_routed)
    tl.store(routed_ptr + rows * K + ranks, routed / total * scale, mask=is_routed)
    tl.store(shared_ptr + rows * S + ranks, shared / total * scale, mask=is_shared)


def _tile(n_experts: int) -> tuple[int, int, int]:
    """Rows a program, columns and warps."""
    block = next_power_of_2(n_experts)
    return 64 if INTERPRETED else max(1, 256 // block), block, max(1, block // 2048)


def topk_plan(n_experts: int, k: int) -> tuple[int, Plan]:
    rows, block, warps = _tile(n_experts)
    return rows, plan(_topk_kernel, (n_experts, k, rows, block, next_power_of_2(k)), warps)


def gate_plan(n_experts: int, n_shared: int, k: int) -> tuple[int, Plan]:
    rows, block, warps = _tile(n_experts)
    return rows, plan(_gate_kernel, (n_experts, n_shared, k, rows, block, next_power_of_2(max(k, n_shared))), warps)
