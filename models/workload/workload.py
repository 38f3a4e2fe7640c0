"""Everything about an estimate but the layout."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..architecture.blocks import Block
from ..architecture.counts import TRAINING_FLOPS_PER_FORWARD_FLOP, forward_flops_per_token
from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, N
from ..frameworks.base import Framework
from ..frameworks.rank_order import reordering_rules
from ..frameworks.rules import Candidate
from ..frameworks.stack import Features, Situation, Stack
from ..graph.ops import Graph
from ..hardware.gpu import Gpu
from ..jobs.job import Reliability, Train
from ..layout.axes import Axes, RecomputeMode, axes_of
from ..layout.layout import Layout
from ..layout.placement import Placement, place, seat_keys
from ..layout.rule import Rule
from ..layout.savings import Offload
from ..layout.seating import REPLICAS_OUTERMOST, UNARRANGED, Arrangement, Seating, seating_of
from ..pipeline.shape import Pipeline
from .constants import Constants, Validated
from .setup import Setup


@dataclass(frozen=True, eq=False)
class Workload:
    setup: Setup
    train: Train
    constants: Constants
    validated: Validated
    price_per_gpu_hour: float | None = None
    reliability: Reliability | None = None
    batch_scale: float = 1.0  # its global batch over the job's own, which a search may move
    arrangement: Arrangement = UNARRANGED

    @property
    def model(self) -> Architecture:
        return self.setup.model

    @property
    def gpu(self) -> Gpu:
        return self.setup.gpu

    @property
    def framework(self) -> Framework:
        return self.setup.framework

    @property
    def stack(self) -> Stack:
        return self.setup.stack

    @cached_property
    def seating(self) -> Seating:
        return seating_of(self.gpu, self.arrangement)

    def seated_as(self, layout: Layout) -> "Workload":
        arrangement = Arrangement(layout.gpus_per_rack, layout.idle_gpus or 0, layout.rank_order)
        return self if arrangement == self.arrangement else replace(self, arrangement=arrangement)

    def placement(self, layout: Layout) -> Placement:
        axes = axes_of(layout)
        return place(axes.mesh, axes.sharding, layout.pp, self.seated_as(layout).seating)

    @property
    def step_flops(self) -> float:
        """Causal model FLOPs, forward and backward, within each document. A frozen matrix has no gradient."""
        setup = self.setup
        per_token = TRAINING_FLOPS_PER_FORWARD_FLOP * forward_flops_per_token(self.model, setup.document_len)
        if self.stack.lora:
            for block, count in Counter([*setup.blocks.layers, setup.blocks.head]).items():
                per_token += count * _lora_flops_per_token(block, setup.graph(block))
        return per_token * (self.train.global_batch_size * self.train.seq_len)

    def layout(self, pipeline: Pipeline, axes: Axes[int]) -> Layout:
        stack = self.stack
        values: dict[str, Any] = axes.by_name() | {"recompute": RecomputeMode(axes.micro.recompute).name}
        values |= {"recompute_modules": stack.recompute_modules, **dict(stack.switches)}
        values |= seat_keys(axes.mesh, axes.sharding, pipeline.pp, self.seating)
        if stack.searched or stack.per_layout:
            values |= self._chosen(pipeline, axes)
        return Layout(
            **values,
            pp=pipeline.pp,
            vpp=pipeline.vpp,
            schedule=pipeline.schedule_name,
            stage_layers=pipeline.stage_layers,
            recompute_layers=pipeline.recompute_layers,
            offload=stack.offload if stack.offload != Offload() else None,
            pipeline_micro_batches=stack.pipeline_micro_batches,
        )

    def _chosen(self, pipeline: Pipeline, axes: Axes[int]) -> dict[str, Any]:
        """What a search picked for this very layout, and a blank for each of its choices that does nothing in it."""
        stack, setup = self.stack, self.setup
        (situation,) = situations(self, pipeline, [axes])
        features, full = setup.features(situation), axes.micro.recompute == RecomputeMode.full
        chosen = {key: getattr(features, key) for key in stack.per_layout}
        overlaps = stack.ep_overlap and any(self.framework.overlaps_experts(pipeline, each) for each in (False, full))
        idle = {
            "tp_overlap": not features.tp_overlap,
            "ep_overlap": not overlaps or (axes.mesh.ep * axes.mesh.etp == 1 and pipeline.pp == 1),
            "cp_kind": axes.mesh.cp == 1,
        }
        chosen |= {key: None for key in stack.searched | stack.per_layout if idle.get(key)}
        if "recompute_modules" in stack.searched and axes.micro.recompute != RecomputeMode.selective:
            chosen["recompute_modules"] = ()
        return chosen

    def candidate(self, math: Arithmetic[N], pipeline: Pipeline, axes: Axes[N]) -> Candidate[N]:
        return Candidate(math, self.model, self.gpu, self.train, self.stack, pipeline, axes)


def _lora_flops_per_token(block: Block, graph: Graph) -> float:
    """Against full training."""
    visited = block.routes.top_k / block.routes.experts if block.routes else 1
    return sum(
        2 * weight.size * (visited if weight.routed else 1) * (-1 if weight.frozen else TRAINING_FLOPS_PER_FORWARD_FLOP)
        for op in graph.ops
        for weight in op.weights
        if weight.matmul
    )


def launch_rules(math: Arithmetic[N], workload: Workload, pipeline: Pipeline, axes: Axes[N]) -> Iterator[Rule[N]]:
    candidate = workload.candidate(math, pipeline, axes)
    yield from workload.framework.rules(candidate)
    if workload.arrangement.rank_order == REPLICAS_OUTERMOST and pipeline.pp > 1:
        yield from reordering_rules(workload.framework.reorders_ranks, candidate)


def situations(workload: Workload, pipeline: Pipeline, layouts: Iterable[Axes[int]]) -> Iterator[Situation]:
    pairs = {full: workload.setup.overlaps_experts(pipeline, full) for full in (False, True)}
    some_layers = any(pipeline.recompute_layers)
    batch = workload.train.global_batch_size
    seating = workload.seating
    for axes in layouts:
        groups = place(axes.mesh, axes.sharding, pipeline.pp, seating).layer
        full = axes.micro.recompute == RecomputeMode.full
        paired = pairs[full] and axes.micro_batches(batch) > 1
        yield Situation(groups, axes.micro, axes.sharding.zero >= 2, full or some_layers, paired)


def features_of(workload: Workload, layout: Layout) -> Features:
    """The features that the layout is priced with, and that its export must therefore turn on."""
    (situation,) = situations(workload.seated_as(layout), workload.setup.pipeline_of(layout), [axes_of(layout)])
    return workload.setup.features(situation)
