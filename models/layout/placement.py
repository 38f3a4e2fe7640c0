"""Which links a group of ranks crosses.

Ranks fill scale-up domains in the order tp, cp, dp, pp; for experts, in the order etp, ep, their replicas, pp.
"""

from functools import lru_cache
from typing import NamedTuple

from ..base.arithmetic import SCALARS, ceil_div
from ..hardware.kernels import Collective, CollectiveOp, outermost_link
from .axes import Mesh, Sharding


class Group(NamedTuple):
    ranks: int
    nodes: int

    @property
    def link(self) -> int:
        return outermost_link(self.nodes)

    def collective(self, op: CollectiveOp, size_bytes: float) -> Collective:
        return Collective(op, max(round(size_bytes), 1), self.ranks, self.nodes)


ALONE = Group(1, 1)


class LayerGroups(NamedTuple):
    """The groups that exchange activations within a layer."""

    tp: Group
    cp: Group
    ep: Group = ALONE
    etp: Group = ALONE


class SyncGroups(NamedTuple):
    """The ranks that ZeRO shards a parameter over, and those that hold the same shard."""

    shards: Group = ALONE
    replicas: Group = ALONE


class Placement(NamedTuple):
    domain: int  # GPUs of each scale-up domain that the job uses
    job: Group
    layer: LayerGroups
    dense: SyncGroups
    experts: SyncGroups

    @property
    def sync_link(self) -> int:
        return max(group.link for group in (*self.dense, *self.experts))


@lru_cache(maxsize=65536)
def place(mesh: Mesh[int], sharding: Sharding[int], pp: int, gpus_per_node: int) -> Placement:
    tp, cp, experts, num_gpus = mesh.tp, mesh.cp, mesh.ep * mesh.etp, mesh.stage_gpus * pp
    domain = _used_domain(num_gpus, gpus_per_node, (tp, tp * cp, experts, mesh.stage_gpus))

    def group(ranks: int, stride: int) -> Group:
        extent = ranks * stride
        if ranks == 1 or num_gpus <= domain or domain % extent == 0:
            return Group(ranks, 1)
        # A group that does not tile the domain straddles an edge somewhere, and the slowest group sets the pace.
        return Group(ranks, min(ranks, max(ceil_div(extent, domain), 2)))

    def sync_groups(shard_size: int, stride: int) -> SyncGroups:
        shards = shard_size if sharding.zero else 1  # without ZeRO, every data-parallel rank is a replica
        return SyncGroups(group(shards, stride), group(max(mesh.stage_gpus // (stride * shards), 1), stride * shards))

    return Placement(
        domain,
        Group(num_gpus, ceil_div(num_gpus, domain)),
        LayerGroups(group(tp, 1), group(cp, tp), group(mesh.ep, mesh.etp), group(mesh.etp, 1)),
        sync_groups(sharding.shard_size, tp),
        sync_groups(sharding.expert_shard_size(SCALARS, mesh), experts),
    )


def _used_domain(num_gpus: int, gpus_per_node: int, extents: tuple[int, ...]) -> int:
    """A server is used whole. Of a rack such as 72, a job takes the largest part that its groups tile."""
    if num_gpus <= gpus_per_node or gpus_per_node.bit_count() == 1:
        return gpus_per_node
    for domain in range(gpus_per_node, gpus_per_node // 2, -1):
        if all(domain % extent == 0 or extent % domain == 0 for extent in extents):
            return domain
    return gpus_per_node
