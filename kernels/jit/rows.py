"""Short rows, held in registers.

A few lanes of a warp share a row, so most of the work needs no talk between lanes. A lane loads WIDTH neighbouring
columns at a time. Rows are a tuple of blocks [registers, rows, lanes], each a power of two of registers, so that no
column count needs padding to a power of two.
"""

import triton
import triton.language as tl

MASKED = tl.constexpr(float("-inf"))
# Where the quick selection fails, rows are loaded again: to hold on to them would take a third more registers. The
# cache hints mean the same, but keep the compiler from merging the loads.
FIRST_TIME = tl.constexpr("")
SECOND_TIME = tl.constexpr(".ca")


@triton.jit
def program_rows(n_tokens, ROWS: tl.constexpr):
    """This program's first row, its rows [ROWS, 1], and which exist. The rest repeat the last: loads need no mask."""
    first = tl.program_id(0).to(n_tokens.dtype) * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    return first.to(tl.int64), tl.minimum(rows, n_tokens - 1).to(tl.int64), rows < n_tokens


@triton.constexpr_function
def register_count(n_columns, lanes, width):
    return -(-n_columns // (lanes * width)) * width


@triton.constexpr_function
def block_start(total, size):
    """Where the block of `size` starts when `total` is cut into powers of two, the largest first."""
    return total & -(2 * size)


@triton.jit
def register_numbers(block, REGISTERS: tl.constexpr):
    """Which of a lane's REGISTERS the block holds, as [registers, 1, 1]."""
    return tl.arange(0, block.shape[0])[:, None, None] + block_start(REGISTERS, block.shape[0])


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


@triton.jit
def load_runs(
    base_ptr,
    start,
    offsets,
    N: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    INSIDE: tl.constexpr,
    CACHE: tl.constexpr,
):
    """Runs of LENGTH columns, at `offsets` [runs] from each lane's `start`: float32 [runs, LENGTH, rows, lanes].

    A load takes WIDTH. Columns past N are -inf; INSIDE says that there are none.
    """
    ALIGNMENT: tl.constexpr = WIDTH * base_ptr.dtype.element_ty.primitive_bitwidth // 8
    SHAPE: tl.constexpr = (offsets.shape[0], LENGTH // WIDTH, start.shape[1], start.shape[2], WIDTH)
    steps = offsets[:, None, None, None] + tl.arange(0, LENGTH // WIDTH)[None, :, None, None] * WIDTH
    # One line for each load of each lane, as in `load_rows`.
    pointers = tl.ravel((base_ptr + start)[None] + steps)[:, None] + tl.arange(0, WIDTH)[None, :]
    pointers = tl.multiple_of(pointers, (1, ALIGNMENT))
    if INSIDE:
        lines = tl.load(pointers, cache_modifier=CACHE)
    else:
        lines = tl.load(pointers, mask=tl.ravel(start[None] + steps < N)[:, None], other=MASKED, cache_modifier=CACHE)
    loads = tl.reshape(lines.to(tl.float32), SHAPE)
    return tl.reshape(tl.permute(loads, (0, 1, 4, 2, 3)), (SHAPE[0], LENGTH, SHAPE[2], SHAPE[3]))
