"""The bytes of one piece: those that last, those that a micro-batch saves, and those at the top of its backward."""

from collections.abc import Callable
from typing import Generic, NamedTuple, cast

from ..architecture.blocks import Block
from ..base.arithmetic import SCALARS, Arithmetic, N, Value
from ..frameworks.state import State, frozen_bytes
from ..graph.policy import KEEP_ALL, REPLAY_ALL, Policy
from ..graph.tensors import Share, Tokens
from ..layout.axes import ZERO_STAGES, Axes, RecomputeMode
from ..pipeline.shape import Piece, Pipeline
from ..workload.routing import expert_load_percent
from ..workload.workload import Workload
from .autocast import autocast_bytes_per_token, has_fp32_stream
from .backward import WEIGHT_FRACTION_UNIT, backward_points
from .lasting import Lasting, bytes_of, held_bytes, holdings
from .parameters import ALL, FROZEN_MATRICES, TRAINED, Kinds, Parameters, kinds_of, piece_parameters


class PieceBytes(NamedTuple, Generic[N]):
    parameters: Parameters[N]
    trained: Parameters[N]
    gathered: Value[N]  # its weights, as a layer's gather leaves them
    lasting: Lasting[N]
    kept: Value[N]  # of one micro-batch
    offloaded: Value[N]  # likewise, on the host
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
        self._parameters: dict[tuple[Piece, Kinds], Parameters[N]] = {}
        self.of = {piece: self._piece_bytes(piece) for piece in pipeline.pieces}
        self._peaks: dict[Block, BackwardPeak[N]] = {}

    def by_state(self, value: Callable[[State], Value[N]]) -> Value[N]:
        if isinstance(zero := self.axes.sharding.zero, int):
            return value(self.states[zero])
        return self.math.select(zero, {stage: value(state) for stage, state in self.states.items()})

    def if_state(self, condition: Callable[[State], bool], value: Value[N]) -> Value[N]:
        return self.by_state(lambda state: value if condition(state) else 0)

    def parameters(self, piece: Piece, kinds: Kinds = ALL) -> Parameters[N]:
        if (key := (piece, kinds & kinds_of(self.setup, piece))) not in self._parameters:
            mesh, sharding = self.axes.mesh, self.axes.sharding
            self._parameters[key] = piece_parameters(self.math, self.setup, piece, mesh, sharding, key[1])
        return self._parameters[key]

    def backward_peak(self, piece: Piece) -> BackwardPeak[N]:
        if piece.block not in self._peaks:
            size = self.setup.stack.style.element_bytes
            if piece.block.role == "head":  # a borrowed matrix gets a gradient of its own all the same
                unit = size * (self.parameters(Piece(piece.block), TRAINED).whole // WEIGHT_FRACTION_UNIT)
            else:
                unit = size * (self.of[piece].trained.whole // WEIGHT_FRACTION_UNIT)
                # Buckets take each gradient as it is made; otherwise they all wait for the layer's reduction.
                unit = self.if_state(lambda state: state.reduces_per_micro_batch and not state.buckets, unit)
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
        math, block, parameters = self.math, piece.block, self.parameters(piece)
        kept = self._by_policy(piece, lambda policy: self._kept(block, policy))
        offloaded: Value[N] = 0
        if self.setup.stack.offload.activations:
            offloaded = self._by_policy(
                piece, lambda policy: self.tokens.bytes_of(self.setup.retention(block, policy).offloaded)
            )
        recomputed: Value[N] = 0
        if self.pipeline.schedule.splits_backward:
            everything = self._kept(block, KEEP_ALL) + self.tokens.bytes_of(
                self.setup.retention(block, KEEP_ALL).offloaded
            )
            recomputed = math.maximum(everything - kept, 0)
        trained, lasting = self.parameters(piece, TRAINED), self._lasting(piece)
        return PieceBytes(parameters, trained, self._gathered(piece), lasting, kept, offloaded, recomputed)

    def _by_policy(self, piece: Piece, size: Callable[[Policy], Value[N]]) -> Value[N]:
        setup, recompute = self.setup, self.axes.micro.recompute
        if isinstance(recompute, int) or piece.recomputed or not piece.block.is_layer:
            return size(setup.policy(piece, recompute if isinstance(recompute, int) else 0))
        return self.math.select(recompute, {int(mode): size(setup.policy(piece, mode)) for mode in RecomputeMode})

    def _gathered(self, piece: Piece) -> Value[N]:
        stack, size = self.setup.stack, self.setup.stack.style.element_bytes
        if not stack.lora:
            return size * self.parameters(piece).gathered
        matrices = bytes_of(self.parameters(piece, FROZEN_MATRICES).gathered, min(frozen_bytes(stack)[1], size))
        return matrices + size * self.parameters(piece, ALL - FROZEN_MATRICES).gathered

    def _lasting(self, piece: Piece) -> Lasting[N]:
        present = kinds_of(self.setup, piece)

        def of_state(state: State) -> list[Value[N]]:
            sizes: list[Value[N]] = [0] * len(Lasting._fields)
            for kinds, placed in holdings(self.setup, state).items():
                if kinds & present:
                    parameters = self.parameters(piece, kinds)
                    sizes = [
                        size + held_bytes(each, state, parameters) for size, each in zip(sizes, placed, strict=True)
                    ]
            return sizes

        zero, by_stage = self.axes.sharding.zero, {stage: of_state(state) for stage, state in self.states.items()}
        lasting: Lasting[N] = Lasting._make(
            by_stage[zero]
            if isinstance(zero, int)
            else (
                self.math.select(zero, dict(zip(by_stage, sizes, strict=True)))
                for sizes in zip(*by_stage.values(), strict=True)
            )
        )
        if not any(state.buckets_all_gradients for state in self.states.values()):
            return lasting
        buckets = self.math.where(self.axes.mesh.dp > 1, lasting.gradients, 0)
        return lasting._replace(
            gradients=lasting.gradients + self.if_state(lambda state: state.buckets_all_gradients, buckets)
        )

    def _kept(self, block: Block, policy: Policy) -> Value[N]:
        stack, kept = self.setup.stack, self.tokens.bytes_of(self.setup.retention(block, policy).kept)
        if not any(state.autocasts for state in self.states.values()):
            return kept
        more: Value[N] = 0
        if has_fp32_stream(stack):
            more = autocast_bytes_per_token(block, stack.style, policy == REPLAY_ALL) * self.tokens[Share.WHOLE]
        if stack.lora and block.role != "embedding" and policy != REPLAY_ALL:  # matmuls save their weights' casts
            cast_kinds = ALL if has_fp32_stream(stack) else TRAINED
            more = more + stack.style.element_bytes * self.parameters(Piece(block), cast_kinds).whole
        return kept + self.if_state(lambda state: state.autocasts, more)
