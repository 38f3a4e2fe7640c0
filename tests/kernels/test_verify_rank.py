import math
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from meshplan.kernels.verify import peers, steps  # noqa: E402
from meshplan.kernels.verify.model import RankSpec  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "vocab_size": 256, "num_key_value_heads": 2, **SIZES}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def built(monkeypatch):
    """Lets a test see the model, and hook it before it trains."""
    seen, build = SimpleNamespace(model=None, hook=lambda model: None), steps.build_model

    def spy(*arguments):
        seen.model = build(*arguments)
        seen.hook(seen.model)
        return seen.model

    monkeypatch.setattr(steps, "build_model", spy)
    return seen


@pytest.mark.parametrize("elements", [4096, 4099])
def test_absent_ranks_hold_other_values_of_the_same_size(elements, monkeypatch):
    monkeypatch.setattr(peers, "SIGN_WORDS", 256)
    gathered = torch.zeros(4, elements, dtype=torch.bfloat16)
    own = gathered[0].normal_().clone()
    peers.LocalAllGather(4, torch.device("cpu"))(gathered.view(-1), gathered[0], SimpleNamespace(size=lambda: 4))
    assert torch.equal(gathered[0], own) and torch.equal(gathered.abs(), own.abs().expand(4, -1))
    assert (gathered.float().corrcoef() - torch.eye(4)).abs().max() < 0.3


@pytest.mark.parametrize(("shard_size", "tied"), [(8, False), (2, True), (1, False)])
def test_a_rank_trains_its_share_alone(built, shard_size, tied):
    spec = RankSpec(LLAMA | {"tie_word_embeddings": tied}, seq_len=16, ranks=8, shard_size=shard_size, recompute=True)
    result = steps.run_rank(spec, "cpu")
    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 64 + 2 * 64
    total = 2 * layer + 64 + 256 * 64 * (1 if tied else 2)
    assert sum(parameter.to_local().numel() for parameter in built.model.parameters()) == total // shard_size
    assert result.loss == pytest.approx(math.log(256), rel=0.05)  # no NaN came from an unfilled buffer
    assert result.oom_in_step is None and result.compute_time_s > 0
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("ranks", [1, 8])
def test_ddp_computes_in_16_bits_with_whole_fp32_weights(built, ranks):
    logits = []
    built.hook = lambda model: model.register_forward_hook(lambda *passed: logits.append(passed[-1].logits.dtype))
    result = steps.run_rank(RankSpec(LLAMA, seq_len=16, ranks=ranks, shard_size=1, micro_batches=2, ddp=True), "cpu")
    assert isinstance(built.model, torch.nn.parallel.DistributedDataParallel) == (ranks > 1)
    assert {(type(it), it.grad.dtype) for it in built.model.parameters()} == {(torch.nn.Parameter, torch.float32)}
    assert set(logits) == {torch.bfloat16}
    assert result.loss == pytest.approx(math.log(256), rel=0.05)


def test_every_expert_gets_tokens_though_rank_0_holds_one_router_row(built):
    chosen = []
    built.hook = lambda model: model.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda module, arguments: chosen.append(arguments[1])
    )
    steps.run_rank(RankSpec(MIXTRAL, seq_len=256, ranks=16, shard_size=16), "cpu")
    loads = chosen[-1].flatten().bincount(minlength=8)
    assert loads.min() > 0.3 * loads.float().mean()


def test_micro_batches_that_are_left_out_still_count(built, monkeypatch):
    forwards = []
    built.hook = lambda model: model.register_forward_hook(lambda *_: forwards.append(1))
    monkeypatch.setattr(steps, "_now", lambda device: float(len(forwards)))  # a second for each micro-batch
    result = steps.run_rank(RankSpec(LLAMA, seq_len=8, ranks=2, shard_size=2, micro_batches=40), "cpu")
    assert result.compute_time_s == 40
    assert len(forwards) == steps.MAX_MICRO_BATCHES * (steps.WARM_UP_STEPS + steps.TIMED_STEPS)


def test_running_out_of_memory_in_the_second_step_is_a_result(built):
    forwards = []

    def fail_second(*_):
        forwards.append(1)
        if len(forwards) == 2:
            raise torch.OutOfMemoryError

    built.hook = lambda model: model.register_forward_hook(fail_second)
    result = steps.run_rank(RankSpec(LLAMA, seq_len=8, ranks=2, shard_size=2), "cpu")
    assert (result.oom_in_step, result.compute_time_s) == (2, None)
    assert not torch.distributed.is_initialized()
