"""What every kind of softmax attention does once it has its queries, keys and values."""

from collections.abc import Iterator
from typing import NamedTuple

from ..base.arithmetic import Arithmetic, N
from ..graph.mixing import SparseAttention
from ..graph.ops import CoreAttention, Elementwise, Launches, Op
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight, WeightSplit
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, bias_gradient, enter_tp, leave_tp, linear, matmul_input
from .indexer import INDEX_BYTES
from .part import Build


class Core(NamedTuple):
    shape: CoreAttention
    sinks: bool
    softcap: bool
    dropout: bool
    output_bias: bool
    output_gate: bool = False
    selection: SparseAttention | None = None  # where each query attends to some of the keys only

    def after(self, build: Build, projections: list[Op]) -> list[Op]:
        """The whole part, given the ops that make the queries, keys and values."""
        width, hidden = self.shape.heads * self.shape.value_dim, build.hidden_size
        return [
            enter_tp(build),
            *projections,
            *self.attend(build),
            self._output(build, width),
            *linear(build, width, {"o_proj": hidden}, "row", bias=self.output_bias),
            leave_tp(build),
            *[bias_gradient(build, hidden, Share.SEQUENCE)] * self.output_bias,
        ]

    def attend(self, build: Build) -> list[Op]:
        if self.selection and self.is_sparse(build):
            first, others = self._sparse(build, self.selection), []
        else:
            first, *others = self._fused(build) if self.is_fused(build) else self._unfused(build)
        sinks = (Weight("sinks", (self.shape.heads,), WeightSplit.TENSOR),) * self.sinks
        return [first._replace(weights=sinks), *others]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        needs = f"tp must divide the {self.shape.heads} attention heads"
        yield Rule("tp_divides_heads", math.divides(axes.mesh.tp, self.shape.heads), needs, ("tp",))

    def is_fused(self, build: Build) -> bool:
        """PyTorch's fused attention has no sinks, so model code that has them falls back to stored scores."""
        style = build.style
        return style.fused_attention and not (self.sinks and not style.fused_elementwise and style.runs_model_code)

    def is_sparse(self, build: Build) -> bool:
        """Model code turns a choice of keys into a mask, which saves no work."""
        return self.selection is not None and build.style.fused_sparse and not build.style.runs_model_code

    def is_masked(self, build: Build) -> bool:
        """FlashAttention has windows. PyTorch's own attention has none, so model code hands it a dense mask."""
        if self.selection:
            return not self.is_sparse(build)
        through_sdpa = build.style.runs_model_code and build.style.attention_kernel == "vendor"
        return through_sdpa and self.shape.window is not None and self.shape.window <= build.seq_len

    def _sparse(self, build: Build, selection: SparseAttention) -> Op:
        size, heads = build.style.element_bytes, selection.heads
        chosen = min(selection.top_k or build.seq_len, build.seq_len // selection.compression) + selection.window
        saved = Tensor(FP32 * heads, Share.TENSOR), Tensor(INDEX_BYTES * chosen, Share.WHOLE)
        output = Tensor(size * heads * selection.value_dim, Share.TENSOR)
        scratch = (Tensor(size * heads * (selection.head_dim + selection.value_dim), Share.TENSOR),)
        return Op("core_attention", selection, Launches(4, 6), saved, output, scratch)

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
        style, size, keys = build.style, build.style.element_bytes, build.seq_len
        if self.selection and self.selection.compression > 1:  # compressed keys follow the tokens' own
            keys += keys // self.selection.compression
        scores = self.shape.heads * keys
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
            if copied or style.quantized or self.output_gate:
                saved.append(Tensor(style.element_bytes * width, Share.TENSOR, input_of="core_attn"))
            else:
                saved[0] = saved[0]._replace(need="input_and_matmul")
        moved = 2 * style.element_bytes * width * copied
        if not self.output_gate:
            return Op("projection", Elementwise(moved, moved, Share.TENSOR), Launches(copied, copied), tuple(saved))
        # The product's gradients need both factors. Eager code also copies the gate out from between the queries.
        row = style.element_bytes * width
        saved += [Tensor(row, Share.TENSOR)] * (1 + copied)
        forward, backward, launches = (3, 5, 1) if style.fused_elementwise else (7, 13, 3)
        work = Elementwise(moved + forward * row, moved + backward * row, Share.TENSOR)
        return Op("projection", work, Launches(copied + launches, copied + 2 * launches), tuple(saved))
