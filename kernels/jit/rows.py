"""Short rows, held in registers.

A few lanes of a warp share a row, so most of the work needs no talk between lanes. A lane loads WIDTH neighbouring
columns at a time. Rows are a tuple of blocks [registers, rows, lanes], each a power of two of registers, so that no
column count needs padding to a power of two.
"""

import math

import triton
import triton.language as tl

from .launch import INTERPRETED, WARP_SIZE, cdiv, next_power_of_2

MASKED = tl.constexpr(float("-inf"))


def row_layout(n_columns: int, k: int, phase: int, few_rows: bool) -> tuple[int, int, int, int]:
    """Rows a program, lanes a row, columns a load, and warps a program.

    `phase` is the row stride modulo 4, or 1 if the first row is not aligned.
    """
    width = math.gcd(n_columns, phase, 4)
    lanes = max(next_power_of_2(cdiv(n_columns, 48)), 4 if n_columns <= 128 else 8, next_power_of_2(k) // 4)
    if few_rows:
        lanes = max(lanes, min(32, next_power_of_2(n_columns)))
    while width > 1 and cdiv(n_columns, lanes * width) * width > 1.1 * cdiv(n_columns, lanes):
        width //= 2
    # The interpreter's time goes by programs, not by rows.
    rows = 64 if INTERPRETED else max(1, WARP_SIZE // lanes)
    return rows, lanes, width, max(1, lanes // WARP_SIZE)


@triton.constexpr_function
def register_count(n_columns, lanes, width):
    return -(-n_columns // (lanes * width)) * width


@triton.constexpr_function
def block_start(total, size):
    """Where the block of `size` starts when `total` is cut into powers of two, the largest first."""
    return total & -(2 * size)


@triton.jit
def column_of(register, WIDTH: tl.constexpr):
    """The column that each lane holds in its `register` [1, rows, lanes]."""
    LANES: tl.constexpr = register.shape[2]
    return (register & -WIDTH) * LANES + tl.arange(0, LANES)[None, None, :] * WIDTH + (register & (WIDTH - 1))


@triton.jit
def load_rows(
    base_ptr,
    first,
    last,
    stride,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    CACHE: tl.constexpr,
):
    """N columns of ROWS rows from `first` on, in float32. Rows past `last` repeat it; columns past N are -inf."""
    LOADS: tl.constexpr = register_count(N, LANES, WIDTH) // WIDTH
    ALIGNMENT: tl.constexpr = WIDTH * base_ptr.dtype.element_ty.primitive_bitwidth // 8
    blocks = ()
    for bit in tl.static_range(5, -1, -1):
        if LOADS & (1 << bit):
            # Triton deals a matrix out to threads line by line, as wide as it knows the alignment to be. So a line
            # is one load of one row, rows take turns, and the alignment is stated as no more than WIDTH.
            line = tl.arange(0, ROWS << bit)[:, None]
            columns = (line // ROWS + block_start(LOADS, 1 << bit)) * (LANES * WIDTH)
            columns += tl.arange(0, LANES * WIDTH)[None, :]
            offsets = tl.minimum(first + line % ROWS, last) * stride + columns
            pointers = tl.multiple_of(base_ptr + offsets, (1, ALIGNMENT))
            if (block_start(LOADS, 1 << bit) + (1 << bit)) * LANES * WIDTH <= N:
                lines = tl.load(pointers, cache_modifier=CACHE)
            else:
                lines = tl.load(pointers, mask=columns < N, other=MASKED, cache_modifier=CACHE)
            block = tl.permute(tl.reshape(lines.to(tl.float32), (1 << bit, ROWS, LANES, WIDTH)), (0, 3, 1, 2))
            blocks += (tl.reshape(block, (WIDTH << bit, ROWS, LANES)),)
    return blocks
