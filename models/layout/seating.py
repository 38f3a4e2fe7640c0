"""Where a job's ranks sit: how many in each rack and each pod, and in which order.

Ranks fill the scale-up domains one after another, from the edge of a rack and of a pod.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..base.arithmetic import ceil_div
from ..base.errors import InputError
from ..hardware.gpu import Gpu

RankOrder = Literal["tp-cp-dp-pp", "tp-cp-pp-dp"]  # the quickest-changing axis first
STAGES_OUTERMOST: RankOrder = "tp-cp-dp-pp"
REPLICAS_OUTERMOST: RankOrder = "tp-cp-pp-dp"


class Arrangement(NamedTuple):
    """What a layout, or a search, says of its seats."""

    gpus_per_rack: int | None = None  # None: what suits each layout
    idle_gpus: int = 0  # paid for, beside the ranks
    rank_order: RankOrder | None = None  # None: stages outermost
    most_racks: int | None = None  # where a search may take a part of a cluster of whole racks


UNARRANGED = Arrangement()


class Seating(NamedTuple):
    """All of a cluster and an arrangement that decides which links a group crosses."""

    node_gpus: int  # of a scale-up domain
    host_gpus: int
    pod_gpus: int | None
    oversubscription: float
    arrangement: Arrangement

    @property
    def has_racks(self) -> bool:
        return self.node_gpus > self.host_gpus

    @property
    def has_narrow_uplinks(self) -> bool:
        """Else pods hinder nothing."""
        return self.pod_gpus is not None and self.oversubscription > 1

    def racks_at_most(self, ranks: int) -> int | None:
        """A count that makes whole racks is those racks. Any other is a share of a larger machine."""
        racks, rest = divmod(ranks + self.arrangement.idle_gpus, self.node_gpus)
        return self.arrangement.most_racks if rest else racks

    def node_ranks(self, ranks: int, layer_extents: Iterable[int], stage_gpus: int) -> int:
        """A server is used whole. Of a rack, a job takes the largest part that its groups tile, if racks allow."""
        if not self.has_racks:
            return self.node_gpus
        if self.arrangement.gpus_per_rack or ranks <= self.node_gpus:
            return self.arrangement.gpus_per_rack or self.node_gpus
        most, fewest = self.racks_at_most(ranks), ceil_div(ranks, self.node_gpus)
        parts = [
            part
            for part in range(self.node_gpus, self.node_gpus // 2, -self.host_gpus)
            if (ceil_div(ranks, part) <= (most or fewest)) or (most is None and part.bit_count() == 1)
        ]
        for extents in ((*layer_extents, stage_gpus), layer_extents):
            for part in parts:
                if all(part % extent == 0 or extent % part == 0 for extent in extents):
                    return part
        return self.node_gpus

    def pod_ranks(self, ranks: int, node_ranks: int) -> int | None:
        """None in one pod. Where neither pod nor job is whole racks, `pod_gpus` counts the job's own GPUs."""
        held = ranks + self.arrangement.idle_gpus
        if self.pod_gpus is None or held <= self.pod_gpus:
            return None
        of_racks = self.pod_gpus % self.node_gpus == 0 or held % self.node_gpus == 0
        each = max(self.pod_gpus // (self.node_gpus if of_racks else node_ranks), 1) * node_ranks
        return each if each < ranks else None

    @property
    def uplink_nics(self) -> float:
        """A pod's bandwidth to the others, in GPUs' worth of the scale-out rate."""
        return max(self.pod_gpus or 0, self.node_gpus) / self.oversubscription


def seating_of(gpu: Gpu, arrangement: Arrangement) -> Seating:
    return Seating(gpu.gpus_per_node, gpu.host_gpus, gpu.pod_gpus, gpu.oversubscription or 1.0, arrangement)


def tiling_part(gpu: Gpu) -> int:
    """The most of a scale-up domain that powers of two tile: 64 of 72."""
    return 1 << gpu.gpus_per_node.bit_length() - 1


def pod_note(gpu: Gpu) -> str | None:
    """What loose or absent figures of its pods are taken as."""
    if gpu.pod_gpus is None:
        return "oversubscription: changes nothing without pod_gpus" if (gpu.oversubscription or 1) > 1 else None
    if gpu.pod_gpus % gpu.gpus_per_node:
        return f"pod_gpus: {gpu.pod_gpus:,} is not whole nodes of {gpu.gpus_per_node}; a pod holds only whole ones"
    return None


def idle_gpus_of(gpu: Gpu, num_gpus: int | None, gpus_per_rack: int | None, stated: int | None) -> int:
    """As stated, or what `gpus_per_rack` leaves of a cluster of whole racks. Refuses seats that do not exist."""
    rack = gpu.gpus_per_node
    if gpus_per_rack and not gpu.has_racks:
        problem = f"{gpu.name} comes in servers of {rack}, and not in racks of several hosts"
        raise InputError(problem, field="layout.gpus_per_rack", fix="Leave it out, or raise cluster.gpus_per_node.")
    if gpus_per_rack and (gpus_per_rack > rack or gpus_per_rack % gpu.host_gpus):
        problem = f"{gpus_per_rack:,} is not whole hosts of {gpu.host_gpus} GPUs in a rack of {rack}"
        raise InputError(problem, field="layout.gpus_per_rack", fix=f"Try {tiling_part(gpu)} or {rack}.")
    if num_gpus is None:
        return stated or 0
    if stated and stated >= num_gpus:
        problem = f"{stated:,} idle GPUs leave none of the {num_gpus:,} to work"
        raise InputError(problem, field="layout.idle_gpus", fix="cluster.num_gpus counts the idle ones too.")
    racks, rest = divmod(num_gpus, rack)
    least = racks * (rack - gpus_per_rack) if gpus_per_rack and not rest else 0
    if stated is not None and stated < least:
        problem = f"{racks:,} racks with {gpus_per_rack} GPUs at work in each leave {least:,} idle, not {stated:,}"
        raise InputError(problem, field="layout.idle_gpus", fix="Leave it out to have it worked out.")
    return least if stated is None else stated
