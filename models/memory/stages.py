"""A pipeline stage's memory: the largest of the few instants in a step at which it can peak."""

from collections import Counter
from functools import cached_property
from typing import Generic, NamedTuple

from ..base.arithmetic import Arithmetic, N, Value, ceil_div
from ..base.values import GIB
from ..layout.axes import Axes
from ..pipeline.shape import Piece, Pipeline
from ..workload.reported import with_site_margin
from ..workload.workload import Workload
from .buckets import BucketedStage
from .in_flight import StagePieces
from .instants import Instant, Stage
from .lasting import Lasting
from .libraries import library_bytes
from .pieces import PieceTerms
from .saved import Rounds, Saved

# Of a GPU's memory. As that fills the allocator gives its cached blocks back, so they never make a layout run out.
CACHED_UP_TO = 0.95


class StageMemory(NamedTuple, Generic[N]):
    pieces: Counter[Piece]
    lasting: Lasting[N]
    instants: list[Instant[N]]
    allocated: Value[N]
    peak: Value[N]  # with what the allocator does not count
    host: Value[N]  # of one rank, in its host's memory


class MemoryTerms(Generic[N]):
    """The terms of one pipeline over `axes`.

    Every term grows with the micro-batch size and shrinks with more recompute, except through `accumulates` and
    `round_size`. The solver passes the least that those two can be, and so gets a true lower bound.
    """

    def __init__(
        self,
        math: Arithmetic[N],
        workload: Workload,
        pipeline: Pipeline,
        axes: Axes[N],
        accumulates: Value[N] | None = None,
        round_size: Value[N] | None = None,
    ):
        self.math, self.workload, self.pipeline, self.axes = math, workload, pipeline, axes
        candidate = workload.candidate(math, pipeline, axes)
        micro_batches = candidate.micro_batches
        self.accumulates = candidate.step_micro_batches > 1 if accumulates is None else accumulates
        if round_size is None and pipeline.schedule.vpp is None:
            round_size = workload.framework.round_size(math, micro_batches, pipeline.pp)
        round_size = pipeline.pp if round_size is None else round_size
        self.rounds = Rounds(ceil_div(micro_batches, pipeline.schedule.copies), round_size)
        self.pieces = PieceTerms(math, workload, pipeline, axes)

    def stage(self, held: StagePieces, with_cached: bool = True) -> StageMemory[N]:
        """Without the blocks that are only cached, `peak` is a lower bound that is cheaper to build."""
        stack, constants = self.workload.stack, self.workload.constants
        saved = Saved(self.pieces, held, self.rounds)
        kind = BucketedStage if any(state.buckets for state in self.pieces.states.values()) else Stage
        stage = kind(self.pieces, saved, self.accumulates)
        lasting, instants = stage.lasting, stage.instants()
        optimizer = lasting.master + lasting.moments
        allocated = optimizer + self.math.maximum(*(instant.total for instant in instants))
        settled = optimizer + stage.settled()
        share = constants.fragmentation if stack.expandable_segments else constants.early_fragmentation
        fragments = (allocated - settled) // 1024 * round(1024 * share)
        if stage.head and not stack.expandable_segments:
            # A segment made for the logits is split up for smaller tensors, so the next logits need another.
            ops = self.workload.setup.graph(stage.head.block).ops
            scratch = (tensor for op in ops if op.module == "loss" for tensor in op.scratch)
            logits = max(scratch, key=lambda tensor: tensor.bytes_per_token)
            fragments = fragments + logits.bytes_per_token * self.pieces.tokens[logits.share]
        peak = needed = with_site_margin(self.workload, allocated + fragments + self.outside_allocator)
        if with_cached and (pooled := stage.pooled(instants)) is not None:
            room = int(self.workload.gpu.memory_gib * GIB * CACHED_UP_TO)
            peak = self.math.maximum(needed, self.math.minimum(needed - allocated + optimizer + pooled, room))
        return StageMemory(saved.counts, lasting, instants, allocated, peak, lasting.host + saved.on_host)

    def on_host(self, held: StagePieces) -> Value[N]:
        """`stage(held).host`, without the work on the GPU's instants."""
        saved = Saved(self.pieces, held, self.rounds)
        return saved.on_host + sum(count * self.pieces.of[piece].lasting.host for piece, count in saved.counts.items())

    @cached_property
    def outside_allocator(self) -> Value[N]:
        return library_bytes(self.math, self.workload, self.pipeline.pp, self.axes, self.pieces.tokens)
