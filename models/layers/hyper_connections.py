"""Hyper-connections: several residual streams, which each part reads and writes through learned mixtures."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..base.values import Frozen
from ..graph.ops import Elementwise, Launches, Linear, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from .common import FP32, keep, linear, matmul_input, matrices, norm, stream_norm
from .part import Build, Heads, Part, Width


class HyperConnections(Frozen):
    streams: Heads
    # With a rank, a low-rank gate over all channels reads the streams, in place of each norm.
    # Without, a part reads a weighted sum, and a doubly stochastic matrix mixes the streams.
    gate_rank: Width | None = None
    sinkhorn_iterations: Annotated[int, Field(ge=1, le=1000)] = 20

    @property
    def replaces_norms(self) -> bool:
        return self.gate_rank is not None

    def read(self, build: Build, writes: bool = True) -> list[Op]:
        """One stream's worth of input. `writes`: with the weights by which the output will be written back."""
        return self._gated(build, self.gate_rank, writes) if self.gate_rank else self._summed(build, writes)

    def write(self, build: Build) -> Op:
        """The weights' gradient needs the part's output. Backward also adds the gradients of the streams' readers."""
        row = build.style.element_bytes * build.hidden_size
        rows = self.streams * row
        forward, backward, launches = (
            (2, 7, Launches(1, 2)) if build.style.fused_elementwise else (6, 16, Launches(5, 9))
        )
        work = Elementwise(forward * rows + row, backward * rows + 2 * row, Share.SEQUENCE)
        saved, scratch = Tensor(row, Share.SEQUENCE), Tensor(2 * rows, Share.SEQUENCE)
        return Op("hyper_connection", work, launches, (saved,), scratch=(scratch,))

    def _summed(self, build: Build, writes: bool) -> list[Op]:
        style, streams, size = build.style, self.streams, build.style.element_bytes
        width, mixes = streams * build.hidden_size, streams * (2 + streams) if writes else streams
        weights = (*matrices(width, {"hc_fn": mixes}, "none"), Weight("hc_base", (mixes,)))
        weights += (Weight("hc_scale", (3 if writes else 1,)),)
        if style.fused_elementwise:  # Sinkhorn's iterations are one kernel, which backward runs again
            work = Elementwise(
                size * (width + build.hidden_size), size * (2 * width + build.hidden_size), Share.SEQUENCE
            )
            saved, launches = size * width + 2 * FP32 * mixes, Launches(4, 6)
        else:  # the streams are copied to fp32 and normed
            steps = 2 * self.sinkhorn_iterations * writes
            work = Elementwise(40 * width, 100 * width, Share.SEQUENCE)
            saved = (size + 2 * FP32) * width + FP32 * (4 * mixes + steps * streams * (streams + 1))
            launches = Launches(24 + 3 * steps, 40 + 7 * steps)
        gemm = Linear(width, mixes, "none", style.unquantized if style.fused_elementwise else "fp32")
        return [
            Op("hyper_connection", gemm, Launches(1, 2), weights=weights),
            Op("hyper_connection", work, launches, (Tensor(saved, Share.SEQUENCE),)),
        ]

    def _gated(self, build: Build, rank: int, writes: bool) -> list[Op]:
        width, size = self.streams * build.hidden_size, build.style.element_bytes
        ops = norm(build, width, Share.SEQUENCE, (Weight("hc_norm", (width,)),), "norm", feeds_matmul=False)
        down = {"input_mix_weight_down": rank} | ({"block_inject_weight": self.streams} if writes else {})
        ops += linear(build, width, down, "none")
        ops.append(keep("projection", Tensor(size * rank, Share.SEQUENCE), matmul_input(build, rank, Share.SEQUENCE)))
        ops += linear(build, rank, {"input_mix_weight_up": width}, "none")
        passes, launches = (2, Launches(3, 4)) if build.style.fused_elementwise else (6, Launches(9, 14))
        work = Elementwise(passes * size * width, 2 * passes * size * width, Share.SEQUENCE)
        saved = Tensor(2 * size * width, Share.SEQUENCE), matmul_input(build, build.hidden_size, Share.SEQUENCE)
        return [*ops, Op("projection", work, launches, saved)]


@dataclass(frozen=True)
class StreamsHead(Part):
    """The head of a model with several streams, which it first reads as one."""

    connections: HyperConnections
    head: Part

    def ops(self, build: Build) -> list[Op]:
        build = build._replace(style=build.style._replace(precision=build.style.unquantized))
        last_norm = len(stream_norm(build)) * self.connections.replaces_norms  # the head's first ops
        return [*self.connections.read(build, writes=False), *self.head.ops(build)[last_norm:]]
