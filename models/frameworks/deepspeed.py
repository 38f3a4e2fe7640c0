"""DeepSpeed's ZeRO engine, around Hugging Face model code."""

from collections.abc import Iterator

from ..graph.ops import Style
from ..job import Software
from ..rules import Candidate, Rule, divides_kv_heads, only_one
from ..values import FrameworkName, Precision
from .state import Holding, State
from .transformers import Transformers

COALESCED_YEAR = 2022
BUCKET_ELEMENTS = 500_000_000  # its default reduce_bucket_size


class DeepSpeed(Transformers):
    name: FrameworkName = "deepspeed"
    zero_stages = (0, 1, 2, 3)
    default_zero = 2
    pads_shards = "nothing"
    keeps_vocabulary_gathered = False
    optimizer_traffic_bytes = 52  # gradients are copied to fp32 first, and weights back to 16 bits afterwards

    def style(self, software: Software, precision: Precision) -> Style:
        return super().style(software, precision)._replace(replaces_experts=True)

    def state(self, zero: int, precision: Precision, pipelined: bool) -> State:
        size = 4 if precision == "fp32" else 2
        return State(
            Holding(size).sharded_if(zero >= 3),
            Holding(size).sharded_if(zero >= 2),
            Holding(0 if precision == "fp32" and zero == 0 else 4).sharded_if(zero >= 1),
            Holding(8).sharded_if(zero >= 1),
            reduce_bytes=size,
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
            bucket_bytes=size * BUCKET_ELEMENTS if zero >= 1 else 0,
        )

    def shares_nics(self, year: int) -> bool:
        """Inferred, not read in its source: the first ZeRO-3 runs moved their weights at the rate of one NIC."""
        return year >= COALESCED_YEAR

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        math, axes = candidate.math, candidate.axes
        yield divides_kv_heads(candidate)
        yield only_one(candidate, "cp")
        yield only_one(candidate, "etp")
        yield Rule("no_fp8", candidate.train.precision != "fp8", "the framework trains in bf16, fp16 or fp32")
        whole_group = axes.shard_size == axes.dp * axes.cp
        yield Rule("no_hybrid_sharding", whole_group, "ZeRO shards over all of dp", ("shard_size",))
        yield Rule("ep_within_dp", math.divides(axes.ep, axes.dp), "ep must divide dp", ("ep", "dp"))
        yield Rule(
            "tp_without_zero_3",
            math.any_of(axes.tp == 1, axes.zero <= 2),
            "tensor parallelism takes ZeRO stages 0 to 2",
            ("tp", "zero"),
        )
        if candidate.model.experts:
            yield only_one(candidate, "tp")
        if candidate.pipeline.pp > 1:
            yield Rule("pipeline_needs_zero_1", axes.zero <= 1, "a pipeline takes ZeRO stage 0 or 1", ("zero",))
