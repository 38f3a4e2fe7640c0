"""What one more layer adds to a stage's time and memory, read off the estimator's own terms."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ....models.arithmetic import ARRAYS, SCALARS
from ....models.axes import Axes
from ....models.costs.step import COST, LayoutPrices, StepCosts
from ....models.graph.blocks import layer_blocks
from ....models.memory.stages import MemoryTerms, stage_load
from ....models.pipeline.shape import Piece, Pipeline
from ....models.workload import Workload


class PieceSeconds(NamedTuple):
    passes: float  # for one micro-batch
    update: float  # once a step


@dataclass(frozen=True, eq=False)
class _Probe(Pipeline):
    """A pipeline whose slots hold whatever we say."""

    filled: list[Counter[Piece]]

    @property
    def contents(self) -> list[Counter[Piece]]:  # type: ignore[override]
        return self.filled


def layer_pieces(pipeline: Pipeline) -> list[Piece]:
    """Each kind of layer, kept and recomputed."""
    blocks = dict.fromkeys(layer_blocks(pipeline.model))
    return [Piece(block, recomputed) for block in blocks for recomputed in (False, True)]


def piece_seconds(prices: LayoutPrices, pipeline: Pipeline, axes: Axes) -> dict[Piece, PieceSeconds]:
    probe = _probe(pipeline, [dict.fromkeys(layer_pieces(pipeline), 1)] * pipeline.slots_per_stage)
    costs = StepCosts(prices, probe, [axes]).pieces[0]
    passes = costs[:, [COST.forward_s, COST.input_gradient_s, COST.weight_gradient_s]].sum(axis=1)
    return dict(zip(probe.pieces, map(PieceSeconds, passes, costs[:, COST.optimizer_s]), strict=True))


def stage_peak_bytes(workload: Workload, pipeline: Pipeline, axes: Axes) -> list[int]:
    terms = MemoryTerms(SCALARS, workload, pipeline, axes)
    return [terms.stage(stage_load(workload, pipeline, stage)).peak for stage in range(pipeline.pp)]


def memory_slopes(workload: Workload, pipeline: Pipeline, axes: Axes) -> list[dict[Piece, float]]:
    """By slot, the bytes that one more of each layer piece adds to its stage's peak.

    The counts are arrays here: entry 0 is the pipeline as it stands, and each other entry has one piece more.
    """
    pieces, width = layer_pieces(pipeline), pipeline.slots_per_stage
    one_more = np.eye(1 + width * len(pieces))[1:].reshape(width, len(pieces), -1)
    probe = _probe(pipeline, [dict(zip(pieces, rows, strict=True)) for rows in one_more])
    terms, slopes = MemoryTerms(ARRAYS, workload, probe, axes), []
    for stage in range(pipeline.pp):
        peaks = terms.stage(stage_load(workload, probe, stage)).peak
        slopes += [dict(zip(pieces, row, strict=True)) for row in (peaks[1:] - peaks[0]).reshape(width, -1).tolist()]
    return slopes


def _probe(pipeline: Pipeline, added: list[dict[Piece, Any]]) -> _Probe:
    """`added` goes to each stage's slots."""
    filled = [Counter(content) for content in pipeline.contents]
    for slot, content in enumerate(filled):
        for piece, count in added[slot % pipeline.slots_per_stage].items():
            content[piece] = content[piece] + count
    return _Probe(**{field.name: getattr(pipeline, field.name) for field in fields(Pipeline)}, filled=filled)
