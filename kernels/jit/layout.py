"""Which selection the router's kernels run, and how they share rows out among lanes. Tuned on an H200."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from . import tournament
from .launch import INTERPRETED, WARP_SIZE, Plan, cdiv, launches_early, next_power_of_2, plan

# The first two try 32-bit keys, and start again the general way where those fail.
TOURNAMENT, QUEUES, GENERAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# With more, a multiprocessor holds fewer than its 32 programs, and 16,384 tokens need a second wave.
_TOURNAMENT_REGISTERS = 64


class _Layout(NamedTuple):
    selection: tl.constexpr
    lanes: int  # that share a row
    warps: int = 1


def needs_portable(device: torch.device) -> bool:
    return device.type != "cuda" and not INTERPRETED


def row_phase(matrix: torch.Tensor) -> int:
    """The row stride modulo 4, or 1 if the first row is not aligned."""
    return 1 if matrix.data_ptr() & 15 else matrix.stride(0) & 3


def token_tier(n_tokens: int) -> int:
    """The least token count that is laid out as this one is: 0, 2,048, 4,096 or 8,192."""
    return 0 if n_tokens < 2048 else min(8192, 1 << n_tokens.bit_length() - 1)


def _layout(n_columns: int, k: int, tier: int) -> _Layout:
    """Until the GPU is full, only the time of one row counts: keys save little of it, and double it when they fail."""
    # The tournament takes as long for any k, so a smaller k needs more tokens; up to 4, the queues are quicker.
    if n_columns in tournament.COLUMNS and 4 < k <= tournament.LANES.value and tier >= (2048 if k > 6 else 4096):
        return _Layout(TOURNAMENT, tournament.LANES.value)
    lanes = max(next_power_of_2(cdiv(n_columns, 48)), 4 if n_columns <= 128 else 8, next_power_of_2(k) // 4)
    if tier < 4096:
        lanes = max(lanes, min(32, next_power_of_2(n_columns)))
        # Programs start at 0.6 ns each, which would outlast programs of one row.
        return _Layout(GENERAL, lanes, warps=max(1, lanes // 8)) if n_columns <= 512 else _Layout(QUEUES, lanes)
    if tier < 8192 and n_columns <= 128:
        return _Layout(GENERAL, max(8, lanes))
    return _Layout(QUEUES, lanes)


def router_plan(kernel: Any, sizes: tuple[int, ...], phase: int, tier: int, device: torch.device) -> tuple[int, Plan]:
    """Rows a program, and the plan. `sizes` are the kernel's first constants, from the column count to k."""
    n_columns, k = sizes[0], sizes[-1]
    selection, lanes, warps = _layout(n_columns, k, tier)
    plays = selection is TOURNAMENT
    width = math.gcd(n_columns, phase, 4)  # columns a load
    while not plays and width > 1 and cdiv(n_columns, lanes * width) * width > 1.1 * cdiv(n_columns, lanes):
        width //= 2
    warps = max(warps, lanes // WARP_SIZE)
    rows = 64 if INTERPRETED else warps * WARP_SIZE // lanes  # the interpreter's time goes by programs, not by rows
    constants = (*sizes, rows, lanes, width, selection.value, launches_early(device))
    return rows, plan(kernel, constants, warps, _TOURNAMENT_REGISTERS if plays else 0)
