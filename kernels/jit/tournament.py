"""Top-k of rows of a few hundred columns for k up to LANES, which hardly does more for a column than to score it.

Neighbouring columns form a group. The best k columns lie in the k groups with the best maxima, so a first round ranks
only those maxima. Each of a row's lanes then takes one winning group and scores it again for the final. Both rounds
give ties to the lower number, and the groups are dealt out in order, so the lower column wins.

A `source` holds the pointers [1, rows, lanes] to each lane's row: of scores, or of logits and then the bias's pointer.
"""

import triton
import triton.language as tl

from .network import lane_numbers, smallest, sort_lanes
from .ptx import depth_of, max_without_nan, sigmoid
from .rows import FIRST_TIME, SECOND_TIME, block_start, load_runs, register_numbers
from .selection import distance_below, lane_maximum, window_below

LANES = tl.constexpr(8)
# Larger groups would save instructions, but their loads meet in the same banks of L1, which is the busiest unit.
_GROUP = tl.constexpr(4)
_FINALISTS = tl.constexpr(LANES * _GROUP)
# The sorting network needs four groups a lane. More than 16 would leave the first round's keys too few bits.
COLUMNS = range(3 * _FINALISTS.value + 1, 16 * _FINALISTS.value + 1)


@triton.constexpr_function
def _groups_a_lane(n_columns):
    return -(-n_columns // _FINALISTS.value)


@triton.jit
def _load_groups(base_ptr, group, COUNT: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, QUICK: tl.constexpr):
    """Each lane's `group` and every LANES-th after it, COUNT in all, as blocks [groups, GROUP, rows, lanes]."""
    WHOLE: tl.constexpr = N % (_GROUP.value if COUNT == 1 else _FINALISTS.value) == 0
    CACHE: tl.constexpr = FIRST_TIME if QUICK else SECOND_TIME
    blocks = ()
    for bit in tl.static_range(4, -1, -1):
        if COUNT & (1 << bit):
            offsets = (tl.arange(0, 1 << bit) + block_start(COUNT, 1 << bit)) * _FINALISTS
            blocks += (
                load_runs(base_ptr, group * _GROUP, offsets, N, _GROUP, WIDTH, WHOLE or COUNT % (1 << bit) > 0, CACHE),
            )
    return blocks


@triton.jit
def _group_scores(source, group, COUNT: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, QUICK: tl.constexpr):
    scores = _load_groups(source[0], group, COUNT, N, WIDTH, QUICK)
    if len(source) == 2:
        logits, scores = scores, ()
        biases = _load_groups(source[1], group, COUNT, N, min(N & -N, 4), QUICK)
        for index in tl.static_range(len(logits)):
            scores += (sigmoid(logits[index], not QUICK) + biases[index],)
    return scores


@triton.jit
def _group_maxima(source, N: tl.constexpr, WIDTH: tl.constexpr, QUICK: tl.constexpr):
    """As blocks of registers. A lane's register r is group `r * LANES + lane`."""
    scores = _group_scores(source, lane_numbers(source[0]), _groups_a_lane(N), N, WIDTH, QUICK)
    maxima = ()
    for index in tl.static_range(len(scores)):
        maxima += (max_without_nan(scores[index], 1),)
    return maxima


@triton.jit
def _group_numbers(block, REGISTERS: tl.constexpr):
    return (register_numbers(block, REGISTERS) * LANES + lane_numbers(block)).to(tl.uint32)


@triton.jit
def _finalists(source, groups, N: tl.constexpr, WIDTH: tl.constexpr, QUICK: tl.constexpr):
    """One block of registers. A lane's register r is finalist `lane * GROUP + r`."""
    return tl.reshape(_group_scores(source, groups, 1, N, WIDTH, QUICK)[0], (_GROUP, groups.shape[1], LANES))


@triton.jit
def _unstack(block):
    """A block's registers as a tuple. It compiles to nothing."""
    place = tl.arange(0, block.shape[0])[:, None, None]
    registers = ()
    for wanted in tl.static_range(block.shape[0]):
        registers += (tl.sum(tl.where(place == wanted, block, 0), axis=0, keep_dims=True),)
    return registers


@triton.jit
def _first_round(maxima, window, floor, REGISTERS: tl.constexpr):
    """The winning groups in rising order, and the distances from and below which they are sure to be right.

    Group numbers leave a key too few bits for the whole window. But each lane has a group at `floor` or better, so
    the winners are decided just above it: the keys tell only that stretch apart.
    """
    SPAN: tl.constexpr = LANES * triton.next_power_of_2(REGISTERS)
    LENGTH: tl.constexpr = 2**32 // SPAN - 1
    floor_distance = distance_below(floor, window)
    start = tl.where(floor_distance < window[0], tl.maximum(floor_distance + 1, LENGTH) - LENGTH, 0)
    end = tl.minimum(start + LENGTH, window[0])
    keys = ()
    for index in tl.static_range(len(maxima)):
        distance = tl.maximum(tl.minimum(distance_below(maxima[index], window), end), start)
        keys += _unstack((distance - start) * SPAN + _group_numbers(distance, REGISTERS))
    groups = sort_lanes(smallest(keys, False) % SPAN).to(tl.int32)
    return groups, start + tl.minimum(start, 1), end


@triton.jit
def play_near(source, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr):
    """The quick way, by keys: each lane's column, best first, and the lanes that find that it failed.

    A logit of -inf counts as a very low one here, which is right unless that column is chosen.
    """
    lane = lane_numbers(source[0])
    maxima = _group_maxima(source, N, WIDTH, True)
    best = lane_maximum(maxima)
    window = window_below(tl.max(best, axis=2, keep_dims=True), _FINALISTS)
    groups, first, end = _first_round(maxima, window, tl.min(best, axis=2, keep_dims=True), _groups_a_lane(N))

    distances = tl.minimum(distance_below(_finalists(source, groups, N, WIDTH, True), window), window[0])
    numbers = lane * _GROUP + tl.arange(0, _GROUP)[:, None, None]
    key = smallest(_unstack(distances * _FINALISTS + numbers.to(tl.uint32)), True)
    distance, finalist = key // _FINALISTS, key % _FINALISTS
    column = tl.gather(groups, finalist // _GROUP, axis=2) * _GROUP + (finalist % _GROUP).to(tl.int32)
    return column, (lane == K - 1) & ((distance < first) | (distance >= end))


@triton.jit
def _wide_keys(scores, numbers):
    return _unstack(depth_of(scores).to(tl.uint64) << 32 | numbers.to(tl.uint64))


@triton.jit
def play_anywhere(source, N: tl.constexpr, WIDTH: tl.constexpr):
    """The general way, by keys of 64 bits: each lane's column, best first."""
    maxima = _group_maxima(source, N, WIDTH, False)
    keys = ()
    for index in tl.static_range(len(maxima)):
        keys += _wide_keys(maxima[index], _group_numbers(maxima[index], _groups_a_lane(N)))
    groups = sort_lanes(smallest(keys, False).to(tl.int32))
    columns = groups * _GROUP + tl.arange(0, _GROUP)[:, None, None]
    return smallest(_wide_keys(_finalists(source, groups, N, WIDTH, False), columns), True).to(tl.int32)
