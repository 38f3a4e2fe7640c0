"""Kimi delta attention: linear attention whose state decays by one gate for each channel."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..base.arithmetic import Arithmetic, N
from ..base.values import Frozen
from ..graph.mixing import Scan
from ..graph.ops import Elementwise, Launches, Op, Region
from ..graph.tensors import Share
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, enter_tp, keep, leave_tp, linear, matmul_input
from .delta_rule import delta_rule, delta_rules
from .model_code import ModelCode
from .part import Build, HeadDim, Heads, Part
from .recurrent import by_heads, convolution, gated_norm, head_weights, input_projections


class KimiDelta(Frozen):
    heads: Heads
    head_dim: HeadDim
    conv_kernel: HeadDim = 4

    def part(self) -> Part:
        return KimiDeltaPart(self)


@dataclass(frozen=True)
class KimiDeltaPart(Part):
    config: KimiDelta

    def ops(self, build: Build) -> list[Op]:
        heads, dim, style = self.config.heads, self.config.head_dim, build.style
        width = heads * dim
        joined = 2 * style.element_bytes * 3 * width * (not style.fused_projections)
        return [
            enter_tp(build),
            *input_projections(build, {"q_proj": width, "k_proj": width, "v_proj": width, "b_proj": heads}),
            Op("projection", Elementwise(joined, joined, Share.TENSOR), Launches(2, 2), by_heads(FP32 * heads)),
            convolution(build, 3 * width, self.config.conv_kernel, fused=not style.runs_model_code),
            *self._low_rank(build, "f"),
            self._decay(build),
            *delta_rule(build, Scan("kimi_delta", heads, heads, dim, dim)),
            *self._low_rank(build, "g"),
            *gated_norm(build, width, Weight("o_norm", (dim,)), eager_bytes=4 * FP32),
            *linear(build, width, {"o_proj": build.hidden_size}, "row"),
            leave_tp(build),
        ]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        return delta_rules(math, axes, self.config.heads)

    @property
    def region(self) -> Region:
        return "gdn"

    def input_readers(self, code: ModelCode) -> int:
        return 6

    def _low_rank(self, build: Build, gate: str) -> list[Op]:
        dim = self.config.head_dim
        return [
            *linear(build, build.hidden_size, {f"{gate}_a_proj": dim}, "none"),
            keep("projection", matmul_input(build, dim, Share.SEQUENCE)),
            *linear(build, dim, {f"{gate}_b_proj": self.config.heads * dim}, "column"),
        ]

    def _decay(self, build: Build) -> Op:
        """A softplus in fp32. Model code writes it out, and so saves its exponential, that plus one, and the choice."""
        width, size = self.config.heads * self.config.head_dim, build.style.element_bytes
        weights = head_weights(dt_bias=width, A_log=self.config.heads)
        if build.style.fused_elementwise:
            work = Elementwise((size + FP32) * width, (2 * size + FP32) * width, Share.TENSOR)
            return Op("projection", work, Launches(1, 2), by_heads(size * width), weights=weights)
        work = Elementwise(16 * FP32 * width, 26 * FP32 * width, Share.TENSOR)
        return Op("projection", work, Launches(10, 14), by_heads((3 * FP32 + 1) * width), weights=weights)
