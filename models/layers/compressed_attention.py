"""Compressed attention: one shared key and value, over a short window and a compressed past."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..base import limits
from ..base.arithmetic import Arithmetic, N
from ..base.values import Frozen
from ..graph.mixing import SparseAttention
from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .attention_core import Core
from .common import FP32, enter_tp, keep, leave_tp, linear, matmul_input, norm, rotary
from .indexer import Indexer
from .model_code import ModelCode
from .part import Build, HeadDim, Heads, Part, Width


class CompressedAttention(Frozen):
    """With an indexer, each compressed key also covers the tokens of the one before it."""

    query_rank: Width
    rope_dim: HeadDim
    output_groups: Heads  # each group of heads is projected to `output_rank`, and all of those to the stream
    output_rank: Width
    ratio: Annotated[int, Field(ge=0, le=limits.MAX_HEAD_DIM)] = 0  # tokens to a compressed key. 0: only the window

    def part(self, core: Core, indexer: Indexer | None) -> Part:
        shape = core.shape
        selection = SparseAttention(shape.heads, 1, shape.head_dim, shape.head_dim, shape.window)
        if self.ratio:
            top_k = indexer.top_k if indexer else None
            selection = selection._replace(top_k=top_k, compression=self.ratio, window=shape.window or 0)
        return CompressedAttentionPart(self, core._replace(selection=selection), indexer)


@dataclass(frozen=True)
class CompressedAttentionPart(Part):
    config: CompressedAttention
    core: Core
    indexer: Indexer | None

    def ops(self, build: Build) -> list[Op]:
        return [
            enter_tp(build),
            *self._queries(build),
            *self._keys(build),
            *self._compressor(build),
            *self._indexer(build),
            *self.core.attend(build),
            *self._output(build),
            leave_tp(build),
        ]

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        groups = self.config.output_groups
        needs = f"tp must divide the {groups} output groups of compressed attention"
        yield Rule("tp_divides_output_groups", math.divides(axes.mesh.tp, groups), needs, ("tp",))

    @property
    def holds_norm(self) -> bool:
        return False

    def input_readers(self, code: ModelCode) -> int:
        return 4 if self.config.ratio else 2

    def _queries(self, build: Build) -> list[Op]:
        rank, shape, size = self.config.query_rank, self.core.shape, build.style.element_bytes
        width = shape.heads * shape.head_dim
        ops = linear(build, build.hidden_size, {"q_a_proj": rank}, "none")
        ops += norm(build, rank, Share.SEQUENCE, (Weight("q_a_norm", (rank,)),), "projection", True)
        ops += linear(build, rank, {"q_b_proj": width}, "column", module="latent_up")
        # Each head is normed, without weights. Eager code takes the statistics from an fp32 copy.
        if build.style.fused_elementwise:
            work, launches, saved = Elementwise(2 * size * width, 3 * size * width, Share.TENSOR), Launches(), size
        else:
            work, launches, saved = Elementwise(26 * width, 60 * width, Share.TENSOR), Launches(8, 14), size + FP32
        queries = Tensor(size * width, Share.TENSOR, input_of="core_attn")
        ops.append(Op("latent_up", work, launches, (Tensor(saved * width, Share.TENSOR), queries)))
        return [*ops, rotary(build, shape.heads * self.config.rope_dim, "latent_up")]

    def _keys(self, build: Build) -> list[Op]:
        shape, ratio, size = self.core.shape, self.config.ratio, build.style.element_bytes
        ops = linear(build, build.hidden_size, {"kv_proj": shape.head_dim}, "none")
        ops += norm(build, shape.head_dim, Share.SEQUENCE, (Weight("kv_norm", (shape.head_dim,)),), "projection", False)
        row = size * shape.head_dim + (size * shape.head_dim // ratio if ratio else 0)
        if self.core.is_fused(build):
            return [
                *ops,
                Op("projection", Elementwise(4 * row, 4 * row, Share.WHOLE), saved=(Tensor(row, Share.WHOLE),)),
            ]
        repeated = 2 * shape.heads * row  # as keys, and as values
        work = Elementwise(repeated, repeated, Share.TENSOR)
        return [*ops, Op("projection", work, Launches(2, 2), (Tensor(repeated, Share.TENSOR),))]

    def _compressor(self, build: Build) -> list[Op]:
        """A compressed key is a mean of its tokens' keys, weighed for each channel by a softmax in fp32."""
        if not self.config.ratio:
            return []
        projections, weights = self._compression(build, "compressor", self.core.shape.head_dim)
        ops = [op for name, (ins, outs) in projections.items() for op in linear(build, ins, {name: outs}, "none")]
        width, size = weights[0].shape[1], build.style.element_bytes
        # Without overlap, the keys are a view that pins the softmax's input too.
        saved = Tensor((FP32 + (2 if self.indexer else 3) * size) * width, Share.SEQUENCE)
        passes, launches = (2, Launches(6, 8)) if build.style.fused_elementwise else (8, Launches(40, 60))
        work = Elementwise(passes * saved.bytes_per_token, 2 * passes * saved.bytes_per_token, Share.SEQUENCE)
        return [*ops, Op("projection", work, launches, (saved,), weights=weights)]

    def _compression(self, build: Build, name: str, dim: int) -> tuple[dict[str, tuple[int, int]], tuple[Weight, ...]]:
        width = dim * (2 if self.indexer else 1)
        projections = dict.fromkeys((f"{name}.kv_proj", f"{name}.gate_proj"), (build.hidden_size, width))
        return projections, (Weight("position_bias", (self.config.ratio, width)), Weight("kv_norm", (dim,)))

    def _indexer(self, build: Build) -> list[Op]:
        if not (indexer := self.indexer):
            return []
        projections, weights = self._compression(build, "indexer", indexer.head_dim)
        projections["indexer.q_b_proj"] = self.config.query_rank, indexer.width
        projections["weights_proj"] = build.hidden_size, indexer.heads
        return indexer.ops(build, projections, weights, indexer.top_k, self.config.ratio)

    def _output(self, build: Build) -> list[Op]:
        """The values carry the keys' rotation, which is undone. The groups' matrices are one batched matmul."""
        config, shape, style = self.config, self.core.shape, build.style
        width, ranks = shape.heads * shape.head_dim, config.output_groups * config.output_rank
        unquantized = build._replace(style=style._replace(precision=style.unquantized))
        return [
            rotary(build, shape.heads * config.rope_dim, "projection"),
            keep("projection", Tensor(style.element_bytes * width, Share.TENSOR, "input_and_matmul")),
            *linear(unquantized, width // config.output_groups, {"o_a_proj": ranks}, "column"),
            keep("projection", matmul_input(build, ranks, Share.TENSOR, "attn_proj")),
            *linear(build, ranks, {"o_b_proj": build.hidden_size}, "row"),
        ]
