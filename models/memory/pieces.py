"""The bytes of one piece: those that last, those that a micro-batch saves, and those at the top of its backward."""

from collections.abc import Callable
from typing import Generic, NamedTuple, cast

from ..architecture.blocks import Block
from ..base.arithmetic import SCALARS, Arithmetic, N, Value
from ..frameworks.state import Holding, State
from ..graph.policy import KEEP_ALL, REPLAY_ALL, Policy
from ..graph.tensors import Share, Tokens
from ..layout.axes import ZERO_STAGES, Axes, RecomputeMode
from ..pipeline.shape import Piece, Pipeline
from ..workload.routing import expert_load_percent
from ..workload.workload import Workload
from .autocast import autocast_bytes_per_token
from .backward import WEIGHT_FRACTION_UNIT, backward_points
from .parameters import Parameters, piece_parameters


class Lasting(NamedTuple, Generic[N]):
    weights: Value[N]
    gradients: Value[N]
    master: Value[N]
    moments: Value[N]  # the optimizer's


class PieceBytes(NamedTuple, Generic[N]):
    parameters: Parameters[N]
    lasting: Lasting[N]
    kept: Value[N]  # of one micro-batch
    recomputed: Value[N]  # what backward makes again, and a postponed weight gradient holds on to


class BackwardPeak(NamedTuple, Generic[N]):
    saved: Value[N]
    activation_gradients: Value[N]
    weight_gradients: Value[N]

    @property
    def total(self) -> Value[N]:
        return self.saved + self.activation_gradients + self.weight_gradients


class PieceTerms(Generic[N]):
    """For the pieces of one pipeline. The ZeRO stage and the recompute mode may each be a variable."""

    def __init__(self, math: Arithmetic[N], workload: Workload, pipeline: Pipeline, axes: Axes[N]):
        self.math, self.setup, self.pipeline, self.axes = math, workload.setup, pipeline, axes
        self.tokens = Tokens(math, self.setup.seq_len, axes, expert_load_percent(math, workload, axes.mesh.ep))
        stages = (axes.sharding.zero,) if isinstance(axes.sharding.zero, int) else ZERO_STAGES
        self.states = {zero: self.setup.state(zero, pipeline.pp > 1) for zero in stages}
        self.of = {piece: self._piece_bytes(piece) for piece in pipeline.pieces}
        self._peaks: dict[Block, BackwardPeak[N]] = {}

    def by_state(self, value: Callable[[State], Value[N]]) -> Value[N]:
        if isinstance(zero := self.axes.sharding.zero, int):
            return value(self.states[zero])
        return self.math.select(zero, {stage: value(state) for stage, state in self.states.items()})

    def if_state(self, condition: Callable[[State], bool], value: Value[N]) -> Value[N]:
        return self.by_state(lambda state: value if condition(state) else 0)

    def backward_peak(self, piece: Piece) -> BackwardPeak[N]:
        if piece.block not in self._peaks:
            size = self.setup.stack.style.element_bytes
            if piece.block.role == "head":  # a borrowed matrix gets a gradient of its own all the same
                owned = piece_parameters(self.math, self.setup, Piece(piece.block), self.axes.mesh, self.axes.sharding)
                unit = size * (owned.whole // WEIGHT_FRACTION_UNIT)
            else:
                unit = size * (self.of[piece].parameters.whole // WEIGHT_FRACTION_UNIT)
                unit = self.if_state(lambda state: state.reduces_per_micro_batch, unit)
            points = [
                BackwardPeak(self.tokens.bytes_of(saved), self.tokens.bytes_of(created), unit * made)
                for saved, created, made in backward_points(self.setup, piece.block)
            ]
            if self.math is SCALARS:  # only an estimate shows the parts; elsewhere their sum is all that counts
                self._peaks[piece.block] = max(points, key=lambda point: cast(int, point.total))
            else:
                self._peaks[piece.block] = BackwardPeak(self.math.maximum(*(point.total for point in points)), 0, 0)
        return self._peaks[piece.block]

    def _piece_bytes(self, piece: Piece) -> PieceBytes[N]:
        math, setup, recompute = self.math, self.setup, self.axes.micro.recompute
        parameters = piece_parameters(math, setup, piece, self.axes.mesh, self.axes.sharding)
        if isinstance(recompute, int) or piece.recomputed or not piece.block.is_layer:
            kept = self._kept(piece.block, setup.policy(piece, recompute if isinstance(recompute, int) else 0))
        else:
            by_mode = {int(mode): self._kept(piece.block, setup.policy(piece, mode)) for mode in RecomputeMode}
            kept = math.select(recompute, by_mode)
        splits = self.pipeline.schedule.splits_backward
        recomputed = math.maximum(self._kept(piece.block, KEEP_ALL) - kept, 0) if splits else 0
        return PieceBytes(parameters, self._lasting(parameters), kept, recomputed)

    def _lasting(self, parameters: Parameters[N]) -> Lasting[N]:
        def held(holding: Callable[[State], Holding]) -> Value[N]:
            def size(state: State) -> Value[N]:
                whole = parameters.gathered if state.gathers_per_micro_batch else parameters.whole
                return holding(state).whole * whole + holding(state).sharded * parameters.shard

            return self.by_state(size)

        gradients = held(lambda state: state.gradients)
        if any(state.buckets_all_gradients for state in self.states.values()):
            buckets = self.math.where(self.axes.mesh.dp > 1, gradients, 0)
            gradients = gradients + self.if_state(lambda state: state.buckets_all_gradients, buckets)
        return Lasting(
            held(lambda state: state.weights),
            gradients,
            held(lambda state: state.master),
            held(lambda state: state.moments),
        )

    def _kept(self, block: Block, policy: Policy) -> Value[N]:
        kept = self.tokens.bytes_of(self.setup.retention(block, policy).kept)
        if not any(state.autocasts for state in self.states.values()):
            return kept
        more = autocast_bytes_per_token(block, self.setup.stack.style, policy == REPLAY_ALL)
        return kept + self.if_state(lambda state: state.autocasts, more * self.tokens[Share.WHOLE])
