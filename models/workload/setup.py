"""A model and its software on one kind of GPU, and all that has been worked out for them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from ..architecture.blocks import Block, Blocks, blocks_of
from ..architecture.model import Architecture
from ..base.values import ScheduleName
from ..frameworks.base import Framework
from ..frameworks.stack import Features, Situation, Stack
from ..frameworks.state import State
from ..graph.adapters import with_adapters
from ..graph.buffers import with_context_buffers, with_gathered_inputs, with_gathered_tokens
from ..graph.ops import Graph
from ..graph.policy import KEEP_ALL, REPLAY_ALL, Policy, Retention, retention
from ..hardware.gpu import Gpu
from ..hardware.kernels import Kernel
from ..hardware.table import CostTable
from ..layout.layout import Layout
from ..pipeline.shape import Piece, Pipeline, balanced_split
from .lora import adapters_of, named_matrices

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def per_setup(
    function: Callable[Concatenate["Setup", Arguments], Result],
) -> Callable[Concatenate["Setup", Arguments], Result]:
    """Memoises a function of a setup and hashable, positional arguments.

    Variants share the result, so the function may read only what `Stack.without_features` keeps.
    """

    @wraps(function)
    def memoised(setup: "Setup", /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result:
        if (result := setup.memo.get(key := (function, arguments))) is None:
            result = setup.memo.setdefault(key, function(setup, *arguments, **none))
        return cast(Result, result)

    return memoised


@dataclass(frozen=True, eq=False)
class Setup:
    """It has no batch, price or fitted constant, so workloads that differ only in those can share its results."""

    model: Architecture
    gpu: Gpu
    framework: Framework
    stack: Stack
    seq_len: int
    table: CostTable
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    original: "Setup | None" = field(default=None, init=False, repr=False)  # that it is a variant of

    def __post_init__(self) -> None:
        if self.stack.lora:
            named_matrices(self.blocks, self.stack.lora)  # refuses a target that the model lacks

    @cached_property
    def blocks(self) -> Blocks:
        return blocks_of(self.model)

    def variant(self, stack: Stack) -> "Setup":
        """The same job under other switches, modules or offload. It shares all that those leave alone."""
        original, variant = self.original or self, replace(self, stack=stack)
        memo = original.memo.setdefault(stack.without_features(), {})
        vars(variant).update(original=original, blocks=original.blocks, memo=memo)
        return variant

    @property
    def document_len(self) -> int:
        """How far a token can see at most. Packed documents are taken to be all of the mean length."""
        return min(self.stack.mean_document_len or self.seq_len, self.seq_len)

    @property
    def mtp_layers(self) -> int:
        return self.model.mtp_layers if self.framework.trains_mtp else 0

    def benchmark_s(self, kernel: Kernel) -> float:
        return self.table.timing(self.gpu, kernel).time_s

    def policy(self, piece: Piece, recompute: int) -> Policy:
        if not piece.block.is_layer or (piece.block.role == "mtp" and not self.stack.recomputes_mtp):
            return KEEP_ALL
        return REPLAY_ALL if piece.recomputed else self.stack.policy(recompute)

    @per_setup
    def graph(self, block: Block) -> Graph:
        stack = self.stack
        graph = block.graph(stack.style, self.seq_len)
        if block.is_layer:
            graph = with_context_buffers(
                graph, stack.style, stack.cp_kind, stack.saves_gathered_keys, stack.may_deal_heads
            )
            graph = graph if stack.saves_input_shards else with_gathered_inputs(graph)
            graph = with_gathered_tokens(graph) if stack.dispatcher == "allgather" else graph
        if lora := stack.lora:
            graph = with_adapters(
                graph, adapters_of(block, named_matrices(self.blocks, lora), lora, stack), stack.style
            )
        return graph

    @per_setup
    def retention(self, block: Block, policy: Policy) -> Retention:
        return retention(self.graph(block), policy, self.stack.offload.activations if block.is_layer else 0.0)

    @per_setup
    def state(self, zero: int, pipelined: bool) -> State:
        return self.framework.state(self.stack, zero, pipelined)

    def features(self, situation: Situation) -> Features:
        if (features := self._features.get(situation)) is None:
            where = self.stack, self.model, self.gpu, situation
            features = self.framework.features(*where)
            if self.stack.per_layout:
                features = self.framework.quickest(*where, features)
            self._features[situation] = features
        return features

    @cached_property
    def _features(self) -> dict[Situation, Features]:
        """Never shared with a variant."""
        return {}

    @per_setup
    def pipeline(
        self,
        schedule: ScheduleName,
        pp: int,
        vpp: int,
        stage_layers: tuple[int, ...] | None,
        recompute_layers: tuple[int, ...] | None,
    ) -> Pipeline:
        if self.original:
            return self.original.pipeline(schedule, pp, vpp, stage_layers, recompute_layers)
        stage_layers = stage_layers or balanced_split(self.model.num_layers, pp * vpp)
        return Pipeline(self.blocks, self.mtp_layers, schedule, pp, vpp, stage_layers, recompute_layers or (0,) * pp)

    def pipeline_of(self, layout: Layout) -> Pipeline:
        return self.pipeline(layout.schedule, layout.pp, layout.vpp, layout.stage_layers, layout.recompute_layers)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        """Whether one micro-batch's compute can hide another's all-to-alls."""
        wanted = self.stack.ep_overlap and self.framework.overlaps_experts(pipeline, fully_recomputed)
        return self.model.experts is not None and (wanted or pipeline.schedule.pairs_passes)
