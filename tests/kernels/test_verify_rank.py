"""tests/launch/hugging_face/test_verify.py runs whole folders. Here are the parts."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from meshplan.kernels.verify import peers, steps  # noqa: E402
from meshplan.kernels.verify.run import RankResult  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("elements", [4096, 4099])
def test_absent_ranks_hold_other_values_of_the_same_size(elements, in_place, monkeypatch):
    monkeypatch.setattr(peers, "SIGN_WORDS", 256)
    gathered, own = torch.zeros(4, elements, dtype=torch.bfloat16), torch.randn(elements, dtype=torch.bfloat16)
    peers.LocalAllGather(4, CPU)(gathered.view(-1), gathered[0].copy_(own) if in_place else own)
    assert torch.equal(gathered[0], own) and torch.equal(gathered.abs(), own.abs().expand(4, -1))
    assert (gathered.float().corrcoef() - torch.eye(4)).abs().max() < 0.3


def test_gathered_integers_are_plain_copies():
    gathered = torch.zeros(3, 5, dtype=torch.int64)
    peers.LocalAllGather(3, CPU)(gathered, torch.arange(5))
    assert gathered.tolist() == [[0, 1, 2, 3, 4]] * 3


@pytest.mark.parametrize("micro_batches", [1, 3, 40])
def test_micro_batches_that_are_left_out_still_count(monkeypatch, micro_batches):
    """A micro-batch takes a second, and the update ten."""
    clock, result = [], RankResult({})
    monkeypatch.setattr(steps, "_now", lambda device: float(sum(clock)))
    measurement = steps.Measurement(result, CPU, micro_batches, lambda *_: None)
    batches = measurement.clocked(itertools.repeat(1))

    def step():
        for _ in range(min(micro_batches, steps.MAX_MICRO_BATCHES)):
            clock.append(next(batches))
        clock.append(10)
        return torch.tensor(float("nan"))

    measurement.train(step)
    assert (result.compute_time_s, result.loss) == (micro_batches + 10, None)
