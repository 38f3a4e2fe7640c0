"""The residual stream, which joins a layer's parts: their norms and additions."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from .common import keep, stream_norm
from .part import Build, Part

NormPlacement = Literal["pre", "post", "both"]


class Residual(NamedTuple):
    norm_placement: NormPlacement
    parallel: bool  # all parts read the layer's input
    dropout: bool

    def join(self, build: Build, parts: Iterable[Part]) -> list[Op]:
        ops: list[Op] = []
        for part in parts:
            if self.norm_placement == "post":
                ops.append(keep("residual", Tensor(build.style.matmul_input_bytes * build.hidden_size, Share.SEQUENCE)))
            else:  # parallel parts' norms read one tensor, which the first has saved
                ops += [op for op in stream_norm(build) if op.work or not (self.parallel and ops)]
            ops += part.ops(build)
            if self.norm_placement != "pre":
                ops += stream_norm(build, feeds_matmul=False)
            ops.append(self._add(build))
        return ops

    def _add(self, build: Build) -> Op:
        """Backward adds the two gradients that meet where the stream forked."""
        size, width = build.style.element_bytes, build.hidden_size
        if not self.dropout:
            return Op("residual", Elementwise(3 * size * width, 3 * size * width, Share.SEQUENCE))
        forward = 3 * size + 1 + (0 if build.style.fused_elementwise else 2 * size)
        work = Elementwise(forward * width, (5 * size + 1) * width, Share.SEQUENCE)
        return Op("residual", work, Launches(2, 2), (Tensor(width, Share.SEQUENCE),))
