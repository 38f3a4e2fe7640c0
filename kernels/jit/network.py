"""Sorting networks over integer keys [1, rows, lanes], within a lane's registers and across a row's lanes.

They take the same steps whatever the keys are. A lane's registers are a tuple, so every index is a constant.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(power_of_2):
    return power_of_2.bit_length() - 1


@triton.constexpr_function
def _layer_count(size):
    depth = (size - 1).bit_length()
    return depth * (depth + 1) // 2


@triton.constexpr_function
def _partner(size, layer, index):
    """Whom `index` meets in a layer of Batcher's merge exchange sort, or itself if it sits the layer out."""
    bits = [1 << bit for bit in reversed(range((size - 1).bit_length()))]
    layers = [(bit, gap, side) for bit in bits for gap, side in [(bit, 0)] + [(q - bit, bit) for q in bits if q > bit]]
    bit, gap, side = layers[layer]
    if index + gap < size and index & bit == side:
        return index + gap
    return index - gap if index >= gap and (index - gap) & bit == side else index


@triton.jit
def _meet(keys, INDEX: tl.constexpr, PARTNER: tl.constexpr):
    return tl.minimum(keys[INDEX], keys[PARTNER]) if INDEX < PARTNER else tl.maximum(keys[INDEX], keys[PARTNER])


@triton.jit
def _sort_registers(keys):
    for layer in tl.static_range(_layer_count(len(keys))):
        met = ()
        for index in tl.static_range(len(keys)):
            met += (_meet(keys, index, _partner(len(keys), layer, index)),)
        keys = met
    return keys


@triton.jit
def _sort_bitonic_registers(keys):
    for step in tl.static_range(_log2(len(keys))):
        met = ()
        for index in tl.static_range(len(keys)):
            met += (_meet(keys, index, index ^ (len(keys) >> (step + 1))),)
        keys = met
    return keys


@triton.jit
def lane_numbers(like):
    return tl.broadcast_to(tl.arange(0, like.shape[2])[None, None, :], like.shape)


@triton.jit
def _across(value, BIT: tl.constexpr):
    """The value of the lane whose number differs in BIT."""
    return tl.gather(value, lane_numbers(value) ^ BIT, axis=2)


@triton.jit
def _meet_across(own, sent, BIT: tl.constexpr, REVERSING_BIT: tl.constexpr):
    """Of two lanes, the one with BIT keeps the larger key; the other way round where they have REVERSING_BIT."""
    lane, other = lane_numbers(own), _across(sent, BIT)
    keeps_larger = ((lane & BIT) != 0) != ((lane & REVERSING_BIT) != 0)
    if own.dtype == tl.uint64:  # there is no instruction for its minimum: compare once
        kept = tl.where((own < other) == keeps_larger, other, own)
    else:
        kept = tl.where(keeps_larger, tl.maximum(own, other), tl.minimum(own, other))
    return kept


@triton.jit
def sort_lanes(key):
    """One key a lane, in rising order."""
    for level in tl.static_range(_log2(key.shape[2])):
        for step in tl.static_range(level + 1):
            key = _meet_across(key, key, 1 << (level - step), 2 << level)
    return key


@triton.jit
def smallest(keys, IN_ORDER: tl.constexpr):
    """A row's smallest keys, one a lane. A lane must bring at least half as many keys as there are lanes.

    Each level merges two sorted lists. The smaller of each key and its mirror image in the other list form a bitonic
    sequence that holds the smallest of both, and twice the lanes share it: each keeps half its registers.
    """
    LANES: tl.constexpr = keys[0].shape[2]
    tl.static_assert(2 * len(keys) >= LANES)
    keys = _sort_registers(keys)
    for level in tl.static_range(_log2(LANES)):
        kept = ()
        for index in tl.static_range(LANES >> (level + 1)):
            if (LANES >> level) - 1 - index < len(keys):
                kept += (tl.minimum(keys[index], _across(keys[(LANES >> level) - 1 - index], LANES >> (level + 1))),)
            else:
                kept += (keys[index],)
        keys = kept
        if IN_ORDER or len(keys) > 1:
            for step in tl.static_range(level + 1):
                met = ()
                for index in tl.static_range(len(keys)):
                    sent = keys[len(keys) - 1 - index if step == level else index]
                    met += (_meet_across(keys[index], sent, LANES >> (step + 1), LANES >> (level + 2)),)
                keys = met
            keys = _sort_bitonic_registers(keys)
    return keys[0]
