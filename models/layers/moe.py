"""A mixture of experts: a router, the experts that it chooses, and any that all tokens share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from ..base import limits
from ..base.arithmetic import Arithmetic, N
from ..base.errors import InputError
from ..graph.ops import NO_LAUNCHES, Elementwise, ExpertExchange, Launches, Linear, Op, Region, Routes
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32, keep, linear, matmul_input, matrices, stream_norm, within
from .config import LATER, Extended
from .mlp import Mlp
from .model_code import ModelCode
from .part import Build, Part, Width

ExpertCount = Annotated[int, Field(ge=1, le=limits.MAX_EXPERTS)]


class Experts(Extended):
    count: ExpertCount
    top_k: ExpertCount
    mlp_size: Width
    shared_mlp_size: Annotated[int, Field(ge=0, le=limits.MAX_WIDTH)] = 0  # all shared experts together
    shared_gate: bool = False
    bias: bool = False
    router_bias: bool = False  # a trained one; a load-balancing buffer is no parameter
    groups: ExpertCount = 1  # node-limited routing: a token reaches `top_groups` of these
    top_groups: ExpertCount = 1
    latent_size: Annotated[Width | None, LATER] = None  # tokens are projected to this width for the routed experts
    # The shared MLP is a dense one beside the experts: each branch is normed, and the router has a norm and scales.
    own_norms: Annotated[bool, LATER] = False

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.top_k > self.count:
            raise InputError(f"{self.top_k} is more than the {self.count} experts", field="top_k")
        if self.count % self.groups or self.top_groups > self.groups:
            raise InputError(f"{self.count} experts cannot be routed to {self.top_groups} of {self.groups} groups")
        return self

    @property
    def routes(self) -> Routes:
        return Routes(self.count, self.top_k, self.groups, self.top_groups)

    def part(self, dense: Mlp) -> Part:
        """Experts have the form of the model's dense MLP."""
        shared = replace(dense, width=self.shared_mlp_size) if self.shared_mlp_size else None
        return MoePart(self, replace(dense, width=self.mlp_size, bias=self.bias), shared, dense.bias)


@dataclass(frozen=True)
class MoePart(Part):
    config: Experts
    expert: Mlp
    shared: Mlp | None
    dense_bias: bool

    def ops(self, build: Build) -> list[Op]:
        latent, hidden = self.config.latent_size, build.hidden_size
        inner = build._replace(hidden_size=latent or hidden)
        experts = self._every_expert(inner) if build.code.runs_every_expert else self._routed(inner)
        if latent:
            down = linear(build, hidden, {"fc1_latent_proj": latent}, "none", bias=self.dense_bias)
            up = linear(build, latent, {"fc2_latent_proj": hidden}, "none", bias=self.dense_bias)
            experts = [*down, *experts, keep("projection", matmul_input(build, latent, Share.SEQUENCE)), *up]
        ops = [*self._router(build), *experts, *within("shared_experts", self._shared(build))]
        return self._with_own_norms(build, ops) if self.config.own_norms else ops

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterator[Rule[N]]:
        experts, mesh, sharding = self.config, axes.mesh, axes.sharding
        if self.shared:
            yield from self.shared.rules(math, axes)
        needs = f"ep must divide the {experts.count} experts"
        yield Rule("ep_divides_experts", math.divides(mesh.ep, experts.count), needs, ("ep",))
        needs = f"etp must divide the expert width of {experts.mlp_size}"
        yield Rule("etp_divides_experts", math.divides(mesh.etp, experts.mlp_size), needs, ("etp",))
        group, needs = mesh.ep * mesh.etp, "ep * etp must divide a stage's dp * cp * tp GPUs"
        yield Rule("experts_tile_stage", math.divides(group, mesh.stage_gpus), needs, ("ep", "etp", "dp", "cp", "tp"))
        tiles = math.any_of(sharding.zero == 0, math.divides(group, sharding.shard_size * mesh.tp))
        yield Rule(
            "experts_tile_shards", tiles, "ep * etp must divide shard_size * tp", ("ep", "etp", "shard_size", "tp")
        )

    @property
    def region(self) -> Region:
        return "moe"

    @property
    def holds_norm(self) -> bool:
        return False

    def input_readers(self, code: ModelCode) -> int:
        return self.expert.input_readers(code)

    def _with_own_norms(self, build: Build, ops: list[Op]) -> list[Op]:
        router, *rest = stream_norm(build)[::-1]  # the norm's weight is the router's scale
        scales = (*router.weights, Weight("per_expert_scale", (self.config.count,)))
        before_experts = stream_norm(build, feeds_matmul=False)
        after_each_branch = 2 * stream_norm(build, feeds_matmul=False)
        return [*rest, router._replace(weights=scales), *before_experts, *ops, *after_each_branch]

    def _router(self, build: Build) -> list[Op]:
        experts, style, hidden = self.config, build.style, build.hidden_size
        size, scores, ops = style.element_bytes, FP32 * experts.count, []
        if build.code.fp32_router and size < FP32:
            # The copy is saved in place of the router's input, which stays only for a shared expert.
            copy = Tensor((FP32 if self.shared else FP32 - size) * hidden, Share.SEQUENCE, "matmul")
            cast = Elementwise((size + 2 * FP32) * hidden, (size + 3 * FP32) * hidden, Share.SEQUENCE)
            ops.append(Op("router", cast, Launches(2, 2), (copy,)))
        weights = matrices(hidden, {"router": experts.count}, "none", experts.router_bias)
        ops.append(
            Op("router", Linear(hidden, experts.count, "none", style.unquantized), Launches(1, 2), weights=weights)
        )
        forward, backward, launches = (4, 4, Launches(6, 4)) if style.fused_routing else (16, 12, Launches(24, 14))
        choice = Elementwise(forward * scores, backward * scores, Share.SEQUENCE, routing=True)
        return [*ops, Op("router", choice, launches, (Tensor(scores + 36 * experts.top_k, Share.SEQUENCE),))]

    def _routed(self, build: Build) -> list[Op]:
        style, routes, hidden = build.style, self.config.routes, build.hidden_size
        size, elements, fused = style.element_bytes, routes.top_k * hidden, style.fused_routing
        rows = Tensor(size * elements, Share.ROUTED)
        # Fused, rows are gathered once on each side of the experts. Eager code also masks, weighs and sorts them.
        forward, backward, launches = (2, 2, Launches(2, 2)) if fused else (5, 8, Launches(6, 10))
        moved = forward * rows.bytes_per_token, backward * rows.bytes_per_token
        moves = Elementwise(*moved, Share.ROUTED, "permute" if fused else "copy", routing=True)
        # Eager backward holds the weighted rows' gradient and two products of it, in the precision of the weights.
        in_fp32 = build.code.fp32_expert_weights or style.weighs_rows_in_fp32
        weighted = Tensor((FP32 if in_fp32 else size) * elements, Share.ROUTED)
        outputs = () if fused else (weighted if style.saves_fp32_rows else rows,)
        return [
            Op("router", ExpertExchange("dispatch", size * hidden, routes), NO_LAUNCHES),
            Op(
                "router", moves, launches, (matmul_input(build, elements, Share.ROUTED, "expert_fc1"),), scratch=(rows,)
            ),
            *self.expert.local_ops(build, routes),
            *(self._model_code_moves(build) if style.runs_model_code and not style.fused_elementwise else ()),
            Op("router", moves, launches, outputs, scratch=(rows, rows) if fused else (weighted,) * 3),
            Op("router", ExpertExchange("combine", size * hidden, routes), NO_LAUNCHES),
        ]

    def _model_code_moves(self, build: Build) -> list[Op]:
        """Hugging Face's grouped experts mask the first projection's output, and gather a bias for every row."""
        size = build.style.element_bytes * self.config.top_k
        inner, row = size * self.expert.width * (2 if self.expert.gated else 1), size * build.hidden_size
        moves = [Elementwise(2 * inner, 2 * inner, Share.EXPERT)]
        if self.expert.bias:
            moves.append(Elementwise(5 * (inner + row), 3 * (inner + row), Share.EXPERT))
        if build.code.fp32_expert_weights and build.style.element_bytes < FP32:
            moves.append(Elementwise(6 * row, 15 * row, Share.ROUTED))
        return [Op("router", work) for work in moves]

    def _every_expert(self, build: Build) -> list[Op]:
        """Each token is repeated for every expert and scaled by its score, so the experts act as one wide MLP."""
        size = build.style.element_bytes * self.config.count * build.hidden_size
        rows, repeat = (Tensor(size, Share.SEQUENCE),) * 2, Elementwise(4 * size, 8 * size, Share.SEQUENCE)
        weights = tuple(weight for op in self.expert.local_ops(build, self.config.routes) for weight in op.weights)
        wide = replace(self.expert, width=self.config.count * self.expert.width)
        ops = wide.local_ops(build._replace(style=build.style._replace(fused_projections=True)))
        repeated = Op(
            "router", repeat, Launches(3, 6), (rows[0], rows[1]._replace(need="matmul")), scratch=rows, weights=weights
        )
        return [repeated, *(op._replace(weights=()) for op in ops)]

    def _shared(self, build: Build) -> list[Op]:
        ops, row = self.shared.ops(build) if self.shared else [], build.style.element_bytes * build.hidden_size
        if self.config.shared_gate:
            gate, saved = Elementwise(3 * row, 6 * row, Share.SEQUENCE), (Tensor(row, Share.SEQUENCE),)
            weights = matrices(build.hidden_size, {"shared_expert_gate": 1}, "none")
            ops.append(Op("router", gate, Launches(3, 5), saved, weights=weights))
        return ops
