"""What a collective takes in a benchmark: the quickest of the algorithms and protocols that NCCL has for it.

Latencies, and each protocol's share of a link, are those of NCCL's own selection model (src/graph/tuning.cc, 2.30).
That model only ranks, so what it leaves out is set from public nccl-tests logs, and says so.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import inf, log2, sqrt
from typing import NamedTuple

from .fabric import PCIE_SWITCH_GPUS, fabric_of
from .gpu import Generation, Gpu
from .kernels import Collective, CollectiveOp

US = 1e-6


class Protocol(NamedTuple):
    """Latencies are in microseconds."""

    of_link: float  # what is left beside the flags that travel with the data
    base_us: float
    ring_hop_us: tuple[float, float]  # over NVLink, and over PCIe
    tree_hop_us: tuple[float, float]
    rail_hop_us: float  # a ring's hop between nodes that have several of its ranks
    network_hop_us: float  # any other hop between nodes
    post_us: float  # the host's thread posts each transfer, so no hop is quicker once the network takes part


LL = Protocol(0.5, 6.6, (0.6, 1.0), (0.6, 1.0), 2.7, 5.0, 1.0)
LL128 = Protocol(0.92, 14.0, (1.9, 2.5), (1.25, 1.9), 4.0, 8.5, 1.0)
SIMPLE = Protocol(1.0, 8.4, (3.4, 5.7), (4.0, 4.0), 14.0, 14.0, 3.0)

# LL's bus rate at most, in GB/s: on one node, on two, and on more. Other chips take Ampere's.
LL_CEILINGS: dict[Generation, tuple[float, float, float]] = {
    "ampere": (87.7, 22.5, 19.0),
    "hopper": (141.0, 45.0, 35.0),
    "blackwell": (282.0, 90.0, 70.0),
}
SIMPLE_ALL_REDUCE_LATENCY = 1.4  # of a ring across nodes
TREE_OF_LINK = 0.92
NVLS_OF_LINK: dict[Generation, float] = {"hopper": 0.85, "blackwell": 0.74}  # the switch multicasts and reduces
NVLS_US, NVLS_TREE_HOP_US = 25.0, 41.8
PAT_OF_LINK, PAT_US, PAT_HOP_US, PAT_RANK_US = 0.75, 8.0, 4.0, 2.8

# From the logs.
LAUNCH_S = 12 * US
FILL_S = 6 * US  # within a node
ACROSS_RAILS_OF_LINK = 0.91  # of an all-to-all whose peers sit behind other NICs than its rank's own

# Each step of a ring over several NICs. With it, H100s reach 0.43 of their rate at 1 MiB a rank and 0.86 at 8 MiB,
# besides the latency; PyTorch's autoparallel (cost_models/nccl_cost_model.py) measured 0.43 and 0.78.
RING_STALL_S = 3.8 * US
POD_HOP_US = 1.0  # two more switches on the way; assumed


class _Choice(NamedTuple):
    """An algorithm and a protocol, for a buffer of any size."""

    latency_s: float
    wire_s_per_byte: float  # on the slowest link
    fill_s: float = 0.0  # the root of this times the wire's time passes while its pipeline fills


class _Network(NamedTuple):
    """A GPU's links. Rates are of one GPU, in bytes a second."""

    peaks: tuple[float, float]  # scale-up and scale-out
    rates: tuple[float, float]  # that a large ring reaches
    mesh_links: int  # to its neighbours, where no switch joins them
    pcie: bool
    protocols: tuple[Protocol, ...]
    ll_ceilings: tuple[float, ...]
    nvls_of_link: float  # 0 without it


def collective_time_s(gpu: Gpu, collective: Collective) -> float:
    op, size, *group = collective
    if collective.ranks == 1:
        return 0.0
    return LAUNCH_S + min(
        latency_s + size * wire_s + sqrt(fill_s * size * wire_s)
        for latency_s, wire_s, fill_s in _choices(gpu, op, *group)
    )


def collective_floor_s(gpu: Gpu, collective: Collective) -> float:
    """At the links' peaks. Reduction in a switch or a tree moves each byte once, where a ring moves it twice."""
    network = _network(gpu)
    floor_s = max(_wire_times_s(network, network.peaks, collective, *link_bytes(collective), pod_bytes(collective)))
    return floor_s / (2 if collective.op == "all_reduce" else 1)


def link_bytes(collective: Collective) -> list[float]:
    """What one rank sends over each link."""
    leaving = [_leaving_bytes(collective, islands) for islands in collective.islands]
    return [inner - outer for inner, outer in pairwise(leaving)]


def pod_bytes(collective: Collective) -> float:
    """The part of a rank's scale-out bytes that also leaves its pod."""
    return _leaving_bytes(collective, collective.pods)


def _leaving_bytes(collective: Collective, islands: int) -> float:
    """What the mean rank sends out of its own island, when the group spans so many."""
    op, size, ranks = collective.op, collective.size_bytes, collective.ranks
    if op == "all_to_all":
        return size * (1 - 1 / islands)
    sent = size if op in ("broadcast", "send_recv") else size * (1 - 1 / ranks) * (2 if op == "all_reduce" else 1)
    # Rings enter an island through each of its ranks' own NICs, so one hop in every ranks / islands leaves it.
    return sent * islands / ranks if islands > 1 else 0.0


@lru_cache(maxsize=256)
def _network(gpu: Gpu) -> _Network:
    scaleup, scaleout = fabric_of(gpu)[:2]
    pcie = scaleup.topology == "pcie"
    return _Network(
        (scaleup.bytes_per_s, scaleout.bytes_per_s),
        (scaleup.bytes_per_s * scaleup.of_peak, scaleout.bytes_per_s * scaleout.of_peak),
        (gpu.gpus_per_node - 1) * (scaleup.topology == "mesh"),
        pcie,
        (LL, SIMPLE) if pcie else (LL, LL128, SIMPLE),  # LL128 needs stores of 128 bytes to arrive whole
        tuple(rate * 1e9 for rate in LL_CEILINGS.get(gpu.generation, LL_CEILINGS["ampere"])),
        NVLS_OF_LINK.get(gpu.generation, 0.0) * (scaleup.topology == "switched"),
    )


@lru_cache(maxsize=8192)
def _choices(gpu: Gpu, op: CollectiveOp, ranks: int, nodes: int, pods: int, uplink_share: float) -> tuple[_Choice, ...]:
    network, one_byte = _network(gpu), Collective(op, 1, ranks, nodes, pods, uplink_share)
    if op in ("all_to_all", "send_recv"):
        return (_direct(network, one_byte),)
    wire_s, gathers = _ring_wire_s(network, one_byte), op in ("all_gather", "reduce_scatter")
    choices = list(_rings(network, one_byte, wire_s))
    if op == "all_reduce" and nodes > 1:
        choices += _trees(network, one_byte)
    # Across nodes, only an all-reduce can do without reduction in the network's own switches.
    if network.nvls_of_link and ranks > 2 * nodes and (op == "all_reduce" or (gathers and nodes == 1)):
        choices.append(_nvls(network, one_byte))
    if gathers and ranks == nodes:
        choices.append(_Choice((PAT_US + PAT_HOP_US * log2(nodes) + PAT_RANK_US * ranks) * US, wire_s / PAT_OF_LINK))
    return tuple(choices)


def _wire_times_s(
    network: _Network, rates: tuple[float, float], collective: Collective, *sent_bytes: float
) -> tuple[float, float, float]:
    """Of what a rank sends within its node, out of it, and out of its pod."""
    (scaleup, scaleout), (within, between, beyond) = rates, sent_bytes
    if network.mesh_links:  # only the links to the group's own members carry its traffic
        scaleup *= min(max(collective.ranks / collective.nodes - 1, 1) / network.mesh_links, 1.0)
    return within / scaleup, between / scaleout, beyond / (scaleout * collective.uplink_share)


def _ring_wire_s(network: _Network, collective: Collective) -> float:
    return max(_wire_times_s(network, network.rates, collective, *link_bytes(collective), pod_bytes(collective)))


def _under(protocol: Protocol, network: _Network, collective: Collective, wire_s: float) -> float:
    """The wire's time with the protocol's flags."""
    ceiling = network.ll_ceilings[min(collective.nodes, 3) - 1] if protocol is LL else inf
    return max(wire_s / protocol.of_link, _leaving_bytes(collective, collective.ranks) / ceiling)


def _rings(network: _Network, collective: Collective, wire_s: float) -> Iterator[_Choice]:
    op, _, ranks, nodes, pods, *_ = collective
    laps = 2 if op == "all_reduce" else 1
    for protocol in network.protocols:
        hop_us = max(protocol.ring_hop_us[network.pcie], protocol.post_us * (nodes > 1))
        network_hop_us = protocol.network_hop_us if ranks == nodes else protocol.rail_hop_us
        hops_us = (ranks - nodes) * hop_us + (nodes - 1) * network_hop_us + (pods - 1) * POD_HOP_US
        latency_us = protocol.base_us + laps * hops_us
        if protocol is SIMPLE and op == "all_reduce" and nodes > 1:
            latency_us *= SIMPLE_ALL_REDUCE_LATENCY
        stalls_s = RING_STALL_S * laps * (ranks - 1) * (ranks > nodes > 1 and protocol is not LL)
        yield _Choice(latency_us * US + stalls_s, _under(protocol, network, collective, wire_s), FILL_S * (nodes == 1))


def _tree_wire_s(network: _Network, collective: Collective, within_bytes: float) -> float:
    """Two trees take half of the buffer each, so a node sends it twice. Of only two nodes, each sends it once."""
    _, size, ranks, nodes, pods, *_ = collective
    between, beyond = (size * min(islands - 1, 2) * islands / ranks for islands in (nodes, pods))
    within_s, *network_s = _wire_times_s(network, network.rates, collective, within_bytes, between, beyond)
    return max(within_s, max(network_s) / TREE_OF_LINK)


def _trees(network: _Network, collective: Collective) -> Iterator[_Choice]:
    """A chain within each node and a binary tree above, up and down."""
    chain = collective.ranks / collective.nodes
    wire_s = _tree_wire_s(network, collective, 2 * collective.size_bytes * (1 - 1 / chain) / TREE_OF_LINK)
    for protocol in network.protocols:
        hops_us = (chain - 1) * protocol.tree_hop_us[network.pcie] + log2(collective.nodes) * protocol.network_hop_us
        latency_s = (protocol.base_us + 2 * (hops_us + log2(collective.pods) * POD_HOP_US)) * US
        yield _Choice(latency_s, _under(protocol, network, collective, wire_s), latency_s)


def _nvls(network: _Network, collective: Collective) -> _Choice:
    """The switch sums a node's buffers, and hands each rank's part to all. A tree joins the nodes."""
    op, size, ranks, nodes, *_ = collective
    latency_s = (NVLS_US + NVLS_TREE_HOP_US * log2(nodes)) * US
    within_bytes = size * (1 + nodes / ranks * (op == "all_reduce")) / network.nvls_of_link
    wire_s = _tree_wire_s(network, collective, within_bytes)
    return _Choice(latency_s, wire_s, FILL_S if nodes == 1 else latency_s)


def _direct(network: _Network, collective: Collective) -> _Choice:
    """Each rank sends to its peers itself. Those in its node go side by side; the others are posted one by one."""
    local = collective.ranks / collective.nodes
    within, between = link_bytes(collective)
    if network.pcie:
        # A ring crosses a switch's uplink once. Here each GPU under it sends to every GPU of the node beyond it.
        within *= max(PCIE_SWITCH_GPUS * (local - PCIE_SWITCH_GPUS) / max(local - 1, 1), 1)
    between /= ACROSS_RAILS_OF_LINK if local > 1 else 1
    wire_s = max(_wire_times_s(network, network.rates, collective, within, between, pod_bytes(collective)))
    latency_us = SIMPLE.base_us + SIMPLE.ring_hop_us[network.pcie] * log2(local)
    if collective.nodes > 1:
        latency_us += SIMPLE.network_hop_us + SIMPLE.post_us * (collective.ranks - local)
        latency_us += POD_HOP_US * (collective.pods > 1)
    return _Choice(latency_us * US, wire_s, FILL_S * (collective.nodes == 1))
