"""A dense feed-forward, which is also what each expert computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..base.arithmetic import Arithmetic, N
from ..graph.ops import Elementwise, Launches, Module, Op, Region, Routes
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import bias_gradient, enter_tp, leave_tp, linear, matmul_input, saving_for
from .model_code import ModelCode
from .part import Build, Part

Activation = Literal["silu", "gelu", "gelu_tanh", "gelu_new", "relu", "relu2", "clamped_silu", "bounded_silu", "xielu"]


class _Eager(NamedTuple):
    """An eager activation, in tensors of the MLP's width."""

    saved: float  # beyond its input and the product with the gate
    forward: int
    backward: int
    launches: int


_EAGER: dict[Activation, _Eager] = {
    "silu": _Eager(0, 2, 3, 1),
    "gelu": _Eager(0, 2, 3, 1),
    "gelu_tanh": _Eager(0, 2, 3, 1),
    "gelu_new": _Eager(3, 18, 32, 8),  # the tanh formula, written out in Python
    "relu": _Eager(-1, 2, 3, 1),  # its derivative needs only its output
    "relu2": _Eager(0, 4, 10, 2),
    "clamped_silu": _Eager(3, 13, 30, 7),
    "bounded_silu": _Eager(2, 6, 17, 3),  # both halves are clamped first
    "xielu": _Eager(3.5, 27, 50, 16),  # with a Boolean mask
}


@dataclass(frozen=True)
class Mlp(Part):
    width: int
    gated: bool
    activation: Activation
    bias: bool

    def ops(self, build: Build) -> list[Op]:
        biases = [
            bias_gradient(build, self.width, Share.TENSOR),
            bias_gradient(build, build.hidden_size, Share.SEQUENCE),
        ]
        return [enter_tp(build), *self.local_ops(build), leave_tp(build), *biases * self.bias]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        needs = f"tp must divide the MLP width of {self.width}"
        yield Rule("tp_divides_mlp", math.divides(axes.mesh.tp, self.width), needs, ("tp",))

    @property
    def region(self) -> Region:
        return "mlp"

    def input_readers(self, code: ModelCode) -> int:
        return 2 if self.gated and not code.slices_projections else 1

    def local_ops(self, build: Build, routes: Routes | None = None) -> list[Op]:
        """Without communication. With `routes`, for every expert that a token visits."""
        hidden, widths = build.hidden_size, dict.fromkeys(("gate_proj", "up_proj")[not self.gated :], self.width)
        one_gemm = bool(build.style.fused_projections or routes or build.code.slices_projections)
        up: Module = "experts_up" if routes else "projection"
        down: Module = "experts_down" if routes else "projection"
        ops = []
        for outputs in [widths] if one_gemm else [{name: self.width} for name in widths]:
            ops += linear(build, hidden, outputs, "column", bias=self.bias, module=up, routes=routes, saves_output=True)
        ops = [saving_for("moe_act", op) for op in ops] if routes else ops
        slopes = (Weight("alpha_p", (1,)), Weight("alpha_n", (1,))) if self.activation == "xielu" else ()
        ops.append(self._activate(build, routes, one_gemm)._replace(weights=slopes))
        return ops + linear(build, self.width, {"down_proj": hidden}, "row", bias=self.bias, module=down, routes=routes)

    def _activate(self, build: Build, routes: Routes | None, one_gemm: bool) -> Op:
        style, gated, inputs = build.style, self.gated, 2 if self.gated else 1
        module: Module = "expert_activation" if routes else "activation"
        share, elements = (Share.EXPERT, routes.top_k * self.width) if routes else (Share.TENSOR, self.width)
        unit = style.element_bytes * elements
        output, scratch = matmul_input(build, elements, share), (Tensor(inputs * unit, share),)
        if style.fused_elementwise and not style.eager_activation:
            work = Elementwise((inputs + 1) * unit, (2 * inputs + 1) * unit, share, "swiglu")
            return Op(module, work, saved=(output,), scratch=scratch)
        eager = _EAGER[self.activation]
        output = output._replace(need="input_and_matmul") if eager.saved + gated < 0 else output
        joins = 4 if gated and one_gemm else 0  # the halves' gradients are concatenated
        work = Elementwise((eager.forward + 3 * gated) * unit, (eager.backward + 6 * gated + joins) * unit, share)
        launches = Launches(eager.launches + gated, 2 * (eager.launches + gated))
        return Op(module, work, launches, (output, Tensor(int((eager.saved + gated) * unit), share)), scratch=scratch)
