"""Softmax attention, with as many key heads as query heads or fewer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import model_validator

from ..base.arithmetic import Arithmetic, N, ceil_div
from ..base.errors import InputError
from ..graph.mixing import SparseAttention
from ..graph.ops import CoreAttention, Elementwise, Launches, Op
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .attention_core import Core
from .common import bias_gradient, keep, linear, norm, rotary, saving_for
from .compressed_attention import CompressedAttention
from .config import LATER, Extended
from .indexer import Indexer
from .latent_attention import LatentAttention
from .model_code import ModelCode
from .part import Build, HeadDim, Heads, Part


class Attention(Extended):
    num_heads: Heads
    num_kv_heads: Heads
    head_dim: HeadDim
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["none", "head", "full", "unweighted"] = "none"  # over one head, all heads, or without weights
    sinks: bool = False
    rotary: bool = True
    fused_qkv: bool = False  # one projection in the Hugging Face model code
    softcap: bool = False
    dropout: bool = False
    chunked: bool = False  # a layer's window is a fixed block of the sequence, and does not slide
    latent: LatentAttention | None = None
    output_gate: Annotated[bool, LATER] = False  # the query's projection also makes a sigmoid gate on the output
    value_head_dim: Annotated[HeadDim | None, LATER] = None  # where it differs from `head_dim`
    keys_are_values: Annotated[bool, LATER] = False  # one projection makes both
    value_norm: Annotated[bool, LATER] = False  # without weights
    borrows_kv: Annotated[bool, LATER] = False  # the keys and values are an earlier layer's
    indexer: Annotated[Indexer | None, LATER] = None  # makes it sparse
    compressed: Annotated[CompressedAttention | None, LATER] = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise InputError(f"{self.num_kv_heads} does not divide {self.num_heads} heads", field="num_kv_heads")
        if self.latent and self.latent.rope_dim > self.head_dim:
            raise InputError(f"wider than the head's {self.head_dim}", field="latent.rope_dim")
        if self.keys_are_values and self.value_dim != self.head_dim:
            raise InputError("the keys cannot be values of another width", field="keys_are_values")
        for name in ("output_gate", "value_head_dim", "keys_are_values", "value_norm", "borrows_kv"):
            if getattr(self, name) and (self.latent or self.compressed):
                raise InputError("not modelled in latent or compressed attention", field=name)
        if compressed := self.compressed:
            if self.latent or self.num_kv_heads > 1:
                raise InputError("needs one KV head, and no `latent`", field="compressed")
            if self.num_heads % compressed.output_groups:
                raise InputError(f"does not divide {self.num_heads} heads", field="compressed.output_groups")
            if self.indexer and not compressed.ratio:
                raise InputError("has no compressed keys to choose from", field="indexer")
        return self

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.value_head_dim or self.head_dim

    @property
    def key_heads(self) -> int:
        """As the core sees them: latent attention makes a key for every query head."""
        return self.num_heads if self.latent else self.num_kv_heads

    def part(self, window: int | None, beside_windows: bool) -> Part:
        """For a layer with this window. `beside_windows`: some layer of the model has one."""
        shape = CoreAttention(self.num_heads, self.key_heads, self.head_dim, self.value_dim, window, self.chunked)
        core = Core(shape, self.sinks, self.softcap, self.dropout, self.output_bias, self.output_gate)
        if self.latent:
            return self.latent.part(core, self.qkv_bias, self.rotary, self.indexer)
        if self.compressed:
            return self.compressed.part(core, self.indexer)
        if self.indexer:
            core = core._replace(selection=SparseAttention(*shape[:4], self.indexer.top_k))
        # Where layers attend in chunks, those that see the whole sequence have neither positions nor a QK norm.
        return AttentionPart(self, core, positioned=window is not None or not (self.chunked and beside_windows))


@dataclass(frozen=True)
class AttentionPart(Part):
    config: Attention
    core: Core
    positioned: bool

    def ops(self, build: Build) -> list[Op]:
        attention, widths = self.config, self._widths
        query, key, by_kv_heads = attention.num_heads * attention.head_dim, widths.get("k_proj", 0), self._kv_share
        ops = self._projections(build)
        if attention.qk_norm != "none" and self.positioned:
            for name, width, share in (("q_norm", query, Share.TENSOR), ("k_norm", key, by_kv_heads))[: 1 + bool(key)]:
                weight = Weight(name, (attention.head_dim if attention.qk_norm == "head" else width,))
                weights = () if attention.qk_norm == "unweighted" else (weight,)
                ops += norm(build, width, share, weights, "projection", feeds_matmul=False)
        if attention.value_norm and key:
            ops += norm(build, widths.get("v_proj", key), by_kv_heads, (), "projection", feeds_matmul=False)
        if attention.rotary and self.positioned:
            ops.append(rotary(build, query + key, "projection"))
        return self.core.after(build, [*ops, *self._indexer(build), *self._core_inputs(build)])

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        return self.core.rules(math, axes)

    def input_readers(self, code: ModelCode) -> int:
        return 1 if self.config.fused_qkv else len(self._widths)

    @property
    def _kv_share(self) -> ByHeads:
        return ByHeads(self.config.num_kv_heads)

    @property
    def _widths(self) -> dict[str, int]:
        attention = self.config
        widths = {"q_proj": attention.num_heads * (attention.head_dim + attention.value_dim * attention.output_gate)}
        if not attention.borrows_kv:
            widths["k_proj"] = attention.num_kv_heads * attention.head_dim
            if not attention.keys_are_values:
                widths["v_proj"] = attention.num_kv_heads * attention.value_dim
        return widths

    def _projections(self, build: Build) -> list[Op]:
        attention, style, hidden, widths = self.config, build.style, build.hidden_size, self._widths
        all_three = style.element_bytes * sum(widths.values())
        if style.fused_projections or attention.fused_qkv:
            ops = linear(build, hidden, widths, "column", bias=attention.qkv_bias)
            # Backward joins three output gradients.
            ops.append(Op("projection", Elementwise(0, 2 * all_three, Share.TENSOR), Launches(0, 2)))
            if build.code.slices_projections and not style.fused_elementwise:
                # The three are cut out as slices, so each gradient is written into zeros of the full width, and added.
                ops.append(Op("projection", Elementwise(0, 9 * all_three, Share.TENSOR), Launches(0, 6)))
        else:
            ops = []
            for name, width in widths.items():
                ops += linear(build, hidden, {name: width}, "column", bias=attention.qkv_bias)
            sums = len(widths) - 1  # of their input gradients, in backward
            summed = Elementwise(0, 3 * sums * style.element_bytes * hidden, Share.WHOLE)
            ops.append(Op("projection", summed, Launches(0, sums)))
        return [*ops, bias_gradient(build, sum(widths.values()), Share.TENSOR)] if attention.qkv_bias else ops

    def _indexer(self, build: Build) -> list[Op]:
        if not (indexer := self.config.indexer):
            return []
        projections = {"index_qk_proj": (build.hidden_size, indexer.width + indexer.head_dim)}
        weights = tuple(Weight(name, (indexer.head_dim,)) for name in ("q_layernorm", "k_layernorm"))
        return indexer.ops(build, projections, weights, ceil_div(indexer.top_k, indexer.pooling), indexer.pooling)

    def _core_inputs(self, build: Build) -> list[Op]:
        """The queries, keys and values that the core saves."""
        attention, size, fused = self.config, build.style.element_bytes, self.core.is_fused(build)
        heads, kv_heads = attention.num_heads, attention.num_kv_heads
        key, pair = size * attention.head_dim, size * (attention.head_dim + attention.value_dim)  # of one head
        saved = [Tensor(heads * key, Share.TENSOR)]
        if kv_heads < heads and (
            self.core.is_masked(build) or not fused
        ):  # keys and values are repeated for every head
            repeat = Op("projection", Elementwise(heads * pair, heads * pair, Share.TENSOR), Launches(2, 2))
            return [repeat, saving_for("core_attn", keep("projection", *saved, Tensor(heads * pair, Share.TENSOR)))]
        saved += [Tensor(kv_heads * pair, self._kv_share)] * (not attention.borrows_kv)
        if fused and attention.fused_qkv and attention.rotary and not build.style.fused_elementwise:
            saved.append(Tensor((heads + kv_heads) * key, Share.TENSOR))  # the values are a view that pins all three
        return [saving_for("core_attn", keep("projection", *saved))]
