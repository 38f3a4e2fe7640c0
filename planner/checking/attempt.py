"""One layout of a checked job, worked out only as far as it is asked about."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...models.base.arithmetic import SCALARS
from ...models.base.values import GIB
from ...models.costs.step import layout_costs
from ...models.estimates.estimate import estimate_layout
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate
from ...models.layout.axes import axes_of
from ...models.layout.layout import Layout
from ...models.layout.seating import Arrangement
from ...models.memory.in_flight import heaviest_stages
from ...models.memory.stages import MemoryTerms
from ...models.pipeline.shape import balanced_split
from ...models.workload.resolve import layout_of_job
from ...models.workload.workload import Workload, features_of, launch_rules


@dataclass(frozen=True, eq=False)
class Attempt:
    job: Job
    workload: Workload
    layout: Layout

    @cached_property
    def refusals(self) -> dict[str, str]:
        """By the rule's name."""
        axes, pipeline = axes_of(self.layout), self.workload.setup.pipeline_of(self.layout)
        rules = launch_rules(SCALARS, self.workload, pipeline, axes)
        return {rule.name: rule.refusal(axes) for rule in rules if not rule.holds}

    @cached_property
    def peak_gib(self) -> float:
        setup, pipeline = self.workload.setup, self.workload.setup.pipeline_of(self.layout)
        terms = MemoryTerms(SCALARS, self.workload, pipeline, axes_of(self.layout))
        return max(terms.stage(held).peak for held in heaviest_stages(setup, pipeline)) / GIB

    @cached_property
    def sequence_s(self) -> float:
        """Of one sequence, so that batches of different sizes compare."""
        return layout_costs(self.workload, self.layout).simulate(0)[0] / self.job.train.global_batch_size

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_layout(self.workload, self.layout)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What would really run, whether the job states it or leaves it to the framework."""
        layout, stack, train = self.layout, self.workload.stack, self.job.train
        features = features_of(self.workload, layout)
        micro_batches = axes_of(layout).micro_batches(train.global_batch_size)
        flushed = layout.pipeline_micro_batches or (micro_batches if layout.pp > 1 else 1)
        even = layout.stage_layers == balanced_split(self.job.model.num_layers, len(layout.stage_layers))
        only_compiled = self.workload.framework.name == "torchtitan" and stack.style.loss == "fused"  # not its switch
        plain = ("dp", "tp", "pp", "cp", "ep", "etp", "zero", "micro_batch_size", "recompute", "sequence_parallel")
        return {name: getattr(layout, name) for name in (*plain, "schedule", "vpp")} | {
            "num_gpus": layout.num_gpus,
            "gpus_per_rack": layout.gpus_per_rack if layout.idle_gpus else None,
            "rank_order": layout.rank_order,
            "global_batch_size": train.global_batch_size,
            "accumulation": micro_batches,
            "flushed_micro_batches": flushed,
            "flushed_sequences": flushed * layout.micro_batch_size,
            "micro_batch_tokens": layout.micro_batch_size * train.seq_len,
            "replicas": layout.dp * layout.cp // layout.shard_size,
            "shards": max(layout.shard_size // layout.cp, 1),
            "stage_layers": None if even else list(layout.stage_layers),
            "recompute_layers": list(layout.recompute_layers) if any(layout.recompute_layers) else None,
            "recompute_modules": layout.recompute_modules,
            **{f"offload.{part}": share for part, share in stack.offload},
            "tp_overlap": features.tp_overlap,
            "dp_overlap": stack.dp_overlap,
            "ep_overlap": features.ep_overlap,
            "fused_loss": stack.style.fused_loss and not only_compiled,
            "dispatcher": features.dispatcher,
            "cuda_graphs": features.cuda_graphs,
            "cp_kind": stack.cp_kind,
            "running_cp_kind": features.full_cp_kind if layout.cp > 1 else None,
            "attention": self.job.software.attention,
            "compiled": stack.compiled,
            "precision": train.precision,
            "optimizer_state_dtype": train.optimizer_state_dtype,
            "gradient_dtype": train.gradient_dtype,
            "lora.rank": train.lora and train.lora.rank,
        }


def attempt(job: Job, like: Workload) -> Attempt:
    """`like` is the workload of the job before its change. Raises InputError where there is no layout."""
    stack = like.framework.stack(job, like.gpu)
    workload = replace(like, setup=like.setup if stack == like.stack else like.setup.variant(stack), train=job.train)
    pins = job.layout
    workload = replace(workload, arrangement=Arrangement(pins.gpus_per_rack, pins.idle_gpus or 0, pins.rank_order))
    layout = layout_of_job(workload, job)
    return Attempt(job, workload.seated_as(layout), layout)
