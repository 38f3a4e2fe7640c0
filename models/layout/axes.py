"""A layout's choices other than its pipeline: of one layout, of an array of layouts, or as solver variables.

They come in three named parts. A cached function takes whole parts as its arguments, so it cannot read an axis that
its key lacks, and a new axis joins every key that it should.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Generic, NamedTuple

from ..base.arithmetic import Arithmetic, N, Value
from .layout import Layout

ZERO_STAGES = (0, 1, 2, 3)


class RecomputeMode(IntEnum):
    """A job's `recompute`, as a number that the solver can choose. Each has a `Policy`."""

    none = 0
    selective = 1
    full = 2


class Mesh(NamedTuple, Generic[N]):
    """The degrees within one pipeline stage. ep and etp divide up the same GPUs as the other three."""

    dp: Value[N] = 1
    tp: Value[N] = 1
    cp: Value[N] = 1
    ep: Value[N] = 1
    etp: Value[N] = 1

    @property
    def stage_gpus(self) -> Value[N]:
        return self.dp * self.cp * self.tp


class Sharding(NamedTuple, Generic[N]):
    zero: Value[N] = 0
    shard_size: Value[N] = 1

    def expert_shard_size(self, math: Arithmetic[N], mesh: Mesh[N]) -> Value[N]:
        """The ranks that ZeRO shards an expert over: those among the sharding group's GPUs that hold the same one."""
        return math.maximum(self.shard_size * mesh.tp // (mesh.ep * mesh.etp), 1)


class MicroBatch(NamedTuple, Generic[N]):
    """What a rank does with one micro-batch."""

    sequence_parallel: Value[N] = 0  # 0 or 1
    micro_batch_size: Value[N] = 1
    recompute: Value[N] = RecomputeMode.none


class Axes(NamedTuple, Generic[N]):
    mesh: Mesh[N]
    sharding: Sharding[N]
    micro: MicroBatch[N]

    def by_name(self) -> dict[str, Value[N]]:
        return self.mesh._asdict() | self.sharding._asdict() | self.micro._asdict()

    def micro_batches(self, global_batch_size: int) -> Value[N]:
        return global_batch_size // (self.mesh.dp * self.micro.micro_batch_size)


AXIS_NAMES = (*Mesh._fields, *Sharding._fields, *MicroBatch._fields)  # as a job's `layout` calls them


def named_axes(values: Mapping[str, Value[N]]) -> Axes[N]:
    """`values` has every axis, and may have more."""
    return Axes(
        Mesh._make(values[name] for name in Mesh._fields),
        Sharding._make(values[name] for name in Sharding._fields),
        MicroBatch._make(values[name] for name in MicroBatch._fields),
    )


def axes_of(layout: Layout) -> Axes[int]:
    numbers = {"sequence_parallel": int(layout.sequence_parallel), "recompute": RecomputeMode[layout.recompute]}
    return named_axes(dict(layout) | numbers)
