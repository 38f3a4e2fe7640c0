"""The kernel of `topk_gate`."""

import functools

import torch
import triton
import triton.language as tl

from . import layout, portable
from .launch import Plan, cdiv, unit_column_stride
from .layout import QUEUES, TOURNAMENT
from .ptx import wait_for_inputs
from .rows import FIRST_TIME, SECOND_TIME, load_rows, program_rows
from .selection import any_of, select_anywhere, select_near
from .tournament import play_anywhere, play_near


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
    SELECTION: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
):
    first, rows, exists = program_rows(n_tokens, ROWS)
    wait_for_inputs(EARLY_LAUNCH)
    if SELECTION == TOURNAMENT:
        source = (tl.broadcast_to(scores_ptr + rows[None] * stride, (1, ROWS, LANES)),)
        column, doubts = play_near(source, N, K, WIDTH)
        if any_of(doubts):
            column = play_anywhere(source, N, WIDTH)
        chosen = (column,)
    elif SELECTION == QUEUES:
        scores = load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, FIRST_TIME)
        chosen, failed = select_near(scores, N, K, WIDTH)
        if failed:
            again = load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, SECOND_TIME)
            chosen = select_anywhere(again, N, K, WIDTH)
    else:
        scores = load_rows(scores_ptr, first, n_tokens - 1, stride, N, ROWS, LANES, WIDTH, FIRST_TIME)
        chosen = select_anywhere(scores, N, K, WIDTH)
    for part in tl.static_range(len(chosen)):
        rank = part * LANES + tl.arange(0, LANES)[None, None, :]
        tl.store(indices_ptr + rows * K + rank, chosen[part].to(tl.int64), mask=exists & (rank < K))


@functools.cache
def _plan(n: int, k: int, phase: int, tier: int, device: torch.device, force_portable: bool) -> tuple[int, Plan]:
    if force_portable or layout.needs_portable(device):
        return portable.topk_plan(n, k)
    return layout.router_plan(_topk_kernel, (n, k), phase, tier, device)


def topk_gate(scores: torch.Tensor, k: int, force_portable: bool, indices: torch.Tensor) -> None:
    scores = unit_column_stride(scores)
    n_tokens, n_experts = scores.shape
    rows, topk = _plan(
        n_experts, k, layout.row_phase(scores), layout.token_tier(n_tokens), scores.device, force_portable
    )
    topk.launch(cdiv(n_tokens, rows), (scores, indices), (n_tokens, scores.stride(0)))
