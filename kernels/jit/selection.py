"""Exact, stable top-k of short rows, held in registers.

A few lanes of a warp share a row. A row is a tuple of [rows, lanes] tensors, one for each register, so any expert
count fits without padding to a power of two, and most of the work needs no talk between lanes.

A key is a score's distance below the best score, in float32 steps, with its register's number in the low bits.
Keys are distinct within a lane, so the next one is `min(key - floor)`: those already taken wrap around and lose.
That is one instruction for each score and round on Hopper, and nothing is rounded. With 32 registers the distance
has 27 bits, a window that spans a factor of 65,536. If a row's top k leave the window, or reach zero or a masked
score, its program starts again with a window that moves.
"""

import functools

import torch
import triton
import triton.language as tl

from .launch import INTERPRETED, WARP_SIZE, cdiv, next_power_of_2
from .ptx import add_min

MASKED = tl.constexpr(float("-inf"))
_INFINITY_BITS = tl.constexpr(0x7F800000)


def vector_width(matrix: torch.Tensor, n_experts: int) -> int:
    """How many neighbouring scores a lane can fetch with one aligned load."""
    if matrix.data_ptr() & 15:
        return 1
    sizes = matrix.stride(0) | n_experts | 4
    return sizes & -sizes


@functools.cache
def row_layout(n_experts: int, k: int, width: int, few_tokens: bool) -> tuple[int, int, int, int]:
    """Rows a program, lanes a row, scores a load and warps a program."""
    lanes = next_power_of_2(cdiv(n_experts, 48))
    lanes = max(lanes, 4 if n_experts <= 48 else 8, next_power_of_2(k) // 4)
    if few_tokens:
        lanes = max(lanes, min(32, next_power_of_2(n_experts)))
    while width > 1 and cdiv(n_experts, lanes * width) * width > 1.15 * cdiv(n_experts, lanes):
        width //= 2
    # The interpreter's time goes by programs, not by rows.
    rows = 64 if INTERPRETED else max(1, WARP_SIZE // lanes)
    return rows, lanes, width, max(1, lanes // WARP_SIZE)


@triton.jit
def load_row(row_ptr, N: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr):
    """Columns 0 to N of the rows at `row_ptr` [rows, 1], as float32 registers; -inf past the end."""
    registers = ()
    for start in tl.static_range(0, N, LANES * WIDTH):
        columns = start + tl.arange(0, LANES * WIDTH)[None, :]
        if start + LANES * WIDTH <= N:
            chunk = tl.load(row_ptr + columns).to(tl.float32)
        else:
            chunk = tl.load(row_ptr + columns, mask=columns < N, other=MASKED).to(tl.float32)
        if WIDTH == 1:
            registers += (chunk,)
        elif WIDTH == 2:
            first, second = tl.split(tl.reshape(chunk, (chunk.shape[0], LANES, 2)))
            registers += (first, second)
        else:
            even, odd = tl.split(tl.reshape(chunk, (chunk.shape[0], LANES, 2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            registers += (first, second, third, fourth)
    return registers


@triton.constexpr_function
def _span(registers):
    """The power of two that a key's distance is multiplied by."""
    return max(4, 1 << (registers - 1).bit_length())


@triton.jit
def _keys(distances, window):
    """Distances of `window` or more become equal, and come after every other."""
    keys = ()
    for register in tl.static_range(len(distances)):
        keys += (tl.minimum(distances[register], window) * _span(len(distances)) + register,)
    return keys


@triton.jit
def _next(keys, taken):
    """Each lane's smallest key from `-taken` on, or all ones."""
    even = taken - 1
    odd = even  # two chains halve the wait for results
    for register in tl.static_range(len(keys)):
        if register % 2 == 0:
            even = add_min(keys[register], taken, even)
        else:
            odd = add_min(keys[register], taken, odd)
    return tl.minimum(even, odd) - taken


@triton.jit
def _best(head, WIDTH: tl.constexpr):
    """The row's smallest key, less the bits that order the scores of one load: the lane ranks above those."""
    return tl.min(head | (WIDTH - 1), axis=1, keep_dims=True)


@triton.jit
def _take(chosen, rank, head, best, taken, SPAN: tl.constexpr, WIDTH: tl.constexpr):
    """Give `rank` to the lowest column among the lanes that hold `best`, and move that lane on."""
    LANES: tl.constexpr = head.shape[1]
    lane = tl.arange(0, LANES)[None, :]
    register = (head & (SPAN - 1)).to(tl.int32)
    column = (register & -WIDTH) * LANES + lane * WIDTH + (register & (WIDTH - 1))
    winner = tl.min(tl.where((head | (WIDTH - 1)) == best, column, 1 << 30), axis=1, keep_dims=True)
    updated = ()
    for part in tl.static_range(len(chosen)):
        updated += (tl.where(lane == rank - part * LANES, winner, chosen[part]),)
    return updated, tl.where(column == winner, head ^ 0xFFFFFFFF, taken)


@triton.jit
def _any(flags):
    """Whether a flag [rows, 1] is set."""
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _depth(score):
    """Float32 steps below +inf. NaN counts as -inf, and -0.0 as +0.0."""
    bits = tl.where(score > MASKED, score, MASKED).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits & 0x7FFFFFFF, -bits) + _INFINITY_BITS).to(tl.uint32, bitcast=True)


@triton.jit
def _window_at(depths, top):
    window = tl.minimum(0xFF000001 - top, 2**32 // _span(len(depths)) - 2)
    distances = ()
    for register in tl.static_range(len(depths)):
        distances += (depths[register] - top,)
    return _keys(distances, window), window


@triton.jit
def _select_with_moving_window(scores, chosen, K: tl.constexpr, WIDTH: tl.constexpr):
    SPAN: tl.constexpr = _span(len(scores))
    depths = ()
    for register in tl.static_range(len(scores)):
        depths += (_depth(scores[register]),)
    taken = tl.zeros(scores[0].shape, tl.uint32)
    top = tl.min(_next(depths, taken), axis=1, keep_dims=True)
    keys, window = _window_at(depths, top)
    for rank in range(K):
        head = _next(keys, taken)
        best = _best(head, WIDTH)
        used_up = best >= window * SPAN
        if _any(used_up):
            top = tl.where(used_up, tl.min(_next(depths, 0 - (top + window)), axis=1, keep_dims=True), top)
            taken = tl.where(used_up, 0, taken)
            keys, window = _window_at(depths, top)
            head = _next(keys, taken)
            best = _best(head, WIDTH)
        chosen, taken = _take(chosen, rank, head, best, taken, SPAN, WIDTH)
    return chosen


@triton.jit
def select(scores, K: tl.constexpr, WIDTH: tl.constexpr):
    """The columns of the K best scores: part p of the result holds rank `p * lanes + lane`."""
    SPAN: tl.constexpr = _span(len(scores))
    LANES: tl.constexpr = scores[0].shape[1]
    top = tl.full(scores[0].shape, MASKED, tl.float32)
    for register in tl.static_range(len(scores)):
        top = tl.maximum(top, scores[register])
    top = tl.max(top, axis=1, keep_dims=True)

    # Floats of one sign are ordered as their bits are, or in reverse. The window ends before zero and before -inf,
    # so the other sign and NaN fall outside it.
    top_bits = top.to(tl.uint32, bitcast=True)
    magnitude = top_bits & 0x7FFFFFFF
    window = tl.where(top < 0, 0x7F800000 - magnitude, tl.where(top > 0, magnitude, 0))
    window = tl.minimum(window, 2**32 // SPAN - 2)
    direction = tl.where(top < 0, 1, -1).to(tl.uint32, bitcast=True)
    origin = 0 - top_bits * direction
    distances = ()
    for register in tl.static_range(len(scores)):
        distances += (scores[register].to(tl.uint32, bitcast=True) * direction + origin,)
    keys = _keys(distances, window)

    chosen = ()
    for _ in tl.static_range(0, K, LANES):
        chosen += (tl.zeros(scores[0].shape, tl.int32),)
    taken = tl.zeros(scores[0].shape, tl.uint32)
    best = top_bits
    for rank in tl.range(K, loop_unroll_factor=K if K <= 10 else 2):
        head = _next(keys, taken)
        best = _best(head, WIDTH)
        chosen, taken = _take(chosen, rank, head, best, taken, SPAN, WIDTH)
    if _any(best >= window * SPAN):
        chosen = _select_with_moving_window(scores, chosen, K, WIDTH)
    return chosen
