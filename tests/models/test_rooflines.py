"""The analytic times, against closed forms."""

from itertools import pairwise

import pytest

from meshplan.models.catalogue.gpus import find_gpu, load_gpu
from meshplan.models.hardware.kernels import Collective, FusedAttention, Gemm
from meshplan.models.hardware.rooflines import analytic_time_s


@pytest.mark.parametrize(
    "kernel", [Gemm("bf16", 8192, 8192, 8192), FusedAttention("flash2", False, 1, 32, 8, 8192, 128, 128, 8192)]
)
def test_more_power_never_slows_a_kernel_and_never_by_a_leap(kernel):
    gpus = (load_gpu({"base": "H800", "bf16_tflops": 400, "tdp_w": watts}) for watts in range(300, 1600, 5))
    times_s = [analytic_time_s(gpu, kernel) for gpu in gpus]
    assert all(0.98 < after / before <= 1 for before, after in pairwise(times_s))
    assert times_s[-1] < 0.8 * times_s[0]


def test_pcie_is_slower_than_a_switch_of_the_same_rate_and_most_so_for_all_to_all():
    pcie, switched = find_gpu("L40S"), load_gpu({"base": "L40S", "scaleup_topology": "switched"})

    def slowdown(op, ranks):
        collective = Collective(op, 2**31, ranks, 1)
        return analytic_time_s(pcie, collective) / analytic_time_s(switched, collective)

    assert slowdown("all_gather", 8) > 1.3
    assert slowdown("all_to_all", 2) == pytest.approx(slowdown("all_gather", 8), rel=0.01)
    # Two GPUs each send 6 of their 7 parts over one uplink.
    assert slowdown("all_to_all", 8) == pytest.approx(12 / 7 * slowdown("all_gather", 8), rel=0.01)


def test_a_nic_is_no_faster_than_the_pcie_link_that_reaches_it():
    gpu, size = load_gpu({"base": "L40S", "scaleout_gbps": 800}), 2**31
    assert size / analytic_time_s(gpu, Collective("send_recv", size, 2, 2)) < gpu.scaleup_gb_per_s * 1e9


@pytest.mark.parametrize(
    ("spelling", "name", "host_gpus"),
    [
        ("NVIDIA GH200 120GB", "GH200_96G", 4),
        ("gb300", "GB300_288G", 4),
        ("AMD Instinct MI325X", "MI325X", 8),
        ("NVIDIA GeForce RTX 4090", "RTX_4090", 8),
        ("rtx4090", "RTX_4090", 8),
    ],
)
def test_a_gpu_is_found_by_its_drivers_name_and_knows_its_host(spelling, name, host_gpus):
    gpu = find_gpu(spelling)
    assert (gpu.name, gpu.host_gpus) == (name, host_gpus)


def test_a_gpu_that_states_no_host_gets_one_from_its_scale_up_domain():
    own = {"name": "own", "memory_gib": 80, "hbm_gb_per_s": 3000, "bf16_tflops": 900}
    own |= {"scaleup_gb_per_s": 400, "scaleout_gbps": 400}
    assert [load_gpu(own | {"gpus_per_node": size}).host_gpus for size in (2, 16, 72)] == [2, 16, 4]
    assert load_gpu({"base": "H100", "gpus_per_node": 2}).host_gpus == 2
