"""Hugging Face transformers: eager model code, with FSDP2 around each layer and at the root, or DDP."""

from collections.abc import Iterator

from ..base.arithmetic import N
from ..base.values import FrameworkName
from ..graph.style import Loss
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .base import ShardPadding
from .fsdp import Fsdp
from .rules import Candidate, only_one
from .stack import Stack
from .state import State

EAGER_ONLY_FAMILIES = ("mpt",)  # their model code has neither SDPA nor FlexAttention


def fused_attention_exists(candidate: Candidate[N]) -> Rule[N]:
    """An earlier year may mean the model's own code, which had a fused attention."""
    family, stack = candidate.model.family, candidate.stack
    lacking = family in EAGER_ONLY_FAMILIES and stack.style.fused_attention and stack.current_release
    needs = f"transformers' {family} code has no fused attention, so software.attention must be unfused"
    return Rule("fused_attention_exists", not lacking, needs)


class Transformers(Fsdp):
    name: FrameworkName = "transformers"
    schedules = ("1f1b",)
    recompute_modes = ("none", "full")
    has_sequence_parallel = False
    trains_mtp = False
    pads_shards: ShardPadding = "all"
    keeps_vocabulary_gathered = True
    attention_years = (2024, 2026)
    unfused_loss: Loss = "gathered"

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        stack, software = super().stack(job, gpu), job.software
        loss = "fused" if software.fused_loss else self.unfused_loss
        return stack._replace(style=stack.style._replace(loss=loss, runs_model_code=True))

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """Stage 0 is DDP under autocast: accelerate refuses FSDP2 with nothing to shard over."""
        state = super().state(stack, zero, pipelined)
        return state if zero else state._replace(buckets_all_gradients=True, autocasts=stack.style.precision != "fp32")

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        for axis in ("tp", "cp", "ep", "etp"):
            yield only_one(candidate, axis)
        yield fused_attention_exists(candidate)
        yield Rule("no_pipeline", candidate.pipeline.pp == 1, "the framework has no pipeline, so pp must be 1")
        yield Rule("no_zero_1", candidate.axes.sharding.zero != 1, "FSDP has no ZeRO stage 1", ("zero",))
        whole = not any(candidate.pipeline.recompute_layers)
        yield Rule("all_layers_or_none", whole, "checkpointing takes all layers or none, so no recompute_layers")
