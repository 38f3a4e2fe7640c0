"""One way to spread a training step over GPUs."""

from typing import Any

from ..base.values import CpKind, CudaGraphs, Dispatcher, Frozen, LossKernel, Recompute, ScheduleName
from .savings import Offload, RecomputedModule
from .seating import RankOrder

# The keys of `software` that a search may choose, and that a layout may therefore hold as well.
SWITCHES = (
    "tp_overlap", "dp_overlap", "ep_overlap", "fused_loss", "loss_kernel", "dispatcher", "cuda_graphs", "cp_kind",
)  # fmt: skip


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
    gpus_per_rack: int | None = None  # that have a rank; None on servers, and within one rack
    idle_gpus: int | None = None  # paid for, beside the ranks
    rank_order: RankOrder | None = None  # None: tp-cp-dp-pp
    # None leaves each of these to the job's `software`.
    tp_overlap: bool | None = None
    dp_overlap: bool | None = None
    ep_overlap: bool | None = None
    fused_loss: bool | None = None
    loss_kernel: LossKernel | None = None
    dispatcher: Dispatcher | None = None
    cuda_graphs: CudaGraphs | None = None
    cp_kind: CpKind | None = None

    @property
    def num_gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def held_gpus(self) -> int:
        """Those that are paid for."""
        return self.num_gpus + (self.idle_gpus or 0)

    def switches(self) -> dict[str, Any]:
        """Those that it holds."""
        return {name: value for name in SWITCHES if (value := getattr(self, name)) is not None}

    def columns(self) -> dict[str, Any]:
        """For a row of a table: the offload in its parts, names joined by commas, and only the switches it holds."""
        offload = self.offload or Offload()
        share, modules = (
            (0.0, offload.activations) if isinstance(offload.activations, tuple) else (offload.activations, ())
        )
        return {name: value for name, value in self if name != "offload" and name not in SWITCHES} | {
            **self.switches(),
            "idle_gpus": self.idle_gpus or 0,
            "recompute_modules": ",".join(self.recompute_modules) or None,
            "offload_optimizer": offload.optimizer,
            "offload_weights": offload.weights,
            "offload_activations": share,
            "offload_modules": ",".join(modules) or None,
        }


LAYOUT_COLUMNS = (
    *(name for name in Layout.model_fields if name != "offload" and name not in SWITCHES),
    *(f"offload_{part}" for part in (*Offload.model_fields, "modules")),
)
