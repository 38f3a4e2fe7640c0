"""Exact, stable top-k of any rows that `rows.load_rows` makes, in a quick way and a general one.

Both rest on one step. The smallest unsigned value from `floor` on is `floor + min(value - floor)`, because those
below wrap around and lose: one instruction for each value on Hopper, and nothing to erase. Both return the chosen
columns as parts [1, rows, lanes], of which part p holds the ranks `p * lanes + lane`.
"""

import triton
import triton.language as tl

from .ptx import depth_of, equal_flags, least_sum, opaque
from .rows import block_start, column_of, register_count, register_numbers


@triton.constexpr_function
def _span(registers):
    """What a key's distance is multiplied by, to leave room for the register."""
    return max(4, 1 << (registers - 1).bit_length())


@triton.constexpr_function
def _queue_length(k, lanes, registers):
    """About the most that one lane gives to the top k, and one more. Short rows are cheaper to scan each round."""
    return 1 if registers < 16 else min(k, 3 + k // lanes + k // 16)


@triton.constexpr_function
def _votes(lanes, width):
    """Whether ties between lanes are settled by vote. For other lane counts a minimum is as cheap."""
    return width == 1 and 8 <= lanes <= 16


@triton.jit
def _after(blocks, previous):
    """Each lane's smallest value above `previous`, or all ones if there is none. After all ones comes the first."""
    offset = previous ^ 0xFFFFFFFF  # -(previous + 1)
    gap = offset - 1
    for index in tl.static_range(len(blocks)):
        gap = tl.minimum(gap, least_sum(blocks[index], offset))
    return gap - offset


@triton.jit
def _record(chosen, rank, value):
    LANES: tl.constexpr = chosen[0].shape[2]
    updated = ()
    for part in tl.static_range(len(chosen)):
        updated += (tl.where(tl.arange(0, LANES)[None, None, :] == rank - part * LANES, value, chosen[part]),)
    return updated


@triton.jit
def _take(chosen, rank, is_best, column):
    """Give `rank` to the lowest column among the lanes that hold the best score, and say which lane that is."""
    winner = tl.min(tl.where(is_best, column, 1 << 30), axis=2, keep_dims=True)
    return _record(chosen, rank, winner), column == winner


@triton.jit
def _first_vote(ROWS: tl.constexpr, LANES: tl.constexpr):
    """The bit at which each row's votes start."""
    return (tl.arange(0, ROWS)[None, :, None] * LANES % 32).to(tl.uint32)


@triton.jit
def _take_by_vote(records, rank, is_best, key):
    """As `_take`, where the lowest lane has the lowest column. It records the key and the votes, for `_count_votes`.

    One sum over a warp collects the votes of all its rows, where a minimum for each row takes a chain of shuffles.
    """
    ROWS: tl.constexpr = is_best.shape[1]
    LANES: tl.constexpr = is_best.shape[2]
    lane = tl.arange(0, LANES)[None, None, :].to(tl.uint32)
    row_bit = _first_vote(ROWS, LANES)
    own = 1 << (row_bit + lane)
    ballots = tl.reshape(tl.where(is_best, own, 0), (ROWS * LANES // 32, 32))
    votes = tl.reshape(tl.broadcast_to(tl.sum(ballots, axis=1, keep_dims=True), ballots.shape), is_best.shape)
    wins = (votes & (((2 << lane) - 1) << row_bit)) == own
    return (_record(records[0], rank, key.to(tl.int32)), _record(records[1], rank, votes.to(tl.int32))), wins


@triton.jit
def _count_votes(keys, votes, SPAN: tl.constexpr):
    LANES: tl.constexpr = keys[0].shape[2]
    chosen = ()
    for part in tl.static_range(len(keys)):
        lane = _lowest_bit(votes[part].to(tl.uint32) >> _first_vote(keys[0].shape[1], LANES))
        chosen += ((keys[part] & (SPAN - 1)) * LANES + lane,)
    return chosen


@triton.jit
def _lowest_bit(bits):
    """The place of the lowest bit that is set."""
    return ((bits & (0 - bits)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _start(K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
    """No columns chosen, and the value that comes before every lane's first."""
    chosen = ()
    for _ in tl.static_range(0, K, LANES):
        chosen += (tl.zeros((1, ROWS, LANES), tl.int32),)
    return chosen, tl.full((1, ROWS, LANES), 0xFFFFFFFF, tl.uint32)


@triton.jit
def lane_maximum(scores):
    top = tl.max(scores[0], axis=0, keep_dims=True)
    for index in tl.static_range(1, len(scores)):
        top = tl.maximum(top, tl.max(scores[index], axis=0, keep_dims=True))
    return top


@triton.jit
def window_below(top, SPAN: tl.constexpr):
    """The scores below `top` whose distance from it, in float32 steps, fits a key that leaves room for SPAN numbers.

    With a SPAN of 32 the window covers a factor of 65,536. Floats of one sign are ordered as their bits are, or in
    reverse, so it ends before zero and before -inf, which leaves the other sign and NaN outside.
    Returns the first distance outside, then the factor and the term that turn a score's bits into its distance.
    """
    top_bits = top.to(tl.uint32, bitcast=True)
    magnitude = top_bits & 0x7FFFFFFF
    end = tl.minimum(tl.where(top < 0, 0x7F800000 - magnitude, tl.where(top > 0, magnitude, 0)), 2**32 // SPAN - 2)
    direction = tl.where(top < 0, 1, -1).to(tl.uint32, bitcast=True)
    return end, direction, 0 - top_bits * direction


@triton.jit
def distance_below(score, window):
    return score.to(tl.uint32, bitcast=True) * window[1] + window[2]


@triton.jit
def _keys(scores, REGISTERS: tl.constexpr):
    """Each score's distance below its row's best with its register in the low bits, and the first key outside."""
    SPAN: tl.constexpr = _span(REGISTERS)
    window = window_below(tl.max(lane_maximum(scores), axis=2, keep_dims=True), SPAN)
    keys = ()
    for index in tl.static_range(len(scores)):
        distance = tl.minimum(distance_below(scores[index], window), window[0])
        register = register_numbers(distance, REGISTERS)
        keys += (distance * opaque(SPAN) + register.to(tl.uint32),)
    return keys, window[0] * SPAN


@triton.jit
def _round(chosen, rank, queue, last, SPAN: tl.constexpr, WIDTH: tl.constexpr):
    """Take the best of the heads of the lanes' queues; that lane's queue moves up."""
    # Among equal scores the lane ranks above the place within one load.
    head = queue[0] | (WIDTH - 1)
    best = tl.min(head, axis=2, keep_dims=True)
    if _votes(head.shape[2], WIDTH):
        chosen, wins = _take_by_vote(chosen, rank, head == best, best)
    else:
        chosen, wins = _take(chosen, rank, head == best, column_of((queue[0] & (SPAN - 1)).to(tl.int32), WIDTH))
    moved = ()
    for place in tl.static_range(1, len(queue)):
        moved += (tl.where(wins, queue[place], queue[place - 1]),)
    moved += (tl.where(wins, 0xFFFFFFFF, queue[len(queue) - 1]),)
    return chosen, moved, tl.where(wins, queue[0], last)


@triton.jit
def select_near(scores, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr):
    """The quick way, by keys. Also returns whether it failed, which is when some row's top K leave the window."""
    ROWS: tl.constexpr = scores[0].shape[1]
    LANES: tl.constexpr = scores[0].shape[2]
    REGISTERS: tl.constexpr = register_count(N, LANES, WIDTH)
    QUEUED: tl.constexpr = _queue_length(K, LANES, REGISTERS)
    keys, outside = _keys(scores, REGISTERS)
    chosen, last = _start(K, ROWS, LANES)
    if _votes(LANES, WIDTH):
        chosen = (chosen, chosen)

    # A lane seldom gives more than a few of the K, so it lines those up and scans again only if they run out.
    queue = (_after(keys, last),)
    for place in tl.static_range(1, QUEUED):
        queue += (_after(keys, queue[place - 1]),)
    for rank in tl.static_range(QUEUED):
        chosen, queue, last = _round(chosen, rank, queue, last, _span(REGISTERS), WIDTH)
    for later in tl.range(QUEUED, K, loop_unroll_factor=max(1, K - QUEUED) if K <= 10 else 1):
        head = queue[0]
        if QUEUED == 1 or any_of(head == 0xFFFFFFFF):
            head = _after(keys, last)
        refilled = (head,)
        for place in tl.static_range(1, QUEUED):
            refilled += (queue[place],)
        chosen, queue, last = _round(chosen, later, refilled, last, _span(REGISTERS), WIDTH)
    if _votes(LANES, WIDTH):
        chosen = _count_votes(chosen[0], chosen[1], _span(REGISTERS))
    return chosen, any_of(last + 1 > outside)  # a lane that gave nothing still has all ones


@triton.jit
def select_anywhere(scores, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr):
    """The general way, at one speed for all inputs: a lane holds its best score left and the registers that have it."""
    ROWS: tl.constexpr = scores[0].shape[1]
    LANES: tl.constexpr = scores[0].shape[2]
    REGISTERS: tl.constexpr = register_count(N, LANES, WIDTH)
    BITS: tl.constexpr = tl.uint32 if REGISTERS <= 32 else tl.uint64
    depths = ()
    for index in tl.static_range(len(scores)):
        depths += (depth_of(scores[index]),)

    chosen, depth = _start(K, ROWS, LANES)
    holders = tl.zeros((1, ROWS, LANES), BITS)
    moves_on = holders == 0
    for rank in range(K):
        depth = tl.where(moves_on, _after(depths, depth), depth)
        found = tl.zeros((1, ROWS, LANES), BITS)
        for index in tl.static_range(len(depths)):
            found |= equal_flags(depths[index], depth).to(BITS) << block_start(REGISTERS, depths[index].shape[0])
        holders = tl.where(moves_on, found, holders)
        is_best = depth == tl.min(depth, axis=2, keep_dims=True)
        chosen, wins = _take(chosen, rank, is_best, column_of(_lowest_bit(holders), WIDTH))
        holders = tl.where(wins, holders & (holders - 1), holders)
        moves_on = wins & (holders == 0)
    return chosen
