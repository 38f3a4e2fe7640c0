"""One way to spread a training step over GPUs."""

from typing import Any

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

    def columns(self) -> dict[str, Any]:
        """For a row of a table: the offload in its parts, and names joined by commas."""
        offload = self.offload or Offload()
        share, modules = (
            (0.0, offload.activations) if isinstance(offload.activations, tuple) else (offload.activations, ())
        )
        return {name: value for name, value in self if name != "offload"} | {
            "recompute_modules": ",".join(self.recompute_modules) or None,
            "offload_optimizer": offload.optimizer,
            "offload_weights": offload.weights,
            "offload_activations": share,
            "offload_modules": ",".join(modules) or None,
        }


LAYOUT_COLUMNS = (
    *(name for name in Layout.model_fields if name != "offload"),
    *(f"offload_{part}" for part in (*Offload.model_fields, "modules")),
)
