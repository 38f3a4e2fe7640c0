"""That API's parallel sizes as a layout."""

from functools import lru_cache
from typing import NamedTuple

from ....models.jobs.job import LayoutPins
from ....models.layout.axes import axes_of
from ....models.layout.layout import Layout
from ....models.workload.resolve import resolve_layout
from ....models.workload.workload import Workload
from ...search.space import divisors
from .requests import SimTrain


class Parallel(NamedTuple):
    """There, `ep` multiplies the GPU count, so its `dp` is meshplan's `dp / ep`."""

    dp: int
    tp: int
    pp: int
    ep: int


def parallel_of(layout: Layout) -> Parallel:
    return Parallel(layout.dp // layout.ep, layout.tp, layout.pp, layout.ep)


def layout_of(workload: Workload, train: SimTrain, parallel: Parallel, zero: int) -> Layout:
    dp = parallel.dp * parallel.ep
    share = train.ckpt_ratio if train.use_activation_checkpoint else 0.0
    pins = LayoutPins.model_construct(
        dp=(dp,),
        tp=(parallel.tp,),
        pp=(parallel.pp,),
        ep=(parallel.ep,),
        zero=(zero,),
        micro_batch_size=(_micro_batch_size(train.global_batch_size // dp, train.num_micro_batches),),
        recompute=("full" if share == 1 else "none",),
        schedule=("1f1b",),
    )
    layout = resolve_layout(workload, pins, None)
    if share in (0, 1):
        return layout
    recomputed = tuple(int(share * layers + 0.5) for layers in layout.stage_layers)
    return layout.model_copy(update={"recompute_layers": recomputed})


def micro_batch_notes(train: SimTrain, layout: Layout) -> list[str]:
    count = axes_of(layout).micro_batches(train.global_batch_size)
    if train.num_micro_batches in (None, count):
        return []
    return [
        f"num_micro_batches={train.num_micro_batches} does not divide a replica's batch: "
        f"used {count} of size {layout.micro_batch_size}, the nearest that does."
    ]


@lru_cache(maxsize=1024)
def _micro_batch_size(replica_batch: int, micro_batches: int | None) -> int:
    if micro_batches is None:
        return 1
    return min(divisors(replica_batch), key=lambda size: abs(size * micro_batches - replica_batch))
