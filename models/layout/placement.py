"""Which links a group of ranks crosses.

Ranks fill scale-up domains in the order tp, cp, dp, pp; for experts, in the order etp, ep, their replicas, pp.
"""

from functools import lru_cache
from typing import NamedTuple

from ..base.arithmetic import SCALARS, ceil_div
from ..hardware.kernels import Collective, CollectiveOp
from .axes import Axes

SCALEUP, SCALEOUT = 0, 1
LINK_NAMES = ("scaleup", "scaleout")


class Group(NamedTuple):
    ranks: int
    nodes: int

    @property
    def link(self) -> int:
        return SCALEOUT if self.nodes > 1 else SCALEUP

    def collective(self, op: CollectiveOp, size_bytes: float) -> Collective:
        return Collective(op, max(round(size_bytes), 1), self.ranks, self.nodes)


class Placement(NamedTuple):
    domain: int  # GPUs of each scale-up domain that the job uses
    tp: Group
    cp: Group
    ep: Group
    etp: Group
    shards: Group
    replicas: Group  # of a shard
    expert_shards: Group
    expert_replicas: Group


def place(axes: Axes, pp: int, gpus_per_node: int) -> Placement:
    """Without ZeRO nothing is sharded, and every data-parallel rank is a replica."""
    sharded = axes.zero > 0
    shards, expert_shards = (axes.shard_size, axes.expert_shard_size(SCALARS)) if sharded else (1, 1)
    return _place(axes.stage_gpus, pp, axes.tp, axes.cp, axes.ep, axes.etp, shards, expert_shards, gpus_per_node)


@lru_cache(maxsize=65536)
def _place(
    stage_gpus: int, pp: int, tp: int, cp: int, ep: int, etp: int, shards: int, expert_shards: int, gpus_per_node: int
) -> Placement:
    num_gpus = stage_gpus * pp
    domain = _used_domain(num_gpus, gpus_per_node, (tp, tp * cp, ep * etp, stage_gpus))

    def group(ranks: int, stride: int) -> Group:
        extent = ranks * stride
        if ranks == 1 or num_gpus <= domain or domain % extent == 0:
            return Group(ranks, 1)
        # A group that does not tile the domain straddles an edge somewhere, and the slowest group sets the pace.
        return Group(ranks, min(ranks, max(ceil_div(extent, domain), 2)))

    expert_gpus = ep * etp * expert_shards
    return Placement(
        domain,
        group(tp, 1),
        group(cp, tp),
        group(ep, etp),
        group(etp, 1),
        group(shards, tp),
        group(stage_gpus // (tp * shards), tp * shards),
        group(expert_shards, ep * etp),
        group(max(stage_gpus // expert_gpus, 1), expert_gpus),
    )


def _used_domain(num_gpus: int, gpus_per_node: int, extents: tuple[int, ...]) -> int:
    """A server is used whole. Of a rack such as 72, a job takes the largest part that its groups tile."""
    if num_gpus <= gpus_per_node or gpus_per_node.bit_count() == 1:
        return gpus_per_node
    for domain in range(gpus_per_node, gpus_per_node // 2, -1):
        if all(domain % extent == 0 or extent % domain == 0 for extent in extents):
            return domain
    return gpus_per_node
