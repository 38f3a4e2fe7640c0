"""One way to spread a training step over GPUs."""

from ..base.values import Frozen, Recompute, ScheduleName
from .savings import Offload, RecomputedModule


class Layout(Frozen):
    """Fully resolved: pasted into a job, it gives the same estimate."""

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    vpp: int
    zero: int
    shard_size: int
    micro_batch_size: int
    recompute: Recompute
    recompute_layers: tuple[int, ...]  # one count per stage
    sequence_parallel: bool
    schedule: ScheduleName
    stage_layers: tuple[int, ...]  # one count per chunk, pp * vpp of them, in model order
    recompute_modules: tuple[RecomputedModule, ...] = ()  # what `selective` means; empty: the framework's own choice
    offload: Offload | None = None
    pipeline_micro_batches: int | None = None  # between flushes of the pipeline; None: all of the step's

    @property
    def num_gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp
