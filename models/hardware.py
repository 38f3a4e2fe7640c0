"""An accelerator and the network around it."""

from typing import Literal

from .values import Frozen, Precision

Generation = Literal["ampere", "ada", "hopper", "blackwell", "cdna3", "cdna4", "ascend", "other"]


class Gpu(Frozen):
    """Rates are dense datasheet peaks; bandwidths are per GPU, in one direction."""

    name: str
    base: str | None = None  # the catalogue entry that a custom GPU started from
    aliases: tuple[str, ...] = ()
    generation: Generation = "other"
    memory_gib: float  # what the driver offers
    hbm_gb_per_s: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    tf32_tflops: float | None = None
    fp32_tflops: float | None = None
    burst_matmul_tflops: float | None = None  # the best bf16 GEMM that anyone measured
    scaleup_gb_per_s: float
    scaleup_topology: Literal["switched", "mesh", "pcie"] = "switched"
    gpus_per_node: int = 8  # the scale-up domain
    scaleout_gbps: float
    tdp_w: float | None = None

    def peak_tflops(self, precision: Precision) -> float | None:
        """The matmul peak, or None where the GPU lacks the precision. fp32 matmuls run as TF32 where they can."""
        if precision == "fp32":
            return self.tf32_tflops or self.fp32_tflops
        return self.fp8_tflops if precision == "fp8" else self.bf16_tflops
