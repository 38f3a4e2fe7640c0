"""The order in which each stage works. A schedule knows order only; the timeline supplies durations.

A step names a pass and one of the stage's own chunks. Each chunk takes its micro-batches first in, first out, so a
step needs no micro-batch number. An order may list more steps than there are micro-batches: the surplus is skipped.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from ..base.values import ScheduleName

# A step is one of these plus the chunk's index on its stage.
CHUNK_LIMIT = 256
FORWARD = 0
BACKWARD = CHUNK_LIMIT  # input and weight gradients together
INPUT_GRADIENT = 2 * CHUNK_LIMIT
WEIGHT_GRADIENT = 3 * CHUNK_LIMIT
PAIRED_FORWARD = 4 * CHUNK_LIMIT  # runs as one unit with the backward that follows it


class Position(NamedTuple):
    stage: int
    pp: int
    vpp: int
    micro_batches: int  # of each chunk
    round_size: int  # micro-batches that an interleaved stage runs before it changes chunk


Order = array  # of steps, as 16-bit integers


def _steps(*steps: int) -> Order:
    return array("h", steps)


def _alternate(forwards: Order, backwards: Order, warmup: int) -> Order:
    """Warm up with forwards, then one forward and one backward, then cool down with the backwards left."""
    warmup = min(warmup, len(forwards))
    pairs = len(forwards) - warmup
    steady = _steps(0) * (2 * pairs)
    steady[0::2], steady[1::2] = forwards[warmup:], backwards[:pairs]
    return forwards[:warmup] + steady + backwards[pairs:]


def gpipe(at: Position) -> Order:
    """Huang et al. 2019."""
    return _steps(FORWARD) * at.micro_batches + _steps(BACKWARD) * at.micro_batches


def one_f_one_b(at: Position) -> Order:
    """Narayanan et al. 2021, figure 4, top."""
    return _alternate(_steps(FORWARD) * at.micro_batches, _steps(BACKWARD) * at.micro_batches, at.pp - at.stage - 1)


def interleaved(at: Position) -> Order:
    """Narayanan et al. 2021, figure 4, bottom."""
    rounds = -(-at.micro_batches // at.round_size)
    forwards, backwards = _steps(), _steps()
    for chunk in range(at.vpp):
        forwards += _steps(FORWARD + chunk) * at.round_size
        backwards += _steps(BACKWARD + at.vpp - 1 - chunk) * at.round_size
    warmup = 2 * (at.pp - at.stage - 1) + (at.vpp - 1) * at.round_size
    return _alternate(forwards * rounds, backwards * rounds, warmup)


def _zero_bubble(micro_batches: int, warmup: int, postponed: int) -> Order:
    """Weight gradients run `postponed` micro-batches late, and so fill the cool-down's idle time."""
    return (
        _steps(FORWARD) * warmup
        + _steps(INPUT_GRADIENT, FORWARD) * postponed
        + _steps(INPUT_GRADIENT, WEIGHT_GRADIENT, FORWARD) * max(micro_batches - postponed, 0)
        + _steps(WEIGHT_GRADIENT) * postponed
    )


def zb1p(at: Position) -> Order:
    """Qi et al. 2023, ZB-H1: the memory of 1F1B's first stage."""
    return _zero_bubble(at.micro_batches, at.pp - at.stage, at.stage)


def zb2p(at: Position) -> Order:
    """Qi et al. 2023, ZB-H2: twice that memory."""
    return _zero_bubble(at.micro_batches, 2 * (at.pp - at.stage) - 1, 2 * at.stage)


def zbv(at: Position) -> Order:
    """Qi et al. 2023, section 6: chunk 0 runs down the stages and chunk 1 back up."""
    down, up, behind = 0, 1, at.pp - at.stage
    micro_batches = max(at.micro_batches, 2 * at.pp - 1)
    up_cycle = _steps(FORWARD + up, INPUT_GRADIENT + up, WEIGHT_GRADIENT + up)
    down_backward = _steps(INPUT_GRADIENT + down, WEIGHT_GRADIENT + down)
    return (
        _steps(FORWARD + down) * (2 * behind - 1)
        + _steps(FORWARD + up, FORWARD + down) * at.stage
        + up_cycle * behind
        + (_steps(FORWARD + down) + down_backward + up_cycle) * (micro_batches - at.pp)
        + _steps(INPUT_GRADIENT + down, INPUT_GRADIENT + up) * at.stage
        + down_backward * behind
        + _steps(WEIGHT_GRADIENT + up, WEIGHT_GRADIENT + down) * at.stage
    )


def _dual(half: int, depth: int, micro_batches: int, near: int) -> Order:
    """DeepSeek-V3's report, figure 5, for the stage `depth` from the end. Chunk `near` gets its input first."""
    far, inner = 1 - near, half - depth - 1
    micro_batches = max(micro_batches, 2 * half)
    pairs = _steps(PAIRED_FORWARD + near, BACKWARD + far, PAIRED_FORWARD + far, BACKWARD + near)
    steady = pairs * (micro_batches - 2 * half + depth + 1)
    if inner == 0:
        steady[0] = FORWARD + near  # the middle stage would otherwise wait for its own pair
    draining = [far, near] * (depth + 1)
    whole, split = draining[: depth + 1], draining[depth + 1 :]
    postponed = [WEIGHT_GRADIENT + chunk for chunk in split + [near] * inner]
    return (
        _steps(FORWARD + near) * (2 * inner)
        + _steps(FORWARD + near, FORWARD + far) * (depth + 1)
        + _steps(INPUT_GRADIENT + far, WEIGHT_GRADIENT + far, FORWARD + far) * inner
        + steady
        + _steps(BACKWARD + far, PAIRED_FORWARD + far, BACKWARD + near) * inner
        + _steps(*(BACKWARD + chunk for chunk in whole), *(INPUT_GRADIENT + chunk for chunk in split))
        + _steps(*(step for weight in postponed[:inner] for step in (weight, INPUT_GRADIENT + near)))
        + _steps(*postponed[inner:])
    )


def dualpipe(at: Position) -> Order:
    """Two copies of the model run in opposite directions, each with half of the micro-batches."""
    half = at.pp // 2
    return _dual(half, min(at.stage, at.pp - 1 - at.stage), at.micro_batches, near=int(at.stage >= half))


def dualpipev(at: Position) -> Order:
    """DualPipe cut in half and folded into a V, so that one copy of the model is enough (Qi et al. 2025)."""
    return _dual(at.pp, at.stage, at.micro_batches, near=0)


class Schedule(NamedTuple):
    order: Callable[[Position], Order]
    vpp: int | None = 1  # chunks a stage, or None for any number from 2
    folded: bool = False  # a stage's second chunk mirrors its first
    copies: int = 1  # of the model
    splits_backward: bool = False
    blocking_sends: bool = False  # a stage waits for its own sends
    staggers_steps: bool = False  # a stage may begin its next step while later stages finish this one
    pairs_passes: bool = False  # one micro-batch's compute hides another's all-to-alls


SCHEDULES: dict[ScheduleName, Schedule] = {
    "1f1b": Schedule(one_f_one_b, blocking_sends=True),
    "interleaved": Schedule(interleaved, vpp=None),
    "gpipe": Schedule(gpipe),
    "zb1p": Schedule(zb1p, splits_backward=True, staggers_steps=True),
    "zb2p": Schedule(zb2p, splits_backward=True, staggers_steps=True),
    "zbv": Schedule(zbv, vpp=2, folded=True, splits_backward=True, staggers_steps=True),
    "dualpipe": Schedule(dualpipe, folded=True, copies=2, splits_backward=True, pairs_passes=True),
    "dualpipev": Schedule(dualpipev, vpp=2, folded=True, splits_backward=True, pairs_passes=True),
}
