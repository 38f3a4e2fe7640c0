"""What uncompiled libraries cost, against their own kernels and against steps measured on real GPUs."""

import json
from pathlib import Path

import pytest

from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layers.casts import EAGER_CAST_BYTES

LINES = (Path(__file__).parents[3] / "scripts/data/verify_runs.jsonl").read_text().splitlines()
RUNS = {run["id"]: run for run in map(json.loads, LINES)}


@pytest.mark.parametrize(
    "name",
    [
        "h200-qwen3.5-4b-w8-s8192-b1-z3-none",
        "h200-qwen3.5-4b-w8-s16384-b1-z3-full-fused",
        "h200-qwen3-1.7b-w8-s4096-b2-z3-none-fp8",
        "h100-qwen3-4b-w2-s4096-b1-z3-full-int8",
        "h100-qwen3-1.7b-w4-s4096-b2-z3-none-offload-state",
        "h100-mistral-7b-w1-s4096-b2-z0-full-qlora64",
    ],
)
def test_a_measured_step_is_predicted_within_a_tenth(name):
    """The model was made with these runs in view: this guards it, and does not validate it."""
    run = RUNS[f"verify-{name}"]
    assert estimate_job(load_job(run["job"])).compute_time_s == pytest.approx(run["measured"]["compute_time_s"], 0.1)


def test_fp8_is_slower_than_bf16_without_a_compiler_and_quicker_with_one(estimate_of):
    def gain(**software):
        options = {"software": software, "micro_batch_size": 2}
        wide, narrow = (estimate_of("llama-3.1-8b", 8, precision=dtype, **options) for dtype in ("bf16", "fp8"))
        return wide.compute_time_s / narrow.compute_time_s

    assert gain(framework="transformers") < 1 < gain(framework="torchtitan", year=2025, compiled=True)


def test_an_eager_cast_moves_the_bytes_that_torchao_moves():
    torch = pytest.importorskip("torch")
    scaling = pytest.importorskip("torchao.float8.float8_scaling_utils")
    from torch.utils._python_dispatch import TorchDispatchMode
    from torchao.float8.float8_training_tensor import LinearMMConfig

    values, moved = torch.randn(64, 64, dtype=torch.bfloat16), []

    class Traffic(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            moved.extend(it.nbytes for it in (*args, result) if type(it) is torch.Tensor and not func.is_view)
            return result

    with Traffic():
        scaling.hp_tensor_to_float8_dynamic(values, torch.float8_e4m3fn, LinearMMConfig())
    assert sum(moved) / values.numel() == pytest.approx(EAGER_CAST_BYTES, abs=0.1)
