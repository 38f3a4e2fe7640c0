"""The kernels' tests run on the GPU where there is one, and under Triton's interpreter elsewhere."""

import importlib.util
import os

import pytest

HAS_GPU = False
if importlib.util.find_spec("torch"):
    import torch

    HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


@pytest.fixture
def device():
    pytest.importorskip("torch").manual_seed(0)
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def gpu(device):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    if request.param != "torch":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def assert_near():
    """Compares with a float64 result, allowing the rounding of the actual dtype and float32 sums."""

    def check(actual, expected):
        # The interpreter rounds to bfloat16 towards zero: a whole step, where a GPU is within half of one.
        rtol = max(2e-5, 1.01 * torch.finfo(actual.dtype).eps)
        finite = expected[expected.isfinite()]
        atol = 1e-6 + (3e-6 * finite.abs().max().item() if finite.numel() else 0)
        torch.testing.assert_close(actual.double().cpu(), expected.cpu(), rtol=rtol, atol=atol, equal_nan=True)

    return check


@pytest.fixture
def strided():
    """The same values as a view into NaN: wider rows, a start that is not aligned, or strided columns."""

    def view(matrix, how):
        rows, columns = matrix.shape
        if how == "contiguous":
            return matrix
        if how == "columns":
            return matrix.new_full((rows, 2 * columns), torch.nan)[:, ::2].copy_(matrix)
        start, width = {"rows": (0, 2 * columns + 8), "offset": (1, columns + 3)}[how]
        return matrix.new_full((rows, width), torch.nan)[:, start : start + columns].copy_(matrix)

    return view
