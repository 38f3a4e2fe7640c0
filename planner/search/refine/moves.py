"""Single layers moved between chunks, while the timeline shows a gain."""

from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np

from ....models.pipeline.shape import Piece, Pipeline
from .cut import Cut
from .cutting import Cutting

MOST_MOVES_TRIED = 24
LEAST_GAIN = 0.001  # worth a move
STAGE_TIME_SLACK = 0.02
PATTERN_SLACK = 0.1  # where chunks are unlike, waiting may cost more than a somewhat slower stage


def polished(cutting: Cutting, best: Cut) -> Cut:
    """The solver weighs each stage's work, but not how its chunks wait for each other."""
    if cutting.space.pins.stage_layers:
        return best
    untried = _neighbours(cutting, best.split)
    for _ in range(MOST_MOVES_TRIED):
        if best.step_s * (1 - LEAST_GAIN) <= cutting.least_s or (moved := next(untried, None)) is None:
            break
        if (step_s := cutting.step_s(moved)) >= best.step_s * (1 - LEAST_GAIN) or not cutting.is_offered(moved):
            continue
        if (peak_bytes := cutting.peak_bytes(moved)) <= cutting.limit_bytes:
            best, untried = Cut(step_s, moved, peak_bytes, best.roomy), _neighbours(cutting, moved)
    return best


def _neighbours(cutting: Cutting, split: Pipeline) -> Iterator[Pipeline]:
    """The most promising first."""
    seconds = dict(zip(cutting.probe.pieces, cutting.piece_s.tolist(), strict=True))
    slot_s = [sum(count * seconds[piece] for piece, count in held.items()) for held in split.contents]
    for giver, taker in (_by_pattern if split.model.is_hybrid else _between_alike)(split, seconds, slot_s):
        sizes = list(split.stage_layers)
        sizes[giver] -= 1
        sizes[taker] += 1
        moved = cutting.with_split(tuple(sizes), split.recompute_layers)
        holds_layers = min(sizes) >= 0 and all(sizes[1:-1])
        if holds_layers and all(moved.layers_of(stage) >= n for stage, n in enumerate(split.recompute_layers)):
            yield moved


def _between_alike(split: Pipeline, seconds: Mapping[Piece, float], slot_s: list[float]) -> Iterator[tuple[int, int]]:
    """From slow chunks to quick ones, and not to a stage that would become the slowest."""
    stage_s = [sum(slot_s[slot] for slot in split.slots_of(stage)) for stage in range(split.pp)]
    layer_s = min(time_s for piece, time_s in seconds.items() if piece.block.role == "layer")
    pairs = permutations(split.routes[0], 2)
    for giver, taker in sorted(pairs, key=lambda pair: slot_s[pair[1]] - slot_s[pair[0]]):
        source, target = giver // split.slots_per_stage, taker // split.slots_per_stage
        if slot_s[giver] <= slot_s[taker]:
            return
        if source == target or stage_s[target] + layer_s <= max(stage_s) * (1 + STAGE_TIME_SLACK):
            yield split.chunk_of_slot[giver], split.chunk_of_slot[taker]


def _by_pattern(split: Pipeline, seconds: Mapping[Piece, float], slot_s: list[float]) -> Iterator[tuple[int, int]]:
    """A move shifts the pattern under every chunk between the two, so each move's chunks are summed anew."""
    elapsed = np.cumsum([0, *(seconds[Piece(block)] for block in split.blocks.layers)])
    edges = np.cumsum([0, *split.stage_layers])
    pairs = np.array(list(permutations(range(len(split.stage_layers)), 2)), dtype=int).reshape(-1, 2)
    numbers = np.arange(len(edges))
    moved = np.clip(edges - (numbers > pairs[:, :1]) + (numbers > pairs[:, 1:]), 0, edges[-1])
    change_s = np.diff(elapsed[moved]) - np.diff(elapsed[edges])
    moved_s = np.array(slot_s) + change_s[:, split.chunk_of_slot]
    slowest_s = split.by_stage(moved_s).sum(axis=-1).max(axis=-1)
    limit_s = split.by_stage(np.array(slot_s)).sum(axis=-1).max() * (1 + PATTERN_SLACK)
    for number in np.argsort(slowest_s + moved_s.std(axis=-1) * split.slots_per_stage, kind="stable"):
        if slowest_s[number] <= limit_s:
            yield int(pairs[number, 0]), int(pairs[number, 1])
