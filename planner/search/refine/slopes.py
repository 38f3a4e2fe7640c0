"""What one more layer adds to a stage's time and memory, read off the estimator's own terms."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import NamedTuple

from ....models.base.arithmetic import SCALARS
from ....models.costs.step import LayoutPrices, StepCosts
from ....models.layout.axes import Axes
from ....models.memory.in_flight import stage_pieces
from ....models.memory.stages import MemoryTerms
from ....models.pipeline.shape import Piece, Pipeline
from ....models.workload.workload import Workload


class PieceSeconds(NamedTuple):
    passes: float  # for one micro-batch
    update: float  # once a step


@dataclass(frozen=True, eq=False)
class _Probe(Pipeline):
    """A pipeline whose slots hold whatever we say."""

    filled: list[Counter[Piece]]

    @property
    def contents(self) -> list[Counter[Piece]]:
        return self.filled


def layer_pieces(pipeline: Pipeline) -> list[Piece]:
    """Each kind of layer, kept and recomputed."""
    blocks = dict.fromkeys(pipeline.blocks.layers)
    return [Piece(block, recomputed) for block in blocks for recomputed in (False, True)]


def piece_seconds(prices: LayoutPrices, pipeline: Pipeline, axes: Axes[int]) -> dict[Piece, PieceSeconds]:
    probe = _probe(pipeline, dict.fromkeys(layer_pieces(pipeline), 1))
    costs = StepCosts(prices, probe, [axes]).pieces
    passes_s = costs.pass_s.sum(axis=0) + costs.weight_gradient_s
    return dict(zip(probe.pieces, map(PieceSeconds, passes_s[:, 0], costs.optimizer_s[:, 0]), strict=True))


def stage_peak_bytes(workload: Workload, pipeline: Pipeline, axes: Axes[int]) -> list[int]:
    terms = MemoryTerms(SCALARS, workload, pipeline, axes)
    return [terms.stage(stage_pieces(workload.setup, pipeline, stage)).peak for stage in range(pipeline.pp)]


class MemorySlopes:
    """Every layer piece is listed throughout, if only 0 times, so no slope includes what a kind costs just once."""

    def __init__(self, workload: Workload, pipeline: Pipeline, axes: Axes[int]):
        self._pieces = layer_pieces(pipeline)
        self._workload, self._probe = workload, _probe(pipeline, dict.fromkeys(self._pieces, 0))
        self._terms = MemoryTerms(SCALARS, workload, self._probe, axes)

    def of(self, stage: int) -> dict[int, dict[Piece, int]]:
        """For each of the stage's slots, the bytes that one more of each layer piece adds to its peak."""
        before, slopes = self._peak(stage), {}
        for slot in self._probe.slots_of(stage):
            held, slopes[slot] = self._probe.contents[slot], dict.fromkeys(self._pieces, 0)
            for piece in self._pieces:
                held[piece] += 1
                slopes[slot][piece] = self._peak(stage) - before
                held[piece] -= 1
        return slopes

    def _peak(self, stage: int) -> int:
        return self._terms.stage(stage_pieces(self._workload.setup, self._probe, stage)).peak


def _probe(pipeline: Pipeline, added: dict[Piece, int]) -> _Probe:
    """`added` goes to every slot."""
    filled = [Counter(content) for content in pipeline.contents]
    for content in filled:
        content.update(added)
    return _Probe(**{field.name: getattr(pipeline, field.name) for field in fields(Pipeline)}, filled=filled)
