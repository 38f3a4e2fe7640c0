"""The network between GPUs, as a list of levels from the nearest outwards."""

from typing import NamedTuple

from .gpu import Gpu, Topology


class Level(NamedTuple):
    """Its links join the islands of the level before it. Before the first, each GPU is an island."""

    name: str
    island_gpus: int | None  # that it joins into one island; None: all
    topology: Topology
    bytes_per_s: float  # of one GPU, in one direction
    of_peak: float  # the share of that rate that a large collective reaches


Fabric = tuple[Level, ...]  # a "link" is an index into this


HOST_LINK = "host"  # it joins no GPUs, so it is no level
HOST_LINK_OF_PEAK = 0.78  # copies of pinned memory reach 0.63 to 0.86 of PCIe's peak, and 0.77 of NVLink-C2C's
PCIE_DUPLEX_OF_PEAK = 0.56  # with both directions busy, as in a ring
PCIE_SWITCH_GPUS = 2  # that share one link to the processor


def fabric_of(gpu: Gpu) -> Fabric:
    scaleup, scaleout = gpu.scaleup_gb_per_s * 1e9, gpu.scaleout_gbps * 1e9 / 8
    of_peak, scaleout_of_peak = 0.78, 0.9
    if gpu.scaleup_topology == "pcie":  # a hop crosses the host, and the NIC is reached over the same link
        of_peak = PCIE_DUPLEX_OF_PEAK
        scaleout_of_peak = min(scaleout_of_peak, of_peak * scaleup / scaleout)
    return (
        Level("scaleup", gpu.gpus_per_node, gpu.scaleup_topology, scaleup, of_peak),
        Level("scaleout", None, "switched", scaleout, scaleout_of_peak),
    )


def host_copy_s(gpu: Gpu, size_bytes: float) -> float:
    """To the host's memory or from it. The two directions do not hinder each other."""
    return size_bytes / (gpu.host_link_gb_per_s * 1e9 * HOST_LINK_OF_PEAK)
