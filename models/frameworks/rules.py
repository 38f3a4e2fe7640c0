"""Launch rules that hold in every framework, and those that several share."""

from collections.abc import Iterator
from typing import NamedTuple

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, Truth, Value
from ..hardware.gpu import Gpu
from ..jobs.job import Software, Train
from ..layout.axes import Axes
from ..pipeline.shape import Pipeline


class Rule(NamedTuple):
    name: str
    holds: Truth
    needs: str
    axes: tuple[str, ...] = ()  # whose values a refusal quotes
    # The solver works at the smallest micro-batch, so it may use only rules that a smaller one cannot break.
    holds_at_smaller_micro_batches: bool = True


class Candidate(NamedTuple):
    """All that a rule may read."""

    math: Arithmetic
    model: Architecture
    gpu: Gpu
    train: Train
    software: Software
    pipeline: Pipeline
    axes: Axes

    @property
    def micro_batches(self) -> Value:
        return self.math.maximum(self.axes.micro_batches(self.train.global_batch_size), 1)


def batch_divides(candidate: Candidate) -> Rule:
    axes, batch = candidate.axes, candidate.train.global_batch_size
    holds = candidate.math.divides(axes.dp * axes.micro_batch_size, batch)
    needs = f"dp * micro_batch_size must divide the global batch of {batch}"
    return Rule("batch_divides", holds, needs, ("dp", "micro_batch_size"))


def shards_divide_replicas(candidate: Candidate) -> Rule:
    axes = candidate.axes
    holds = candidate.math.divides(axes.shard_size, axes.dp * axes.cp)
    return Rule("shards_divide_replicas", holds, "shard_size must divide dp * cp", ("shard_size", "dp", "cp"))


def common_rules(candidate: Candidate) -> Iterator[Rule]:
    math, model, axes, pipeline = candidate.math, candidate.model, candidate.axes, candidate.pipeline
    heads, seq_len = model.attention.num_heads, candidate.train.seq_len
    yield batch_divides(candidate)
    yield shards_divide_replicas(candidate)
    needs = f"tp must divide the {heads} attention heads"
    yield Rule("tp_divides_heads", math.divides(axes.tp, heads), needs, ("tp",))
    widths = {model.mlp_size for layer in model.layers if not layer.moe}
    if model.experts and model.experts.shared_mlp_size:
        widths.add(model.experts.shared_mlp_size)
    for width in sorted(widths):
        yield Rule("tp_divides_mlp", math.divides(axes.tp, width), f"tp must divide the MLP width of {width}", ("tp",))
    yield Rule(
        "sequence_parallel_splits",
        math.any_of(axes.sequence_parallel == 0, math.all_of(axes.tp > 1, math.divides(axes.tp * axes.cp, seq_len))),
        f"sequence parallelism needs tp > 1, and tp * cp must divide the {seq_len} tokens of a sequence",
        ("tp", "cp"),
    )
    if experts := model.experts:
        needs = f"ep must divide the {experts.count} experts"
        yield Rule("ep_divides_experts", math.divides(axes.ep, experts.count), needs, ("ep",))
        needs = f"etp must divide the expert width of {experts.mlp_size}"
        yield Rule("etp_divides_experts", math.divides(axes.etp, experts.mlp_size), needs, ("etp",))
        group = axes.ep * axes.etp
        needs = "ep * etp must divide a stage's dp * cp * tp GPUs"
        yield Rule("experts_tile_stage", math.divides(group, axes.stage_gpus), needs, ("ep", "etp", "dp", "cp", "tp"))
        needs = "ep * etp must divide shard_size * tp"
        tiles = math.any_of(axes.zero == 0, math.divides(group, axes.shard_size * axes.tp))
        yield Rule("experts_tile_shards", tiles, needs, ("ep", "etp", "shard_size", "tp"))
    else:
        needs = "a model without experts needs ep = etp = 1"
        yield Rule("no_experts", math.all_of(axes.ep == 1, axes.etp == 1), needs, ("ep", "etp"))
    yield Rule("chunks_hold_layers", all(pipeline.stage_layers[1:-1]), "only the end chunks may hold no layer")
    if pipeline.schedule_name != "1f1b":
        yield Rule("schedule_needs_stages", pipeline.pp > 1, f"the {pipeline.schedule_name} schedule needs pp > 1")
    if pipeline.schedule.pairs_passes:
        count = candidate.micro_batches
        holds = math.all_of(count >= 2 * pipeline.pp, math.divides(pipeline.schedule.copies, count))
        needs = "DualPipe needs 2 * pp micro-batches or more, and with two model copies an even number"
        yield Rule("micro_batches_fill_both_directions", holds, needs)


def only_one(candidate: Candidate, axis: str) -> Rule:
    return Rule(f"no_{axis}", getattr(candidate.axes, axis) == 1, f"the framework needs {axis} = 1 here", (axis,))


def divides_kv_heads(candidate: Candidate) -> Rule:
    kv_heads = candidate.model.attention.num_kv_heads
    holds = candidate.math.divides(candidate.axes.tp, kv_heads)
    return Rule("tp_divides_kv_heads", holds, f"tp must divide the {kv_heads} KV heads", ("tp",))


def kv_heads_share_evenly(candidate: Candidate) -> Rule:
    math, tp, kv_heads = candidate.math, candidate.axes.tp, candidate.model.attention.num_kv_heads
    holds = math.any_of(math.divides(tp, kv_heads), math.divides(kv_heads, tp))
    return Rule("kv_heads_share_evenly", holds, f"tp must divide the {kv_heads} KV heads, or be a multiple", ("tp",))


def sequence_splits_for_ring(candidate: Candidate) -> Rule:
    math, cp, seq_len = candidate.math, candidate.axes.cp, candidate.train.seq_len
    holds = math.any_of(cp == 1, math.divides(2 * cp, seq_len))
    return Rule("sequence_splits_for_ring", holds, f"2 * cp must divide the {seq_len} tokens of a sequence", ("cp",))


def rounds_are_whole(candidate: Candidate) -> Rule:
    holds = candidate.math.divides(candidate.pipeline.pp, candidate.micro_batches)
    return Rule("rounds_are_whole", holds, "interleaving needs a multiple of pp micro-batches", ("micro_batch_size",))
