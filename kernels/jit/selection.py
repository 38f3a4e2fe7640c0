"""Exact, stable top-k of short rows, held in registers.

A few lanes of a warp share a row, so most of the work needs no talk between lanes. Scores are a tuple of blocks
[registers, rows, lanes], so that any expert count fits without padding to a power of two.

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
from .ptx import least_sum

MASKED = tl.constexpr(float("-inf"))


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


@triton.constexpr_function
def _block_start(total, size):
    """Where the block of `size` starts when `total` is cut into powers of two, the largest first."""
    return total & -(2 * size)


@triton.constexpr_function
def _span(registers):
    """The power of two that a key's distance is multiplied by."""
    return max(4, 1 << (registers - 1).bit_length())


@triton.jit
def load_rows(
    base_ptr, first, last, stride, N: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr
):
    """N columns of ROWS rows from `first` on, as float32 blocks. Rows past `last` repeat it; columns past N are -inf."""
    LOADS: tl.constexpr = (N + LANES * WIDTH - 1) // (LANES * WIDTH)
    blocks = ()
    for bit in tl.static_range(6, -1, -1):
        if LOADS & (1 << bit):
            blocks += (_load_block(base_ptr, first, last, stride, N, ROWS, LANES, WIDTH, LOADS, 1 << bit),)
    return blocks


@triton.jit
def _load_block(
    base_ptr,
    first,
    last,
    stride,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    LOADS: tl.constexpr,
    SIZE: tl.constexpr,
):
    # Triton deals a matrix out to threads line by line, as wide as it knows the alignment to be. So a line is one
    # load of one row, rows take turns, and the alignment is stated as no more than WIDTH.
    START: tl.constexpr = _block_start(LOADS, SIZE)
    ALIGNMENT: tl.constexpr = WIDTH * base_ptr.dtype.element_ty.primitive_bitwidth // 8
    line = tl.arange(0, SIZE * ROWS)[:, None]
    columns = (line // ROWS + START) * (LANES * WIDTH) + tl.arange(0, LANES * WIDTH)[None, :]
    pointers = tl.multiple_of(base_ptr + (tl.minimum(first + line % ROWS, last) * stride + columns), (1, ALIGNMENT))
    if (START + SIZE) * LANES * WIDTH <= N:  # noqa: SIM108 - Triton decides only a statement at compile time
        lines = tl.load(pointers)
    else:
        lines = tl.load(pointers, mask=columns < N, other=MASKED)
    block = tl.permute(tl.reshape(lines.to(tl.float32), (SIZE, ROWS, LANES, WIDTH)), (0, 3, 1, 2))
    return tl.reshape(block, (SIZE * WIDTH, ROWS, LANES))


@triton.jit
def _keys(blocks, direction, origin, window, REGISTERS: tl.constexpr):
    """Keys for the distances `blocks * direction + origin`. From `window` on they are equal, and come last."""
    keys = ()
    for index in tl.static_range(len(blocks)):
        distances = blocks[index].to(tl.uint32, bitcast=True) * direction + origin
        register = tl.arange(0, distances.shape[0])[:, None, None] + _block_start(REGISTERS, distances.shape[0])
        keys += (tl.minimum(distances, window) * _span(REGISTERS) + register.to(tl.uint32),)
    return keys


@triton.jit
def _next(keys, taken):
    """Each lane's smallest key from `-taken` on, or all ones."""
    gap = taken - 1
    for index in tl.static_range(len(keys)):
        gap = tl.minimum(gap, least_sum(keys[index], taken))
    return gap - taken


@triton.jit
def _best(head, WIDTH: tl.constexpr):
    """The row's smallest key, less the bits that order the scores of one load: the lane ranks above those."""
    return tl.min(head | (WIDTH - 1), axis=2, keep_dims=True)


@triton.jit
def _take(chosen, rank, head, best, taken, SPAN: tl.constexpr, WIDTH: tl.constexpr):
    """Give `rank` to the lowest column among the lanes that hold `best`, and move that lane on."""
    LANES: tl.constexpr = head.shape[2]
    lane = tl.arange(0, LANES)[None, None, :]
    register = (head & (SPAN - 1)).to(tl.int32)
    column = (register & -WIDTH) * LANES + lane * WIDTH + (register & (WIDTH - 1))
    winner = tl.min(tl.where((head | (WIDTH - 1)) == best, column, 1 << 30), axis=2, keep_dims=True)
    updated = ()
    for part in tl.static_range(len(chosen)):
        updated += (tl.where(lane == rank - part * LANES, winner, chosen[part]),)
    return updated, tl.where(column == winner, head ^ 0xFFFFFFFF, taken)


@triton.jit
def _any(flags):
    """Whether any of `flags` [1, rows, 1] is set."""
    return tl.max(tl.max(tl.max(flags.to(tl.int32), axis=2), axis=1), axis=0) != 0


@triton.jit
def _select_with_moving_window(scores, chosen, K: tl.constexpr, WIDTH: tl.constexpr, REGISTERS: tl.constexpr):
    SPAN: tl.constexpr = _span(REGISTERS)
    WINDOW: tl.constexpr = 2**32 // SPAN - 2
    # A depth counts float32 steps below +inf. NaN becomes -inf, the deepest, and -0.0 becomes +0.0.
    depths = ()
    for index in tl.static_range(len(scores)):
        bits = tl.where(scores[index] > MASKED, scores[index], MASKED).to(tl.int32, bitcast=True)
        depths += ((tl.where(bits < 0, bits & 0x7FFFFFFF, -bits) + 0x7F800000).to(tl.uint32, bitcast=True),)

    taken = tl.zeros(chosen[0].shape, tl.uint32)
    top = tl.min(_next(depths, taken), axis=2, keep_dims=True)
    window = tl.minimum(0xFF000001 - top, WINDOW)  # it ends with -inf, or depths above the top would wrap into it
    keys = _keys(depths, 1, 0 - top, window, REGISTERS)
    for rank in range(K):
        head = _next(keys, taken)
        best = _best(head, WIDTH)
        used_up = best >= window * SPAN
        if _any(used_up):
            top = tl.where(used_up, tl.min(_next(depths, 0 - (top + window)), axis=2, keep_dims=True), top)
            window = tl.minimum(0xFF000001 - top, WINDOW)
            keys = _keys(depths, 1, 0 - top, window, REGISTERS)
            taken = tl.where(used_up, 0, taken)
            head = _next(keys, taken)
            best = _best(head, WIDTH)
        chosen, taken = _take(chosen, rank, head, best, taken, SPAN, WIDTH)
    return chosen


@triton.jit
def select(scores, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr):
    """The columns of the K best scores, in parts [1, rows, lanes]: part p holds the ranks `p * lanes + lane`."""
    ROWS: tl.constexpr = scores[0].shape[1]
    LANES: tl.constexpr = scores[0].shape[2]
    REGISTERS: tl.constexpr = (N + LANES * WIDTH - 1) // (LANES * WIDTH) * WIDTH
    SPAN: tl.constexpr = _span(REGISTERS)
    top = tl.max(scores[0], axis=0, keep_dims=True)
    for index in tl.static_range(1, len(scores)):
        top = tl.maximum(top, tl.max(scores[index], axis=0, keep_dims=True))
    top = tl.max(top, axis=2, keep_dims=True)

    # Floats of one sign are ordered as their bits are, or in reverse. The window ends before zero and before -inf,
    # so the other sign and NaN fall outside it.
    top_bits = top.to(tl.uint32, bitcast=True)
    magnitude = top_bits & 0x7FFFFFFF
    window = tl.where(top < 0, 0x7F800000 - magnitude, tl.where(top > 0, magnitude, 0))
    window = tl.minimum(window, 2**32 // SPAN - 2)
    direction = tl.where(top < 0, 1, -1).to(tl.uint32, bitcast=True)
    keys = _keys(scores, direction, 0 - top_bits * direction, window, REGISTERS)

    chosen = ()
    for _ in tl.static_range(0, K, LANES):
        chosen += (tl.zeros((1, ROWS, LANES), tl.int32),)
    taken = tl.zeros((1, ROWS, LANES), tl.uint32)
    best = top_bits
    for rank in tl.range(K, loop_unroll_factor=K if K <= 10 else 2):
        head = _next(keys, taken)
        best = _best(head, WIDTH)
        chosen, taken = _take(chosen, rank, head, best, taken, SPAN, WIDTH)
    if _any(best >= window * SPAN):
        chosen = _select_with_moving_window(scores, chosen, K, WIDTH, REGISTERS)
    return chosen
