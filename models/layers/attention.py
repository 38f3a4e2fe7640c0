"""Softmax attention, with as many key heads as query heads or fewer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from ..base.arithmetic import Arithmetic, N
from ..base.errors import InputError
from ..base.values import Frozen
from ..graph.ops import CoreAttention, Elementwise, Launches, Op
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .attention_core import Core
from .common import bias_gradient, keep, linear, norm, rotary, saving_for
from .latent_attention import LatentAttention, LatentAttentionPart
from .model_code import ModelCode
from .part import Build, HeadDim, Heads, Part


class Attention(Frozen):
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

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise InputError(f"{self.num_kv_heads} does not divide {self.num_heads} heads", field="num_kv_heads")
        if self.latent and self.latent.rope_dim > self.head_dim:
            raise InputError(f"wider than the head's {self.head_dim}", field="latent.rope_dim")
        return self

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def key_heads(self) -> int:
        """As the core sees them: latent attention makes a key for every query head."""
        return self.num_heads if self.latent else self.num_kv_heads

    def part(self, window: int | None, beside_windows: bool) -> Part:
        """For a layer with this window. `beside_windows`: some layer of the model has one."""
        shape = CoreAttention(self.num_heads, self.key_heads, self.head_dim, self.value_dim, window, self.chunked)
        core = Core(shape, self.sinks, self.softcap, self.dropout, self.output_bias)
        if self.latent:
            return LatentAttentionPart(self.latent, core, self.qkv_bias)
        # Where layers attend in chunks, those that see the whole sequence have neither positions nor a QK norm.
        return AttentionPart(self, core, positioned=window is not None or not (self.chunked and beside_windows))


@dataclass(frozen=True)
class AttentionPart(Part):
    config: Attention
    core: Core
    positioned: bool

    def ops(self, build: Build) -> list[Op]:
        attention = self.config
        query, kv = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
        ops = self._projections(build, query, kv)
        if attention.qk_norm != "none" and self.positioned:
            for name, width, share in (
                ("q_norm", query, Share.TENSOR),
                ("k_norm", kv, ByHeads(attention.num_kv_heads)),
            ):
                weight = Weight(name, (attention.head_dim if attention.qk_norm == "head" else width,))
                weights = () if attention.qk_norm == "unweighted" else (weight,)
                ops += norm(build, width, share, weights, "projection", feeds_matmul=False)
        if attention.rotary and self.positioned:
            ops.append(rotary(build, query + kv, "projection"))
        return self.core.after(build, [*ops, *self._core_inputs(build, query, kv)])

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        return self.core.rules(math, axes)

    def input_readers(self, code: ModelCode) -> int:
        return 1 if self.config.fused_qkv else 3

    def _projections(self, build: Build, query: int, kv: int) -> list[Op]:
        attention, style, hidden = self.config, build.style, build.hidden_size
        widths, all_three = {"q_proj": query, "k_proj": kv, "v_proj": kv}, style.element_bytes * (query + 2 * kv)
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
            # Backward sums three input gradients.
            ops.append(Op("projection", Elementwise(0, 6 * style.element_bytes * hidden, Share.WHOLE), Launches(0, 2)))
        return [*ops, bias_gradient(build, query + 2 * kv, Share.TENSOR)] if attention.qkv_bias else ops

    def _core_inputs(self, build: Build, query: int, kv: int) -> list[Op]:
        """The queries, keys and values that the core saves."""
        attention, size, fused = self.config, build.style.element_bytes, self.core.is_fused(build)
        queries = Tensor(size * query, Share.TENSOR)
        if kv < query and (self.core.is_masked(build) or not fused):  # keys and values are repeated for every head
            repeat = Op("projection", Elementwise(2 * size * query, 2 * size * query, Share.TENSOR), Launches(2, 2))
            return [repeat, saving_for("core_attn", keep("projection", queries, queries, queries))]
        saved = [queries, Tensor(2 * size * kv, ByHeads(attention.num_kv_heads))]
        if fused and attention.fused_qkv and attention.rotary and not build.style.fused_elementwise:
            saved.append(Tensor(size * (query + kv), Share.TENSOR))  # the values are a view that pins all three
        return [saving_for("core_attn", keep("projection", *saved))]
