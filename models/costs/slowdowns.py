"""The fitted constants and a site's factors, resolved for one workload's GPU and software."""

from collections.abc import Mapping
from functools import cache
from math import log2
from typing import Any, NamedTuple

from ..base.values import CudaGraphs, Dispatcher
from ..graph.ops import Routes
from ..hardware.fabric import fabric_of
from ..hardware.kernels import outermost_link
from ..hardware.rooflines import CHIPS
from ..workload.site_spread import rails_share
from ..workload.workload import Workload

COMPILED_LAUNCH_SHARE = 0.5  # of eager Python's time for each kernel
ISSUE_GB_PER_S = 25.0  # what one processor moves in a strided or broadcasting kernel: an H100's share of its HBM
FULL_GRAPH_LAUNCH_SHARE = 0.02  # one launch replays the step, and its kernels follow each other almost at once


class Dispatch(NamedTuple):
    of_nccl_rate: float  # for the same bytes on the same links
    processors: int  # that do no other work meanwhile


# DeepEP's published rates equal those of an all-to-all of its bytes. HybridEP's are 0.78 of them through
# PyTorch, and about a quarter more without the host's work, which is counted apart.
DISPATCH: dict[Dispatcher, Dispatch] = {
    "alltoall": Dispatch(1.0, 20),
    "allgather": Dispatch(1.0, 20),
    "deepep": Dispatch(1.0, 20),
    "hybridep": Dispatch(0.97, 32),
}


class Slowdowns:
    def __init__(self, workload: Workload, site: Mapping[str, Any] | None = None):
        """`site` has factors in place of the cost table's: arrays, to price many sites at once."""
        self.workload, self.fabric = workload, fabric_of(workload.gpu)
        constants, stack = workload.constants, workload.stack
        self._site = site or workload.setup.table.site_factors(workload.framework.name)
        self._blackwell = workload.gpu.generation == "blackwell"
        self._moe_aging = (1 + constants.moe_aging_per_year) ** stack.age_years
        self.memory_bound = self._site_factor("memory_bound")
        self.kernels = self._kernel_slowdowns()  # by KernelKind
        self.link = cache(self._link)

        self.host = self._site_factor("launch") * (1 + constants.launch_aging_per_year) ** stack.age_years
        launch_s = constants.fused_launch_s if stack.heavy_launches else constants.eager_launch_s
        self._launch_s = launch_s * (COMPILED_LAUNCH_SHARE if stack.compiled else 1)

    def host_s(self, kernels: float, collectives: float, native_launches: float = 0) -> float:
        constants = self.workload.constants
        transfers_s = collectives * constants.collective_launch_s + native_launches * constants.native_launch_s
        return self.host * (kernels * self._launch_s + transfers_s)

    def eager_host_s(self, kernels: float) -> float:
        """Of plain PyTorch calls, whatever runs the model."""
        return self.host * kernels * self.workload.constants.eager_launch_s

    def hooks_s(self, modules: int, gradients: int) -> float:
        constants = self.workload.constants
        return self.host * (modules * constants.module_hook_s + gradients * constants.gradient_hook_s)

    def host_share(self, graphs: CudaGraphs, is_layer: bool) -> float:
        """What is left of the host's work, and of its stalls."""
        constants = self.workload.constants
        if graphs == "full":
            return FULL_GRAPH_LAUNCH_SHARE
        if graphs == "none":
            return 1.0
        if not self.workload.model.experts:
            return constants.graphed_dense_launch_share if is_layer else 1.0
        return constants.graphed_moe_launch_share

    @property
    def tp_overlap_efficiency(self) -> float:
        constants, buffered = self.workload.constants, self.workload.framework.habits.overlap_buffers
        return constants.buffered_tp_overlap_efficiency if buffered else constants.tp_overlap_efficiency

    def ep_overlap_efficiency(self, dispatcher: Dispatcher) -> float:
        # On a chip of a few large cores, transfers have engines of their own.
        processors = max(CHIPS[self.workload.gpu.generation].processors, CHIPS["ampere"].processors)
        return self.workload.constants.ep_overlap_efficiency * (1 - DISPATCH[dispatcher].processors / processors)

    def moe_stalls_s(self, routes: Routes | None, ep: int) -> tuple[float, float]:
        """Forward and backward. The device idles while the host waits for row counts, then launches each expert."""
        if routes is None:
            return 0.0, 0.0
        stack, constants = self.workload.stack, self.workload.constants
        wait_s = constants.routing_stall_s if stack.routing != "capacity" else 0.0
        kernels_per_expert = 4 if stack.style.quantized else 2  # two matmuls, with their casts
        launch_s = constants.expert_launch_s * kernels_per_expert * routes.experts / ep * stack.launches_each_expert
        scale = self._moe_aging * self._site_factor("launch")
        return scale * (wait_s + launch_s), scale * 2 * launch_s

    def _link(self, nodes: int, rails: float) -> float:
        """Of a collective that spans so many nodes, and counts on so many NICs of each."""
        constants, site = self.workload.constants, self._site_factor(self.fabric[outermost_link(nodes)].name)
        if nodes == 1:
            return constants.scaleup_slowdown * site
        # Where NCCL does not know the host's topology it opens few channels, and more NICs make a ring no quicker.
        site = site * self._site_factor("rails") ** rails_share(rails)
        return constants.scaleout_slowdown * (1 + constants.congestion_per_doubling * log2(nodes / 2)) * site

    def _site_factor(self, name: str) -> float:
        return self._site.get(name, 1.0)

    def _kernel_slowdowns(self) -> dict[str, float]:
        workload = self.workload
        constants, style, gpu = workload.constants, workload.stack.style, workload.gpu
        by_generation = {"ampere": constants.ampere_matmul_slowdown, "blackwell": constants.blackwell_matmul_slowdown}
        matmul = by_generation.get(gpu.generation, constants.hopper_matmul_slowdown) * self._site_factor("matmul")
        fp8 = constants.blackwell_fp8_matmul_slowdown if self._blackwell else 1.0
        if style.precision == "fp4" or style.fp8_recipe in ("blockwise", "mxfp8"):
            fp8 = fp8 * constants.block_scaled_matmul_slowdown
        elif style.fp8_recipe == "rowwise":
            fp8 = fp8 * constants.rowwise_matmul_slowdown
        experts = constants.expert_matmul_slowdown if workload.stack.launches_each_expert else 1.0
        by_kernel = {"flash1": constants.flash1_slowdown, "flash2": constants.flash2_slowdown}
        attention = by_kernel.get(style.attention_kernel, constants.blackwell_matmul_slowdown if self._blackwell else 1)
        stream = constants.fused_stream_slowdown
        if not style.fused_elementwise:
            chip = CHIPS[gpu.generation]
            # Memory-bound kernels draw less power, which lets the GEMMs between them run nearer their burst clock.
            matmul *= 1 - constants.eager_power_headroom * (1 - chip.sustained_of_burst)
            spare_bandwidth = min(max(gpu.hbm_gb_per_s / (chip.processors * ISSUE_GB_PER_S) - 1, 0), 1)
            stream = constants.eager_stream_slowdown * (1 + constants.eager_issue_bound_share * spare_bandwidth)
        stream = stream * self.memory_bound * (1 + constants.stream_aging_per_year) ** workload.stack.age_years
        routing = constants.fused_routing_slowdown if style.fused_routing else constants.eager_routing_slowdown
        return {
            "matmul": matmul,
            "fp8_matmul": matmul * fp8,
            "expert_matmul": matmul * experts,
            "fp8_expert_matmul": matmul * experts * fp8,
            "attention": attention * self._site_factor("attention"),
            "stream": stream,
            "timed_stream": self.memory_bound,  # its benchmark ran the eager kernels themselves, strides and all
            "routing": stream * routing * self._moe_aging,
        }
