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


@pytest.fixture
def in_bounds(device, monkeypatch):
    """Under the interpreter, fails a kernel that touches an address outside the tensors it was given."""
    if HAS_GPU or not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpreterBuilder

    from meshplan.kernels.jit.launch import Plan

    spans = []
    launch, load, store = Plan.launch, InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def launch_within(plan, programs, tensors, numbers):
        filled = [x for x in tensors if x.numel()]
        spans[:] = [(x.data_ptr(), x[(-1,) * x.dim()].data_ptr()) for x in filled]
        launch(plan, programs, tensors, numbers)

    def check(pointers, mask):
        addresses = pointers.data[mask.data]
        for first, last in spans:
            addresses = addresses[(addresses < first) | (addresses > last)]
        assert not addresses.size, f"{addresses.size} accesses out of bounds"

    def checked_load(builder, pointers, mask, *rest):
        check(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, values, mask, *rest):
        check(pointers, mask)
        return store(builder, pointers, values, mask, *rest)

    monkeypatch.setattr(Plan, "launch", launch_within)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)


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
