"""The analytic times, against closed forms."""

from itertools import pairwise

import pytest

from meshplan.models.catalogue.gpus import load_gpu
from meshplan.models.hardware.kernels import FusedAttention, Gemm
from meshplan.models.hardware.rooflines import analytic_time_s


@pytest.mark.parametrize(
    "kernel", [Gemm("bf16", 8192, 8192, 8192), FusedAttention("flash2", False, 1, 32, 8, 8192, 128, 128, 8192)]
)
def test_more_power_never_slows_a_kernel_and_never_by_a_leap(kernel):
    gpus = (load_gpu({"base": "H800", "bf16_tflops": 400, "tdp_w": watts}) for watts in range(300, 1600, 5))
    times_s = [analytic_time_s(gpu, kernel) for gpu in gpus]
    assert all(0.98 < after / before <= 1 for before, after in pairwise(times_s))
    assert times_s[-1] < 0.8 * times_s[0]
