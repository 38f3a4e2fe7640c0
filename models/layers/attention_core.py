"""What every kind of softmax attention does once it has its queries, keys and values."""

from collections.abc import Iterator
from typing import NamedTuple

from ..base.arithmetic import Arithmetic, N
from ..graph.ops import CoreAttention, Elementwise, Launches, Op
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight, WeightSplit
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, bias_gradient, enter_tp, leave_tp, linear, matmul_input
from .part import Build


class Core(NamedTuple):
    shape: CoreAttention
    sinks: bool
    softcap: bool
    dropout: bool
    output_bias: bool

    def after(self, build: Build, projections: list[Op]) -> list[Op]:
        """The whole part, given the ops that make the queries, keys and values."""
        first, *others = self._fused(build) if self.is_fused(build) else self._unfused(build)
        sinks = (Weight("sinks", (self.shape.heads,), WeightSplit.TENSOR),) * self.sinks
        width, hidden = self.shape.heads * self.shape.value_dim, build.hidden_size
        return [
            enter_tp(build),
            *projections,
            first._replace(weights=sinks),
            *others,
            self._output(build, width),
            *linear(build, width, {"o_proj": hidden}, "row", bias=self.output_bias),
            leave_tp(build),
            *[bias_gradient(build, hidden, Share.SEQUENCE)] * self.output_bias,
        ]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        needs = f"tp must divide the {self.shape.heads} attention heads"
        yield Rule("tp_divides_heads", math.divides(axes.mesh.tp, self.shape.heads), needs, ("tp",))

    def is_fused(self, build: Build) -> bool:
        """PyTorch's fused attention has no sinks, so model code that has them falls back to stored scores."""
        style = build.style
        return style.fused_attention and not (self.sinks and not style.fused_elementwise and style.runs_model_code)

    def is_masked(self, build: Build) -> bool:
        """FlashAttention has windows. PyTorch's own attention has none, so model code hands it a dense mask."""
        through_sdpa = build.style.runs_model_code and build.style.attention_kernel == "vendor"
        return through_sdpa and self.shape.window is not None and self.shape.window <= build.seq_len

    def _fused(self, build: Build) -> list[Op]:
        shape, size = self.shape, build.style.element_bytes
        saved: tuple[Tensor, ...] = (Tensor(FP32 * shape.heads, Share.TENSOR),)
        if self.is_masked(build):
            shape = shape._replace(window=None, dense_mask=True)
            saved = (*saved, Tensor(size * build.seq_len, Share.WHOLE))
        output = Tensor(size * shape.heads * shape.value_dim, Share.TENSOR)
        scratch = [Tensor((3 * size + FP32) * shape.heads * shape.head_dim, Share.TENSOR)]
        if (
            shape.window and not build.style.ring_has_windows
        ):  # all keys and values, their gradients, and a copy of those
            keys = shape.kv_heads * (shape.head_dim + shape.value_dim)
            scratch.append(Tensor(3 * size * keys, ByHeads(shape.kv_heads, all_keys=True)))
        return [Op("core_attention", shape, Launches(2, 4), saved, output, tuple(scratch))]

    def _unfused(self, build: Build) -> list[Op]:
        style, size, scores = build.style, build.style.element_bytes, self.shape.heads * build.seq_len
        in_fp32 = not style.fused_elementwise and build.code.fp32_softmax and size < FP32
        if style.fused_elementwise:
            forward, backward, launches = 2 * size, 3 * size, Launches(1, 1)
        else:  # scale, mask, and a softmax that may run in fp32 and be cast back
            forward, backward, launches = 6 * size + 16 * in_fp32, 5 * size + 18 * in_fp32, Launches(5, 4)
            if self.sinks:  # one more column joins the scores, and rows of odd length are not vectorised
                forward, backward = forward + 18 * size, backward + 16 * size
        softmax_bytes = FP32 if in_fp32 else size
        # What multiplies the values is the softmax's own output, unless a cast or dropout makes another tensor of it.
        later_bytes = size + 1 if self.dropout else size * in_fp32
        saved = Tensor((softmax_bytes + later_bytes + size * self.softcap) * scores, Share.TENSOR)
        # PyTorch's softmax backward holds its incoming gradient, that times the output, and its result.
        scratch_bytes = size if style.fused_elementwise else max(3 * softmax_bytes - later_bytes, 2 * size)
        if self.softcap:
            forward, backward = forward + 2 * size, backward + 3 * size
        if self.dropout:
            forward, backward = forward + 2 * size + 1, backward + 2 * size + 1
        softmax = Elementwise(forward * scores, backward * scores, Share.TENSOR)
        return [
            Op("core_attention", self.shape._replace(window=None, fused=False), Launches(3, 6)),
            Op("core_attention", softmax, launches, (saved,), scratch=(Tensor(scratch_bytes * scores, Share.TENSOR),)),
        ]

    def _output(self, build: Build, width: int) -> Op:
        """Fused attention needs its own output in backward; the projection needs it too, in its own precision."""
        style, fused = build.style, self.is_fused(build)
        saved = [matmul_input(build, width, Share.TENSOR, "attn_proj")]
        # The vendor's kernel lays its output out as the queries are. With heads first, it is copied for the projection.
        heads_first = build.code.joins_queries and style.attention_kernel == "vendor"
        copied = not fused or (heads_first and not style.fused_elementwise)
        if fused:
            saved.append(Tensor(style.element_bytes * width, Share.RING, input_of="core_attn"))
            if copied or style.quantized:
                saved.append(Tensor(style.element_bytes * width, Share.TENSOR, input_of="core_attn"))
            else:
                saved[0] = saved[0]._replace(need="input_and_matmul")
        moved = 2 * style.element_bytes * width * copied
        return Op("projection", Elementwise(moved, moved, Share.TENSOR), Launches(copied, copied), tuple(saved))
