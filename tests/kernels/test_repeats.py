"""The short cut for repeated calls, around a toy op whose launch is NumPy on the pointers. It needs no GPU."""

import ctypes

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from meshplan.kernels import repeats  # noqa: E402


@pytest.fixture
def op(monkeypatch):
    """`factor * (x - y)`. `op.runs` counts the calls that took the long way."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(
        repeats, "_allocate", lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    )
    monkeypatch.setattr(repeats, "_current_device", lambda: 0)
    monkeypatch.setattr(repeats, "remembered", {})

    @repeats.quick_to_repeat
    def difference(x, y, factor):
        difference.runs += 1
        size, tensors = x.numel(), (x.contiguous(), y.contiguous(), x.new_empty(x.shape))

        def launch_on(pointers):
            a, b, out = (np.ctypeslib.as_array((ctypes.c_float * size).from_address(at)) for at in pointers)
            out[:] = factor * (a - b)

        launch_on(pointers := [tensor.data_ptr() for tensor in tensors])
        if (launches := repeats.watched_launches.get()) is not None:
            launches.append(repeats.Launch(pointers, launch_on))
        return tensors[2]

    difference.runs = 0
    return difference


def test_only_the_first_call_of_each_kind_takes_the_long_way(op):
    for _ in range(3):
        for size, factor in [(4, 2), (5, 2), (4, 3)]:
            x, y = torch.randn(size), torch.randn(size)
            assert torch.equal(op(x, y, factor=factor), factor * (x - y))
    assert op.runs == 3


def test_calls_whose_pointers_would_mislead_are_not_remembered(op):
    same = torch.randn(4)
    op(same, factor=1, y=same)
    for _ in range(2):
        x, y, wide = torch.randn(4), torch.randn(4), torch.randn(8)
        assert torch.equal(op(wide[::2], y, 1), wide[::2] - y)
    assert not repeats.remembered
    assert torch.equal(op(x, factor=1, y=y), x - y)


def test_a_call_that_needs_gradients_takes_the_long_way(op):
    x, y = torch.randn(4), torch.randn(4)
    op(x, y, 1)
    op(x, y.requires_grad_(), 1)
    with torch.no_grad():
        op(x, y, 1)
    assert op.runs == 2


def test_only_so_many_calls_are_remembered(op, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_REMEMBERED", 3)
    for size in range(1, 9):
        op(torch.ones(size), torch.ones(size), 1)
        assert 1 <= len(repeats.remembered) <= 3
