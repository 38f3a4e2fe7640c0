"""An accelerator and the network around it."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ..base.fields import ONE_OR_SEVERAL, Name, Section, choice, count, real
from ..base.limits import MAX_GPUS
from ..base.values import Precision

Generation = Literal["ampere", "ada", "hopper", "blackwell", "cdna3", "cdna4", "ascend", "other"]
Topology = Literal["switched", "mesh", "pcie"]

# The ranges are wide enough for any accelerator, and narrow enough to catch a figure in the wrong unit.
Tflops = Annotated[float, real(0.1, 1e6, thousands=True, fix="The unit is TFLOP/s.")]
GbPerS = Annotated[float, real(0.1, 1e6, thousands=True, fix="The unit is GB/s.")]
ScaleoutGbps = Annotated[float, real(0.1, 1e5, thousands=True, fix="The unit is gigabits a second, per GPU.")]
HostMemoryGib = Annotated[float, real(1, 1e6, thousands=True, fix="The unit is GiB, of one host.")]
GpusPerNode = Annotated[int, count(1, MAX_GPUS)]
Oversubscription = Annotated[
    float,
    real(1, 1000, fix="It is a ratio: 3 leaves a third of the bandwidth between pods."),
    BeforeValidator(lambda value: _to_one(value)),
]

MOST_GPUS_IN_A_HOST = 16  # a larger scale-up domain spans hosts
GPUS_IN_A_RACK_HOST = 4


def _to_one(value: object) -> object:
    """Network designs write 3 as "3:1"."""
    return re.sub(r"\s*:\s*1\s*$", "", value) if isinstance(value, str) else value


def _unstated(value: object) -> bool:
    return value is None


class Gpu(Section):
    """Rates are dense datasheet peaks; bandwidths are per GPU, in one direction."""

    name: Name
    base: Name | None = None  # the catalogue entry that a custom GPU started from
    aliases: Annotated[tuple[Name, ...], ONE_OR_SEVERAL] = ()
    generation: Annotated[Generation, choice(Generation)] = "other"
    memory_gib: Annotated[float, real(0.1, 8192, fix="The unit is GiB.")]  # what the driver offers
    hbm_gb_per_s: GbPerS
    bf16_tflops: Tflops
    fp8_tflops: Tflops | None = None
    fp4_tflops: Tflops | None = None
    tf32_tflops: Tflops | None = None
    fp32_tflops: Tflops | None = None
    burst_matmul_tflops: Annotated[float, real(0.01, 1e6, thousands=True)] | None = None  # the best measured bf16 GEMM
    scaleup_gb_per_s: GbPerS
    scaleup_topology: Annotated[Topology, choice(Topology, {"fullmesh": "mesh"})] = "switched"
    gpus_per_node: GpusPerNode = 8  # the scale-up domain
    scaleout_gbps: ScaleoutGbps
    pod_gpus: GpusPerNode | None = Field(None, exclude_if=_unstated)  # under one non-blocking block; None: all
    oversubscription: Oversubscription | None = Field(None, exclude_if=_unstated)  # between pods; None: 1
    gpus_per_host: GpusPerNode | None = None  # read `host_gpus`, which has the default
    host_memory_gib: HostMemoryGib | None = None  # of one host
    host_link_gb_per_s: GbPerS = 32.0  # to the host's memory; the default is PCIe 4 x16
    tdp_w: Annotated[float, real(1, 1e5, thousands=True)] | None = None
    sources: tuple[str, ...] = ()  # where the figures were read
    doubts: tuple[str, ...] = ()

    @property
    def host_gpus(self) -> int:
        """GPUs that share one host's memory and processors. A job may make the scale-up domain smaller than a host."""
        if self.gpus_per_host:
            return min(self.gpus_per_host, self.gpus_per_node)
        return self.gpus_per_node if self.gpus_per_node <= MOST_GPUS_IN_A_HOST else GPUS_IN_A_RACK_HOST

    @property
    def has_racks(self) -> bool:
        """Whether its scale-up domain spans hosts, so that a job can take a part of one."""
        return self.gpus_per_node > self.host_gpus

    @property
    def reads_fp8_either_way(self) -> bool:
        """Whether its fp8 matmuls need no transposed copy of an operand."""
        return self.generation == "blackwell"

    def peak_tflops(self, precision: Precision) -> float | None:
        """The matmul peak, or None where the GPU lacks the precision. fp32 matmuls run as TF32 where they can."""
        if precision == "fp32":
            return self.tf32_tflops or self.fp32_tflops
        return {"fp8": self.fp8_tflops, "fp4": self.fp4_tflops}.get(precision, self.bf16_tflops)
