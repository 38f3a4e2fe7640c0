"""A layout's choices other than its pipeline: of one layout, of an array of layouts, or as solver variables."""

from typing import NamedTuple, get_args

from ..base.arithmetic import Arithmetic, Value
from ..base.values import Recompute
from ..pipeline.shape import Pipeline
from .layout import Layout

RECOMPUTE_MODES: tuple[Recompute, ...] = get_args(Recompute)  # each holds no more memory than the one before
NO_RECOMPUTE, SELECTIVE_RECOMPUTE, FULL_RECOMPUTE = range(3)
ZERO_STAGES = (0, 1, 2, 3)


class Axes(NamedTuple):
    dp: Value
    tp: Value
    cp: Value
    ep: Value
    etp: Value
    zero: Value
    shard_size: Value
    sequence_parallel: Value  # 0 or 1
    micro_batch_size: Value
    recompute: Value  # an index into RECOMPUTE_MODES

    @property
    def stage_gpus(self) -> Value:
        return self.dp * self.cp * self.tp

    @staticmethod
    def sharding(degrees: tuple[Value, ...]) -> "Axes":
        """From the axes up to `shard_size`: all that parameters, and their traffic, depend on."""
        return Axes._make((*degrees, 0, 1, NO_RECOMPUTE))

    def micro_batches(self, global_batch_size: int) -> Value:
        return global_batch_size // (self.dp * self.micro_batch_size)

    def expert_shard_size(self, math: Arithmetic) -> Value:
        """The ranks that ZeRO shards an expert over: those among the sharding group's GPUs that hold the same one."""
        return math.maximum(self.shard_size * self.tp // (self.ep * self.etp), 1)


def axes_of(layout: Layout) -> Axes:
    return Axes(
        layout.dp,
        layout.tp,
        layout.cp,
        layout.ep,
        layout.etp,
        layout.zero,
        layout.shard_size,
        int(layout.sequence_parallel),
        layout.micro_batch_size,
        RECOMPUTE_MODES.index(layout.recompute),
    )


def layout_of(axes: Axes, pipeline: Pipeline) -> Layout:
    return Layout(
        dp=axes.dp,
        tp=axes.tp,
        pp=pipeline.pp,
        cp=axes.cp,
        ep=axes.ep,
        etp=axes.etp,
        vpp=pipeline.vpp,
        zero=axes.zero,
        shard_size=axes.shard_size,
        micro_batch_size=axes.micro_batch_size,
        recompute=RECOMPUTE_MODES[axes.recompute],
        recompute_layers=pipeline.recompute_layers,
        sequence_parallel=bool(axes.sequence_parallel),
        schedule=pipeline.schedule_name,
        stage_layers=pipeline.stage_layers,
    )
