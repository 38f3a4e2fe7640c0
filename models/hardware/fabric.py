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
    hop_s: float


Fabric = tuple[Level, ...]  # a "link" is an index into this


def fabric_of(gpu: Gpu) -> Fabric:
    return (
        Level("scaleup", gpu.gpus_per_node, gpu.scaleup_topology, gpu.scaleup_gb_per_s * 1e9, 0.78, 1.5e-6),
        Level("scaleout", None, "switched", gpu.scaleout_gbps * 1e9 / 8, 0.9, 6e-6),
    )
