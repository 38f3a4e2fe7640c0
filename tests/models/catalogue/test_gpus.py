import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_gpus, find_gpu, load_gpu

WHOLE = {"name": "X1", "memory_gib": 64, "hbm_gb_per_s": "2,000", "bf16_tflops": 400}
WHOLE |= {"scaleup_gb_per_s": 200, "scaleout_gbps": 200}


def test_every_entry_is_credited_found_by_each_name_and_can_be_pasted_into_a_job():
    assert len(builtin_gpus()) >= 17
    for gpu in builtin_gpus():
        assert gpu.sources
        assert all(find_gpu(name) is gpu for name in (gpu.name, *gpu.aliases))
        assert load_gpu(gpu.model_dump(mode="json")) == gpu
        assert (gpu.burst_matmul_tflops or 0) < gpu.bf16_tflops


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (" h100 ", "H100_80G_SXM"),
        ("H100 80GB", "H100_80G_SXM"),
        ("NVIDIA H100 80GB HBM3", "H100_80G_SXM"),
        ("NVIDIA A100-SXM4-40GB", "A100_40G_SXM"),
        ("NVIDIA A100 80GB PCIe", "A100_80G_PCIE"),
        ("AMD Instinct MI300X", "MI300X_192G"),
        ("gb200", "GB200_186G"),
        ("H20 96G", "H20_96G"),
        ("Ascend 910C", "Ascend_910C2"),
    ],
)
def test_spellings(spelling, name):
    assert find_gpu(spelling).name == name


def test_peaks_are_dense():
    assert 900 / find_gpu("B200").peak_tflops("bf16") == pytest.approx(0.4)


def test_a_changed_chip_gets_a_name_of_its_own_and_keeps_the_rest():
    base, gpu = find_gpu("H100"), load_gpu({"Base": "h100", "memory_gib": "95", "bf16_tflops": 494.5})
    assert (gpu.name, gpu.base) == ("H100_80G_SXM (memory_gib=95, bf16_tflops=494.5)", base.name)
    assert (gpu.hbm_gb_per_s, gpu.burst_matmul_tflops) == (base.hbm_gb_per_s, base.burst_matmul_tflops / 2)
    assert load_gpu({"base": "H100", "scaleout_gbps": 100}).name == base.name
    assert load_gpu({"base": "H100", "fp8_tflops": None}).peak_tflops("fp8") is None
    assert load_gpu(WHOLE).hbm_gb_per_s == 2000


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("H1000", "Did you mean H100_80G_SXM"),
        ({"base": "V100"}, "base: no built-in GPU"),
        ({"base": "H100", "memory_gb": 95}, "Did you mean memory_gib"),
        ({"base": "H100", "memory_gib": 81559}, "The unit is GiB"),
        ({"base": "H100", "bf16_tflops": 989e12}, "The unit is TFLOP/s"),
        ({"name": "X1"}, "memory_gib: missing"),
        (100, "expected a GPU's name"),
    ],
)
def test_refusals(reference, message):
    with pytest.raises(InputError, match=message):
        load_gpu(reference)
