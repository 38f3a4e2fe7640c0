"""Which links a group of ranks crosses.

Within a stage, ranks go in the order tp, cp, dp; for experts, in the order etp, ep, their replicas. The stages follow
each other whole, or under `REPLICAS_OUTERMOST` take turns after every tp * cp ranks. The slowest group of an axis sets
the pace, and all of its groups run at once.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

from ..base.arithmetic import SCALARS, ceil_div
from ..hardware.kernels import Collective, CollectiveOp, outermost_link
from .axes import Mesh, Sharding
from .cuts import Grid, cut_of
from .seating import REPLICAS_OUTERMOST, STAGES_OUTERMOST, Seating


class Crossing(NamedTuple):
    """Of a group that spans oversubscribed pods. Shares are as a `Collective` takes them."""

    pods: int
    ring_share: float
    exchange_share: float  # in an all-to-all


class Group(NamedTuple):
    ranks: int
    nodes: int  # where racks cut it unevenly, as many as if every part were as small as the smallest
    crossing: Crossing | None = None

    @property
    def link(self) -> int:
        return outermost_link(self.nodes)

    @property
    def neighbours(self) -> "Group":
        """The furthest two that follow each other. Only one such hop of a group leaves each pod."""
        if self.crossing is None:
            return Group(2, min(self.nodes, 2))
        return pair_across_pods(self.crossing.ring_share * self.ranks / self.crossing.pods)

    @property
    def one_a_node(self) -> "Group":
        """Those with the same place in each node. The others do as they do at the same time."""
        return Group(self.nodes, self.nodes, self.crossing)

    def joined(self, other: "Group") -> "Group":
        """The group that spans both axes."""
        crossing = max(self.crossing, other.crossing, key=lambda each: each.pods if each else 1)
        return Group(self.ranks * other.ranks, max(self.nodes, other.nodes), crossing)

    def collective(self, op: CollectiveOp, size_bytes: float) -> Collective:
        size = max(round(size_bytes), 1)
        if self.crossing is None:
            return Collective(op, size, self.ranks, self.nodes)
        pods, ring_share, exchange_share = self.crossing
        return Collective(op, size, self.ranks, self.nodes, pods, exchange_share if op == "all_to_all" else ring_share)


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


class Stages(NamedTuple):
    """Where the edges of nodes and pods fall among the stages, counted in ranks from the first stage's first."""

    run: int  # ranks of one stage that follow each other
    node_edges: int  # one after every so many
    pod_edges: int
    uplink_share: float  # of a send between pods


class Placement(NamedTuple):
    domain: int  # GPUs of each scale-up domain that the job uses
    pod_ranks: int | None  # likewise of each pod; None in one pod
    job: Group
    layer: LayerGroups
    dense: SyncGroups
    experts: SyncGroups
    stages: Stages
    ends: Group  # a rank of the first stage, and its peer in the last

    @property
    def sync_link(self) -> int:
        return max(group.link for group in (*self.dense, *self.experts))


@lru_cache(maxsize=65536)
def place(mesh: Mesh[int], sharding: Sharding[int], pp: int, seating: Seating) -> Placement:
    tp, cp, experts, stage_gpus = mesh.tp, mesh.cp, mesh.ep * mesh.etp, mesh.stage_gpus
    num_gpus, takes_turns = stage_gpus * pp, pp > 1 and seating.arrangement.rank_order == REPLICAS_OUTERMOST
    grid = Grid(stage_gpus, pp, tp * cp if takes_turns else stage_gpus)
    domain = seating.node_ranks(num_gpus, (tp, tp * cp, experts), stage_gpus)
    pod_ranks = seating.pod_ranks(num_gpus, domain)
    pod = pod_ranks if seating.has_narrow_uplinks else None
    counts_parts = takes_turns or seating.has_racks

    def group(ranks: int, stride: int) -> Group:
        if ranks == 1 or num_gpus <= domain:
            return Group(ranks, 1)
        nodes = _nodes_by_parts(grid, ranks, stride, domain) if counts_parts else _servers(ranks, stride, domain)
        if pod and (crossing := _crossing(grid, ranks, stride, pod, seating.uplink_nics)):
            return Group(ranks, max(nodes, crossing.pods), crossing)
        return Group(ranks, nodes)

    def sync_groups(shard_size: int, stride: int) -> SyncGroups:
        shards = shard_size if sharding.zero else 1  # without ZeRO, every data-parallel rank is a replica
        return SyncGroups(group(shards, stride), group(max(stage_gpus // (stride * shards), 1), stride * shards))

    stages = _stages(grid, domain, pod, seating.uplink_nics)
    apart = grid.run * pp > stages.node_edges
    return Placement(
        domain,
        pod_ranks,
        Group(num_gpus, ceil_div(num_gpus, domain)),
        LayerGroups(group(tp, 1), group(cp, tp), group(mesh.ep, mesh.etp), group(mesh.etp, 1)),
        sync_groups(sharding.shard_size, tp),
        sync_groups(sharding.expert_shard_size(SCALARS, mesh), experts),
        stages,
        pair_across_pods(stages.uplink_share) if grid.run * pp > stages.pod_edges else Group(2, 1 + apart),
    )


def seat_keys(mesh: Mesh[int], sharding: Sharding[int], pp: int, seating: Seating) -> dict[str, Any]:
    """Those of a layout. Each is None where it was neither stated nor a choice."""
    placement, (gpus_per_rack, idle_gpus, rank_order, _) = place(mesh, sharding, pp, seating), seating.arrangement
    crosses_pods = pp > 1 and placement.pod_ranks and seating.has_narrow_uplinks
    return {
        "gpus_per_rack": placement.domain if seating.has_racks and (gpus_per_rack or placement.job.nodes > 1) else None,
        "idle_gpus": idle_gpus or None,
        "rank_order": rank_order or (STAGES_OUTERMOST if crosses_pods else None),
    }


def _servers(ranks: int, stride: int, domain: int) -> int:
    """A group that does not tile the server straddles an edge somewhere."""
    extent = ranks * stride
    return 1 if domain % extent == 0 else min(ranks, max(ceil_div(extent, domain), 2))


def _nodes_by_parts(grid: Grid, ranks: int, stride: int, domain: int) -> int:
    """64 ranks cut into 56 and 8 go as fast as eight parts of 8: all that crosses must pass the 8's own NICs."""
    cut = cut_of(grid, ranks, stride, domain)
    return max(cut.islands, round(ranks / cut.fewest_ranks)) if cut else 1


def _crossing(grid: Grid, ranks: int, stride: int, pod: int, uplink_nics: float) -> Crossing | None:
    """The shares at which the mean rank's bytes take as long as the busiest pod's take through its uplinks."""
    if (cut := cut_of(grid, ranks, stride, pod)) is None:
        return None
    ring, exchange = cut.islands / ranks / cut.rings, (1 - 1 / cut.islands) / cut.exchanges
    return Crossing(cut.islands, min(uplink_nics * ring, 1.0), min(uplink_nics * exchange, 1.0))


def pair_across_pods(share: float) -> Group:
    return Group(2, 2, Crossing(2, min(share, 1.0), min(share, 1.0)))


def _stages(grid: Grid, domain: int, pod: int | None, uplink_nics: float) -> Stages:
    """Each round of the stages meets the edges somewhere else, and the slowest round sets the pace."""
    total, round_ranks = grid.stage_gpus * grid.pp, grid.run * grid.pp

    def edges(island: int) -> int:
        return gcd(island, round_ranks) if round_ranks < total and island < total else island

    if pod is None:
        return Stages(grid.run, edges(domain), total, 1.0)
    return Stages(grid.run, edges(domain), edges(pod), min(uplink_nics / min(grid.run, pod), 1.0))
