"""The fitted constants and a site's factors, resolved for one workload's GPU, framework and software year."""

from math import log2

from ..hardware.rooflines import CHIPS
from ..layout.placement import SCALEOUT, SCALEUP
from ..workload.workload import Workload
from . import work
from .work import CATEGORIES, CP, EP, ETP, HIDDEN_TP, TP, Split

COMPILED_LAUNCH_SHARE = 0.5  # of eager Python's time for each kernel
ISSUE_GB_PER_S = 25.0  # what one processor moves in a strided or broadcasting kernel: an H100's share of its HBM


class Slowdowns:
    def __init__(self, workload: Workload):
        self.workload = workload
        constants, style, age = workload.constants, workload.style, workload.age_years
        self._site = workload.table.site_factors(workload.framework.name)
        self._blackwell = workload.gpu.generation == "blackwell"
        self._moe_aging = (1 + constants.moe_aging_per_year) ** age
        self.memory_bound = self._site_factor("memory_bound")
        self._kernels = self._kernel_slowdowns()

        self.host = self._site_factor("launch") * (1 + constants.launch_aging_per_year) ** age
        self._launch_s = constants.fused_launch_s if style.accumulates_in_gemm else constants.eager_launch_s
        self._launch_s *= COMPILED_LAUNCH_SHARE if workload.software.compiled else 1

    def link(self, nodes: int) -> float:
        constants = self.workload.constants
        if nodes == 1:
            return constants.scaleup_slowdown * self._site_factor("scaleup")
        congestion = 1 + constants.congestion_per_doubling * log2(nodes / 2)
        return constants.scaleout_slowdown * congestion * self._site_factor("scaleout")

    def by_category(self, split: Split) -> list[float]:
        """Under uneven routing, every rank waits for the one with the most rows."""
        load = self.workload.expert_load(split.ep.ranks)
        slowdowns = [self._kernels.get(category, 1.0) for category in range(CATEGORIES)]
        for category in (work.EXPERT_MATMUL, work.FP8_EXPERT_MATMUL, work.ROUTING):
            slowdowns[category] *= load
        for category, nodes, factor in (
            (TP, split.tp.nodes, 1.0),
            (HIDDEN_TP, split.tp.nodes, 1.0),
            (CP, 2 if split.cp_kind == "ring" else split.cp.nodes, 1.0),
            (EP, split.ep.nodes, load),
            (ETP, split.etp.nodes, load),
        ):
            slowdowns[category + SCALEUP] = factor * self.link(1)
            slowdowns[category + SCALEOUT] = factor * self.link(max(nodes, 2))
        return slowdowns

    def host_s(self, kernels: float, collectives: float) -> float:
        return self.host * (kernels * self._launch_s + collectives * self.workload.constants.collective_launch_s)

    def host_share(self, graphed: bool) -> float:
        """What is left of the host's work, and of its stalls."""
        workload, constants = self.workload, self.workload.constants
        if not workload.model.experts:
            return 1.0
        share = constants.graphed_moe_launch_share if graphed else 1.0
        return share * (constants.blackwell_moe_launch_share if self._blackwell else 1.0)

    def moe_stalls_s(self, ep: int) -> tuple[float, float]:
        """Forward and backward. The device idles while the host waits for row counts, then launches each expert."""
        workload, constants = self.workload, self.workload.constants
        wait_s = constants.routing_stall_s if workload.software.routing != "capacity" else 0.0
        launch_s = 0.0
        if workload.style.accumulates_in_gemm and workload.model.experts:
            kernels_per_expert = 4 if workload.style.precision == "fp8" else 2  # two matmuls, with their casts
            launch_s = constants.expert_launch_s * kernels_per_expert * workload.model.experts.count / ep
        scale = self._moe_aging * self._site_factor("launch")
        return scale * (wait_s + launch_s), scale * 2 * launch_s

    def _site_factor(self, name: str) -> float:
        return self._site.get(name, 1.0)

    def _kernel_slowdowns(self) -> dict[work.Category, float]:
        workload = self.workload
        constants, style, gpu = workload.constants, workload.style, workload.gpu
        by_generation = {"ampere": constants.ampere_matmul_slowdown, "blackwell": constants.blackwell_matmul_slowdown}
        matmul = by_generation.get(gpu.generation, constants.hopper_matmul_slowdown) * self._site_factor("matmul")
        fp8 = constants.blackwell_fp8_matmul_slowdown if self._blackwell else 1.0
        experts = constants.expert_matmul_slowdown if style.accumulates_in_gemm else 1.0
        by_kernel = {"flash1": constants.flash1_slowdown, "flash2": constants.flash2_slowdown}
        attention = by_kernel.get(style.attention_kernel, constants.blackwell_matmul_slowdown if self._blackwell else 1)
        stream = constants.fused_stream_slowdown
        if not style.fused_elementwise:
            chip = CHIPS[gpu.generation]
            # Memory-bound kernels draw less power, which lets the GEMMs between them run nearer their burst clock.
            matmul *= 1 - constants.eager_power_headroom * (1 - chip.sustained_of_burst)
            spare_bandwidth = min(max(gpu.hbm_gb_per_s / (chip.processors * ISSUE_GB_PER_S) - 1, 0), 1)
            stream = constants.eager_stream_slowdown * (1 + constants.eager_issue_bound_share * spare_bandwidth)
        stream *= self.memory_bound * (1 + constants.stream_aging_per_year) ** workload.age_years
        routing = constants.fused_routing_slowdown if style.fused_routing else constants.eager_routing_slowdown
        return {
            work.MATMUL: matmul,
            work.FP8_MATMUL: matmul * fp8,
            work.EXPERT_MATMUL: matmul * experts,
            work.FP8_EXPERT_MATMUL: matmul * experts * fp8,
            work.ATTENTION: attention * self._site_factor("attention"),
            work.STREAM: stream,
            work.ROUTING: stream * routing * self._moe_aging,
        }
