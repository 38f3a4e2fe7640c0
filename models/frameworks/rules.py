"""Launch rules that hold in every framework, and those that several share."""

from collections.abc import Iterator
from math import gcd
from typing import Generic, NamedTuple

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, N, Value
from ..hardware.gpu import Gpu
from ..jobs.job import Train
from ..layout.axes import Axes
from ..layout.rule import Rule
from ..pipeline.shape import Pipeline
from .stack import Stack


class Candidate(NamedTuple, Generic[N]):
    """All that a rule may read."""

    math: Arithmetic[N]
    model: Architecture
    gpu: Gpu
    train: Train
    stack: Stack
    pipeline: Pipeline
    axes: Axes[N]

    @property
    def step_micro_batches(self) -> Value[N]:
        return self.math.maximum(self.axes.micro_batches(self.train.global_batch_size), 1)

    @property
    def micro_batches(self) -> Value[N]:
        """Between two flushes of the pipeline."""
        most = self.stack.pipeline_micro_batches
        return self.math.minimum(self.step_micro_batches, most) if most else self.step_micro_batches


def batch_divides(candidate: Candidate[N]) -> Rule[N]:
    axes, batch = candidate.axes, candidate.train.global_batch_size
    holds = candidate.math.divides(axes.mesh.dp * axes.micro.micro_batch_size, batch)
    needs = f"dp * micro_batch_size must divide the global batch of {batch}"
    return Rule("batch_divides", holds, needs, ("dp", "micro_batch_size"))


def shards_divide_replicas(candidate: Candidate[N]) -> Rule[N]:
    mesh = candidate.axes.mesh
    holds = candidate.math.divides(candidate.axes.sharding.shard_size, mesh.dp * mesh.cp)
    return Rule("shards_divide_replicas", holds, "shard_size must divide dp * cp", ("shard_size", "dp", "cp"))


def flushes_divide_step(candidate: Candidate[N]) -> Rule[N]:
    each = candidate.stack.pipeline_micro_batches or 1
    needs = f"pipeline_micro_batches of {each} must divide the step's micro-batches"
    holds = candidate.math.divides(each, candidate.step_micro_batches) if each > 1 else True
    return Rule("flushes_divide_step", holds, needs, ("dp", "micro_batch_size"), holds_at_smaller_micro_batches=False)


def common_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, axes, pipeline, seq_len = candidate.math, candidate.axes, candidate.pipeline, candidate.train.seq_len
    mesh = axes.mesh
    yield batch_divides(candidate)
    yield shards_divide_replicas(candidate)
    yield flushes_divide_step(candidate)
    blocks = dict.fromkeys((*pipeline.blocks.layers, *[pipeline.blocks.mtp] * bool(pipeline.mtp_layers)))
    parts = (part for block in blocks for part in block.parts)
    yield from {rule.needs: rule for part in parts for rule in part.rules(math, axes)}.values()
    yield Rule(
        "sequence_parallel_splits",
        math.any_of(
            axes.micro.sequence_parallel == 0, math.all_of(mesh.tp > 1, math.divides(mesh.tp * mesh.cp, seq_len))
        ),
        f"sequence parallelism needs tp > 1, and tp * cp must divide the {seq_len} tokens of a sequence",
        ("tp", "cp"),
    )
    if not candidate.model.experts:
        needs = "a model without experts needs ep = etp = 1"
        yield Rule("no_experts", math.all_of(mesh.ep == 1, mesh.etp == 1), needs, ("ep", "etp"))
    yield Rule("chunks_hold_layers", all(pipeline.stage_layers[1:-1]), "only the end chunks may hold no layer")
    if pipeline.schedule_name != "1f1b":
        yield Rule("schedule_needs_stages", pipeline.pp > 1, f"the {pipeline.schedule_name} schedule needs pp > 1")
    if pipeline.schedule.pairs_passes:
        count = candidate.micro_batches
        holds = math.all_of(count >= 2 * pipeline.pp, math.divides(pipeline.schedule.copies, count))
        needs = "DualPipe needs 2 * pp micro-batches or more, and with two model copies an even number"
        yield Rule("micro_batches_fill_both_directions", holds, needs)


def only_one(candidate: Candidate[N], axis: str) -> Rule[N]:
    return Rule(f"no_{axis}", candidate.axes.by_name()[axis] == 1, f"the framework needs {axis} = 1 here", (axis,))


def divides_kv_heads(candidate: Candidate[N]) -> Rule[N]:
    """Every rank holds the one shared head of compressed attention."""
    kv_heads = gcd(*(each.num_kv_heads for each in candidate.model.attentions if not each.compressed))
    holds = candidate.math.divides(candidate.axes.mesh.tp, kv_heads) if kv_heads else True
    return Rule("tp_divides_kv_heads", holds, f"tp must divide the {kv_heads} KV heads", ("tp",))
