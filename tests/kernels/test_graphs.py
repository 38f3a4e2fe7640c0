import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.kernels import graphs
from meshplan.kernels.graphs import GraphRunner, bucket_slots, first_profitable, padding_waste


def test_buckets():
    assert bucket_slots([1, 3, 5, 8], [8, 2, 4, 1]) == [1, 4, 8, 8]
    assert padding_waste([1, 3, 5, 8], [1, 2, 4, 8]) == 4 / 21
    assert padding_waste([], [4]) == 0


@pytest.mark.parametrize(
    ("batches", "buckets", "message"),
    [
        ([9], [4, 8], "9 is past the largest bucket, 8"),
        ([-1], [4], "-1 rows"),
        ([1], [], "one or more"),
        ([1], [0], "pos"),
    ],
)
def test_bad_buckets(batches, buckets, message):
    with pytest.raises(ValueError, match=message):
        bucket_slots(batches, buckets)


def test_pay_off():
    assert first_profitable(600, 12, 10) == first_profitable(0.6, 0.012, 0.010) == 301
    assert first_profitable(600, 12, 12) is first_profitable(600, 12, 13) is None
    for bad in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="capture_us"):
            first_profitable(bad, 12, 10)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.integers(0, 9), st.integers(0, 9))
def test_pay_off_against_counting(capture, eager, replay):
    counted = next((n for n in range(1, 200) if capture + n * replay < n * eager), None)
    assert first_profitable(capture, eager, replay) == counted


class CpuRecorder:
    """Acts as a graph does: a replay runs the call again and writes into the outputs of the first run."""

    def __init__(self, devices):
        self.times = iter([12.0, 10.0] * 9)

    def record(self, call):
        from torch.utils._pytree import tree_map

        outputs = call()
        return lambda: tree_map(lambda old, new: old.copy_(new), outputs, call()), outputs, 600.0

    def time_us(self, call):
        return next(self.times)


@pytest.fixture
def ones(device, monkeypatch):
    import torch

    if device == "cpu":
        monkeypatch.setattr(graphs, "_Recorder", CpuRecorder)
    return lambda *shape: torch.ones(shape, device=device)


def test_runner_pads_replays_and_reports(ones):
    runner = GraphRunner(lambda x, y: {"sum": x + y[:, None], "rest": (2 * y,)}, [1, 2, 4, 8])
    for batch in (1, 3, 5, 8):
        outputs = runner(batch * ones(batch, 2), ones(batch))
        assert outputs["sum"].tolist() == [[batch + 1] * 2] * batch
        assert outputs["rest"][0].tolist() == [2] * batch
    assert [(each.bucket, each.replays, each.rows) for each in runner.report()] == [(1, 1, 1), (4, 1, 3), (8, 2, 13)]
    assert runner.padding_waste == 4 / 21
    assert str(runner.report()[1]).startswith("bucket 4: 1 replays, 25% padding; capture ")
    assert runner(ones(0, 2), ones(0))["sum"].shape == (0, 2)


def test_report_says_when_capture_pays_off():
    assert str(graphs.BucketReport(4, 600, 12, 10)).endswith("pays off at replay 301")
    assert str(graphs.BucketReport(4, 600, 12, 12)).endswith("never pays off")


def test_a_copy_unless_the_alias_is_asked_for(ones):
    runner = GraphRunner(lambda x: x + 1, [4])
    copied, aliased = runner(ones(3)), runner(ones(3), copy=False)
    runner(5 * ones(3))
    assert (copied.tolist(), aliased.tolist()) == ([2] * 3, [6] * 3)


def test_no_rows_are_left_from_a_larger_batch(ones):
    runner = GraphRunner(lambda x: x * 0 + x.sum(), [4], pad_value=10)
    runner(ones(4))
    assert runner(ones(1)).tolist() == [31]


def test_runner_refuses_what_it_cannot_replay(ones):
    runner = GraphRunner(lambda x: x + 1, [4])
    runner(ones(2, 3))
    for inputs, message in [
        ((ones(5, 3),), "past the largest bucket"),
        ((ones(2, 1),), "only the batch size"),
        ((ones(2, 3).half(),), "only the batch size"),
        ((ones(2, 3), ones(3)), "first dims"),
        ((), "one or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            runner(*inputs)
    with pytest.raises(ValueError, match="first dim must be the batch"):
        GraphRunner(lambda x: x.sum(), [4])(ones(2))


def test_runner_needs_cuda():
    with pytest.raises(ValueError, match="CUDA device"):
        GraphRunner(abs, [4])(pytest.importorskip("torch").ones(2))
