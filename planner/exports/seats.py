"""A plan's racks and pods, for its launch: the hosts to ask Slurm for, and which ranks each one runs."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from ...models.base.arithmetic import ceil_div
from ...models.estimates.seats import seats_of
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload, features_of
from .common import nodes

SEATS_FILE = "placement.csv"


class HostOrder(NamedTuple):
    """Of a plan whose speed depends on which host has which ranks."""

    rack_hosts: int | None  # to take in each rack; None on servers, and within one rack
    table: str  # the text of SEATS_FILE


def host_order(workload: Workload, layout: Layout) -> HostOrder | None:
    seats, (hosts, per_host) = seats_of(workload, layout), nodes(workload, layout)
    rack = seats.gpus_per_rack if (seats.racks or 0) > 1 else None
    if not rack and seats.pods == 1:
        return None
    run, lines = workload.placement(layout).stages.run, ["node_rank,pod,rack,first_rank,last_rank,stages"]
    for host in range(hosts):
        first, last = host * per_host, (host + 1) * per_host - 1
        stages = " ".join(map(str, sorted({turn % layout.pp for turn in range(first // run, last // run + 1)})))
        pod = first // (seats.gpus_per_pod or layout.num_gpus)
        lines.append(
            f"{host},{pod},{first // seats.gpus_per_rack if seats.gpus_per_rack else ''},{first},{last},{stages}"
        )
    return HostOrder(rack and ceil_div(rack, max(per_host, workload.gpu.host_gpus)), "\n".join(lines) + "\n")


def seat_notes(workload: Workload, layout: Layout) -> Iterator[str]:
    seats, per_host = seats_of(workload, layout), workload.gpu.host_gpus
    if (seats.racks or 0) > 1 and seats.gpus_per_rack:
        hosts = seats.gpus_per_rack // per_host
        yield f"Take {hosts} hosts in each of {seats.racks} racks (Slurm: --segment={hosts}); rank them rack by rack."
    if seats.gpus_per_pod:
        hosts = seats.gpus_per_pod // per_host
        yield f"Take up to {hosts} hosts in each of {seats.pods} pods, fill all but the last, and rank them pod by pod."
    if seats.idle_gpus:
        yield f"The launch leaves {seats.idle_gpus} of the cluster's {layout.held_gpus} GPUs idle."


def rack_environment(workload: Workload, layout: Layout) -> dict[str, str]:
    """HybridEP is told how many of its ranks share an NVLink domain, and takes that for every part of every group."""
    if not (workload.gpu.has_racks and features_of(workload, layout).dispatcher == "hybridep"):
        return {}
    placement, ranks = workload.placement(layout), layout.ep * layout.etp
    together = ranks if placement.job.nodes == 1 else gcd(ranks, placement.domain)
    return {
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(together),
        "NVLINK_DOMAIN_SIZE": str(workload.gpu.gpus_per_node),
        "USE_MNNVL": "1",
    }
