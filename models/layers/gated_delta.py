"""Gated DeltaNet: linear attention whose state decays by one gate for each head."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ..base.arithmetic import Arithmetic, N
from ..base.errors import InputError
from ..base.values import Frozen
from ..graph.mixing import Scan
from ..graph.ops import Elementwise, Launches, Op, Region
from ..graph.tensors import Share
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, enter_tp, leave_tp, linear
from .delta_rule import delta_rule, delta_rules
from .model_code import ModelCode
from .part import Build, HeadDim, Heads, Part
from .recurrent import by_heads, convolution, gated_norm, head_weights, input_projections


class GatedDelta(Frozen):
    key_heads: Heads
    value_heads: Heads
    key_dim: HeadDim  # of one head
    value_dim: HeadDim
    conv_kernel: HeadDim = 4
    sigmoid_gate: bool = False  # on the output, in place of a SiLU

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.value_heads % self.key_heads:
            raise InputError(f"{self.key_heads} does not divide {self.value_heads} value heads", field="key_heads")
        return self

    def part(self) -> Part:
        return GatedDeltaPart(self)


@dataclass(frozen=True)
class GatedDeltaPart(Part):
    config: GatedDelta

    def ops(self, build: Build) -> list[Op]:
        net, style = self.config, build.style
        heads, values = net.value_heads, net.value_heads * net.value_dim
        mixed = 2 * net.key_heads * net.key_dim + values
        widths = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        if build.code.packs_delta_projections:
            widths = {"in_proj_qkvz": mixed + values, "in_proj_ba": 2 * heads}
        # Parts of one projection are copied out of it, and their gradients joined.
        moved = (
            2 * style.element_bytes * (mixed + values) * (style.fused_projections or build.code.packs_delta_projections)
        )
        launches = Launches(3, 4) if style.fused_elementwise else Launches(10, 16)
        decay = head_weights(dt_bias=heads, A_log=heads)
        gates = Elementwise(moved + 10 * FP32 * heads, moved + 20 * FP32 * heads, Share.TENSOR)
        eager_bytes = FP32 * (3 - net.sigmoid_gate) + 2 * style.element_bytes  # a SiLU saves its input too
        return [
            enter_tp(build),
            *input_projections(build, widths),
            Op("projection", gates, launches, by_heads(3 * FP32 * heads), weights=decay),
            convolution(build, mixed, net.conv_kernel, fused=not style.runs_model_code),
            *delta_rule(build, Scan("gated_delta", heads, net.key_heads, net.key_dim, net.value_dim)),
            *gated_norm(build, values, Weight("norm", (net.value_dim,)), eager_bytes),
            *linear(build, values, {"out_proj": build.hidden_size}, "row"),
            leave_tp(build),
        ]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        return delta_rules(math, axes, self.config.key_heads)

    @property
    def region(self) -> Region:
        return "gdn"

    def input_readers(self, code: ModelCode) -> int:
        return 2 if code.packs_delta_projections else 4
