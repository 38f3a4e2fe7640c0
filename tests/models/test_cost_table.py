import pickle
from itertools import pairwise, product
from random import Random

import numpy as np
import pytest

from meshplan.models.catalogue import find_gpu, load_gpu
from meshplan.models.catalogue.cost_tables import BUILTIN_FOLDER, builtin_table
from meshplan.models.hardware.kernels import Collective, FusedAttention, Gemm, GroupedGemm, Stream
from meshplan.models.hardware.measurements import describe_kernel, kernel_of
from meshplan.models.hardware.rooflines import analytic_time_s, floor_time_s
from meshplan.models.hardware.table import ANALYTIC_TABLE, CostTable

H100, A100 = find_gpu("H100"), find_gpu("A100")
SQUARE = Gemm("bf16", 8192, 8192, 8192)
SHIPPED = [find_gpu(path.stem) for path in sorted(BUILTIN_FOLDER.glob("*.json"))]


def scaled(gpu, kernels, ratio, fallback=ANALYTIC_TABLE):
    times_s = {kernel: fallback.timing(gpu, kernel).time_s * ratio(kernel) for kernel in kernels}
    return CostTable(gpu, times_s, fallback=fallback)


def ratio_to(beneath, table, gpu, kernel):
    return table.timing(gpu, kernel).time_s / beneath.timing(gpu, kernel).time_s


def random_kernels(count):
    random = Random(0)

    def size(most=17):
        return int(2 ** random.uniform(0, most))

    for _ in range(count):
        ranks = 2 * size(10)
        yield Gemm(random.choice(["bf16", "fp16", "fp8", "fp32"]), size(), size(), size())
        yield GroupedGemm(random.choice(["bf16", "fp8"]), size(8), size(), size(), size())
        yield FusedAttention(random.choice(["flash1", "vendor"]), True, size(6), 8, 2, size(), size(9), size(9), size())
        yield Stream(random.choice(["copy", "router", "adamw"]), size(38))
        yield Collective(random.choice(["all_reduce", "all_to_all"]), size(34), ranks, random.choice([1, ranks // 2]))


def test_a_measured_shape_gives_its_measurement():
    table = CostTable(A100, {SQUARE: 0.005})
    assert table.timing(A100, SQUARE) == (0.005, "measured")
    assert table.timing(A100, SQUARE._replace(dtype="fp16")).basis == "interpolated"


def test_between_measurements_the_ratio_is_interpolated_in_log_space():
    def law(kernel):
        return 1.2 * (kernel.k / 256) ** 0.2

    table = scaled(A100, [SQUARE._replace(k=k) for k in (256, 1024, 4096)], law)
    for k in (400, 512, 2048, 3000):
        kernel = SQUARE._replace(k=k)
        assert ratio_to(ANALYTIC_TABLE, table, A100, kernel) == pytest.approx(law(kernel), rel=0.02)


def test_a_correction_fades_smoothly_into_the_built_in_table():
    builtin = builtin_table(H100)
    table = scaled(H100, [SQUARE], lambda kernel: 1.5, builtin)
    kernels = [SQUARE._replace(m=int(m)) for m in np.geomspace(8191, 128, 100)]
    ratios = [ratio_to(builtin, table, H100, kernel) for kernel in kernels]
    assert (ratios[0], ratios[-1]) == pytest.approx((1.5, 1))
    assert all(-1e-9 <= near - far < 0.02 for near, far in pairwise(ratios))
    assert table.timing(H100, Stream("copy", 2**30)) == builtin.timing(H100, Stream("copy", 2**30))


def test_a_hole_in_every_table_is_the_datasheet():
    kernel = Gemm("fp32", 512, 512, 512)
    assert builtin_table(H100).timing(H100, kernel) == (analytic_time_s(H100, kernel), "datasheet")
    assert builtin_table(A100).timing(A100, SQUARE).basis == "datasheet"


def test_no_lookup_beats_the_roofline():
    kernels = list(random_kernels(100))
    hasty = scaled(H100, kernels[:250], lambda kernel: 0.01, builtin_table(H100))
    for table, kernel in product((builtin_table(H100), hasty), kernels):
        assert floor_time_s(H100, kernel) <= table.timing(H100, kernel).time_s < float("inf")


def test_a_die_shares_its_table_as_ratios():
    measured = builtin_table(H100).timing(H100, SQUARE)
    assert measured.basis == "measured"
    half = load_gpu({"base": "H100", "bf16_tflops": H100.bf16_tflops / 2})
    for gpu, expected in ((find_gpu("H800"), 1), (half, 2)):
        timing = builtin_table(gpu).timing(gpu, SQUARE)
        assert timing.basis == "interpolated" and timing.time_s / measured.time_s == pytest.approx(expected, rel=0.05)
    assert builtin_table(find_gpu("H20")) is ANALYTIC_TABLE


def test_a_slow_link_carries_to_other_groups_and_a_fast_algorithm_does_not():
    sizes = [2**power for power in range(10, 34)]
    slow = scaled(A100, [Collective("all_reduce", size, 16, 2) for size in sizes], lambda kernel: 2)
    fast = scaled(A100, [Collective("all_reduce", size, 8, 1) for size in sizes], lambda kernel: 0.75)
    for table, kernel, expected in [
        (slow, Collective("all_reduce", 2**30, 1024, 128), 2),
        (slow, Collective("reduce_scatter", 2**28, 64, 64), 2),
        (slow, Collective("all_reduce", 2**30, 8, 1), 1),
        (fast, Collective("all_reduce", 2**30, 4, 1), 0.75),
        (fast, Collective("all_gather", 2**30, 8, 1), 1),
    ]:
        assert ratio_to(ANALYTIC_TABLE, table, A100, kernel) == pytest.approx(expected)


def test_a_slow_fabric_that_the_job_also_states_counts_once():
    stated = A100.model_copy(update={"scaleout_gbps": A100.scaleout_gbps / 4})
    kernels = [Collective("all_gather", 2**power, 16, 2) for power in range(20, 34)]
    table = CostTable(A100, {kernel: analytic_time_s(stated, kernel) for kernel in kernels})
    assert ratio_to(ANALYTIC_TABLE, table, stated, Collective("all_gather", 10**9, 64, 8)) == pytest.approx(1)


@pytest.mark.parametrize("gpu", SHIPPED, ids=lambda gpu: gpu.name)
def test_a_shipped_table_predicts_the_gemms_left_out_of_it(gpu):
    times_s = builtin_table(gpu).times_s
    assert all(time_s >= floor_time_s(gpu, kernel) for kernel, time_s in times_s.items())
    left_out = Random(0).sample([kernel for kernel in times_s if isinstance(kernel, Gemm)], 100)
    rest = CostTable(gpu, {kernel: time_s for kernel, time_s in times_s.items() if kernel not in left_out})
    assert np.mean([abs(rest.timing(gpu, kernel).time_s / times_s[kernel] - 1) for kernel in left_out]) < 0.05


def test_a_table_travels_to_another_process():
    table = scaled(H100, [SQUARE], lambda kernel: 1.5, builtin_table(H100)).with_factors("megatron", {"matmul": 1.1})
    kernel = SQUARE._replace(m=5000)
    timing = table.timing(H100, kernel)
    copy = pickle.loads(pickle.dumps(table))
    assert copy.timing(H100, kernel) == timing
    assert (copy.site_factors("megatron"), copy.site_factors("generic")) == ({"matmul": 1.1}, {})


def test_a_kernel_survives_being_written_as_a_measurement():
    assert all(kernel_of(*describe_kernel(kernel)) == kernel for kernel in random_kernels(3))
