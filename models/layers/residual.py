"""The residual stream, which joins a layer's parts: their norms and additions."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from .common import keep, matmul_input, saving_for, stream_norm, within
from .hyper_connections import HyperConnections
from .part import Build, Part

NormPlacement = Literal["pre", "post", "both"]


def _norm_before(build: Build, part: Part) -> list[Op]:
    ops, joined = [], build.style.norms_in_linears and part.holds_norm
    for op in stream_norm(build):
        if part.is_mixer:
            saved = (each._replace(input_of="qkv_linear") if each.need == "matmul" else each for each in op.saved)
            op = op._replace(saved=tuple(saved))
        op = saving_for("attn_norm", op) if part.is_mixer else op if op.work else saving_for("mlp_norm", op)
        ops += within(part.region, [op._replace(module="projection")]) if joined and op.work else [op]
    return ops


class Residual(NamedTuple):
    norm_placement: NormPlacement
    parallel: bool  # all parts read the layer's input
    dropout: bool
    connections: HyperConnections | None = None

    def join(self, build: Build, parts: Iterable[Part]) -> list[Op]:
        ops: list[Op] = []
        for part in parts:
            if part.joins_stream_itself:
                ops += part.ops(build)
                continue
            ops += self.connections.read(build) if self.connections else []
            if self.norm_placement == "post":
                ops.append(keep("residual", matmul_input(build, build.hidden_size, Share.SEQUENCE)))
            elif not (self.connections and self.connections.replaces_norms):
                # Parallel parts' norms read one tensor, which the first has saved.
                ops += [op for op in _norm_before(build, part) if op.work or not (self.parallel and ops)]
            ops += within(part.region, part.ops(build))
            if self.norm_placement != "pre":
                ops += stream_norm(build, feeds_matmul=False)
            ops.append(self.connections.write(build) if self.connections else self._add(build))
        return ops

    def _add(self, build: Build) -> Op:
        """Backward adds the two gradients that meet where the stream forked."""
        size, width = build.style.element_bytes, build.hidden_size
        if not self.dropout:
            return Op("residual", Elementwise(3 * size * width, 3 * size * width, Share.SEQUENCE))
        forward = 3 * size + 1 + (0 if build.style.fused_elementwise else 2 * size)
        work = Elementwise(forward * width, (5 * size + 1) * width, Share.SEQUENCE)
        return Op("residual", work, Launches(2, 2), (Tensor(width, Share.SEQUENCE),))
