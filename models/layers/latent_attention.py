"""Multi-head latent attention (MLA): queries, keys and values come up from narrow latents."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..base.arithmetic import Arithmetic, N
from ..base.values import Frozen
from ..graph.mixing import SparseAttention
from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .attention_core import Core
from .common import keep, linear, norm, rotary
from .indexer import Indexer
from .model_code import ModelCode
from .part import Build, HeadDim, Part, Width


class LatentAttention(Frozen):
    """With this, `Attention.head_dim` is the query width, rotary part included."""

    query_rank: Width | None
    kv_rank: Width
    rope_dim: HeadDim
    value_dim: HeadDim

    def part(self, core: Core, bias: bool, rotary: bool, indexer: Indexer | None) -> Part:
        if indexer:  # sparse kernels attend to the latent itself, with the up-projection absorbed on either side
            latent = self.kv_rank + self.rope_dim
            core = core._replace(selection=SparseAttention(core.shape.heads, 1, latent, self.kv_rank, indexer.top_k))
        return LatentAttentionPart(self, core, bias, rotary, indexer)


@dataclass(frozen=True)
class LatentAttentionPart(Part):
    config: LatentAttention
    core: Core
    bias: bool  # of the down-projections
    rotary: bool
    indexer: Indexer | None

    def ops(self, build: Build) -> list[Op]:
        latent, shape, style, hidden = self.config, self.core.shape, build.style, build.hidden_size
        query, kv_up = shape.heads * shape.head_dim, shape.heads * (shape.head_dim - latent.rope_dim + latent.value_dim)
        if latent.query_rank:
            ops = self._down(build, "q_a_proj", latent.query_rank, 0)
            ops += linear(build, latent.query_rank, {"q_b_proj": query}, "column", module="latent_up")
        else:
            ops = linear(build, hidden, {"q_proj": query}, "column", module="latent_up")
        ops += self._down(build, "kv_a_proj_with_mqa", latent.kv_rank, latent.rope_dim)
        ops += linear(build, latent.kv_rank, {"kv_b_proj": kv_up}, "column", module="latent_up")
        ops += [rotary(build, (shape.heads + 1) * latent.rope_dim, "latent_up")] * self.rotary
        ops += self._indexer(build)
        if self.core.is_sparse(build):
            return self.core.after(build, [*ops, *self._absorbed(build)])
        # Queries and keys are each joined from two parts. Eager values are a view that pins the whole up-projection.
        values = kv_up if self.core.is_fused(build) and not style.fused_elementwise else shape.heads * latent.value_dim
        size, passes = style.element_bytes, 2 if style.fused_elementwise else 5
        join = Elementwise(2 * size * (query + kv_up), passes * size * (query + kv_up), Share.TENSOR)
        joined = Tensor(size * (2 * query + values), Share.TENSOR, input_of="core_attn")
        ops.append(Op("latent_up", join, Launches(4, 8), (joined,)))
        return self.core.after(build, ops)

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        return self.core.rules(math, axes)

    @property
    def holds_norm(self) -> bool:
        return False

    def input_readers(self, code: ModelCode) -> int:
        return 2

    def _indexer(self, build: Build) -> list[Op]:
        if not (indexer := self.indexer):
            return []
        hidden, dim = build.hidden_size, indexer.head_dim
        projections = {"wq_b": (self.config.query_rank or hidden, indexer.width), "wk": (hidden, dim)}
        projections["weights_proj"] = hidden, indexer.heads
        return indexer.ops(build, projections, (Weight("k_norm", (dim,)), Weight("k_norm.bias", (dim,))), indexer.top_k)

    def _absorbed(self, build: Build) -> list[Op]:
        """Each head's query, before and after it is taken into the latent's space, and its output there."""
        latent, shape, size = self.config, self.core.shape, build.style.element_bytes
        key = size * (latent.kv_rank + latent.rope_dim)
        queries, outputs = shape.heads * key, size * shape.heads * latent.kv_rank
        saved = Tensor(queries + size * shape.heads * shape.head_dim, Share.TENSOR), Tensor(key, Share.WHOLE)
        join = Op("latent_up", Elementwise(2 * queries, 2 * queries, Share.TENSOR), Launches(4, 8), saved)
        return [join, keep("core_attention", Tensor(outputs, Share.TENSOR))]

    def _down(self, build: Build, name: str, rank: int, rope_dim: int) -> list[Op]:
        down = linear(build, build.hidden_size, {name: rank + rope_dim}, "none", bias=self.bias)
        return down + norm(build, rank, Share.SEQUENCE, (Weight("latent_norm", (rank,)),), "projection", True)
