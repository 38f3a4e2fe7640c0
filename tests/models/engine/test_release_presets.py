"""What a job's year and GPU imply for kernels that it does not name."""

import pytest

from meshplan.models.inputs.workloads import workload_of


@pytest.mark.parametrize(
    ("gpu", "software", "reads", "writes"),
    [
        ("H100", {}, 2, 2),
        ("H100", {"fp8_recipe": "delayed"}, 1, 2),
        ("H100", {"year": 2024}, 1, 2),
        ("H100", {"year": 2024, "fp8_recipe": "tensorwise"}, 2, 2),
        ("B200", {}, 2, 1),
        ("B200", {"fp8_recipe": "mxfp8"}, 1, 2 * 33 / 32),
    ],
)
def test_bytes_that_an_fp8_cast_moves(job_of, gpu, software, reads, writes):
    job = job_of("llama-3.1-8b", 8, gpu=gpu, precision="fp8", software={"framework": "megatron"} | software)
    assert workload_of(job).stack.style.cast_bytes == 2 * reads + writes


@pytest.mark.parametrize(
    ("model", "year", "kernel"),
    [("deepseek-v2-lite", 2024, "vendor"), ("deepseek-v2-lite", 2023, "flash2"), ("llama-3.1-8b", 2024, "flash2")],
)
def test_an_in_house_stack_does_not_pad_narrow_values(job_of, model, year, kernel):
    job = job_of(model, 8, software={"framework": "generic", "year": year})
    assert workload_of(job).stack.style.attention_kernel == kernel
