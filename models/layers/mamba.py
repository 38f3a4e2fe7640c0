"""Mamba-2: a state-space mixer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ..base.arithmetic import Arithmetic, N, ceil_div
from ..base.errors import InputError
from ..base.values import Frozen
from ..graph.mixing import Scan
from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, enter_tp, leave_tp, linear, matmul_input
from .part import Build, HeadDim, Heads, Part
from .recurrent import SCALARS_PER_HEAD, by_heads, convolution, gated_norm, has_scan_kernels, head_weights


class Mamba2(Frozen):
    heads: Heads
    head_dim: HeadDim
    state_size: HeadDim
    groups: Heads = 1  # the heads of a group share B and C
    conv_kernel: HeadDim = 4
    chunk_size: HeadDim = 128
    conv_bias: bool = True
    bias: bool = False  # of both projections

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.heads % self.groups:
            raise InputError(f"{self.groups} does not divide {self.heads} heads", field="groups")
        return self

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def projected_size(self) -> int:
        """The gate, what is convolved, and each head's time step."""
        return self.inner_size + self.conv_channels + self.heads

    def part(self) -> Part:
        return Mamba2Part(self)


@dataclass(frozen=True)
class Mamba2Part(Part):
    config: Mamba2

    def ops(self, build: Build) -> list[Op]:
        mamba, hidden, kernels = self.config, build.hidden_size, has_scan_kernels(build)
        scan = Scan("mamba2", mamba.heads, mamba.groups, mamba.state_size, mamba.head_dim, mamba.chunk_size)
        (norm,) = head_weights(norm=mamba.inner_size)
        first, *others = self._kernels(build, scan, norm) if kernels else self._pytorch(build, scan, norm)
        return [
            enter_tp(build),
            *linear(build, hidden, {"in_proj": mamba.projected_size}, "column", bias=mamba.bias),
            convolution(build, mamba.conv_channels, mamba.conv_kernel, kernels, mamba.conv_bias),
            first._replace(weights=head_weights(dt_bias=mamba.heads, A_log=mamba.heads, D=mamba.heads)),
            *others,
            *linear(build, mamba.inner_size, {"out_proj": hidden}, "row", bias=mamba.bias),
            leave_tp(build),
        ]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        """cp trades its part of the sequence for a part of the heads, and copies a group that it cannot split."""
        heads, groups, tp = self.config.heads, self.config.groups, axes.mesh.tp
        parts = tp * axes.mesh.cp
        needs = f"tp must divide the {groups} Mamba groups"
        yield Rule("tp_divides_mamba_groups", math.divides(tp, groups), needs, ("tp",))
        needs = f"tp * cp must divide the {heads} Mamba heads"
        yield Rule("tp_cp_divide_mamba_heads", math.divides(parts, heads), needs, ("tp", "cp"))
        holds = math.any_of(math.divides(parts, groups), math.divides(groups, parts))
        needs = f"tp * cp must divide the {groups} Mamba groups, or be a multiple of them"
        yield Rule("cp_fits_mamba_groups", holds, needs, ("tp", "cp"))

    def _kernels(self, build: Build, scan: Scan, norm: Weight) -> list[Op]:
        """mamba-ssm saves the projection and the scan's output. Backward runs the convolution and the states again."""
        mamba, size = self.config, build.style.element_bytes
        inner, convolved, projected = size * mamba.inner_size, size * mamba.conv_channels, size * mamba.projected_size
        states = FP32 * mamba.inner_size * mamba.state_size // mamba.chunk_size
        scratch = by_heads(2 * states, 2 * FP32 * mamba.groups * mamba.chunk_size, projected, 2 * convolved, 2 * inner)
        saved = by_heads(projected - convolved, inner)
        ops = [Op("scan", scan, Launches(7, 16), saved, Tensor(inner, Share.TENSOR), scratch)]
        if build.style.runs_model_code:  # one function goes on through the norm and the output's projection
            work = Elementwise(3 * inner, 2 * convolved + 6 * inner, Share.TENSOR)
            return [*ops, Op("projection", work, Launches(1, 3), weights=(norm,))]
        # The kernel applies the gate. It takes the batch first, so its input and output are transposed.
        moved = 2 * (projected + inner)
        ops.append(Op("projection", Elementwise(moved + 2 * inner, moved + 2 * convolved + 3 * inner, Share.TENSOR)))
        saved = (Tensor(inner, Share.TENSOR), matmul_input(build, mamba.inner_size, Share.TENSOR))
        work = Elementwise(2 * inner, 4 * inner, Share.TENSOR, "rmsnorm")
        return [*ops, Op("projection", work, Launches(1, 2), saved, weights=(norm,))]

    def _pytorch(self, build: Build, scan: Scan, norm: Weight) -> list[Op]:
        """Model code's fallback works in fp32, with B and C repeated for every head."""
        mamba, size = self.config, build.style.element_bytes
        chunk, state, dim = mamba.chunk_size, mamba.state_size, mamba.head_dim
        states = dim * state * (2 * ceil_div(build.seq_len, chunk) + 1) // build.seq_len  # with the initial one
        each_head = 3 * chunk + 5 * state + 5 * dim + states + SCALARS_PER_HEAD
        saved = FP32 * mamba.heads * each_head
        pinned = size * (mamba.projected_size - mamba.conv_channels)  # the convolution's input is a view
        traffic, scratch = Elementwise(5 * saved, 10 * saved, Share.TENSOR), by_heads(3 * FP32 * mamba.heads * chunk)
        return [
            Op("scan", scan),
            Op("scan", traffic, Launches(60, 110), by_heads(saved, pinned), scratch=scratch),
            *gated_norm(build, mamba.inner_size, norm, eager_bytes=5 * FP32),
        ]
