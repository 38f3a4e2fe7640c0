import json

import pytest

# model, ranks, settings
TRAINED = [
    ("llama", 2, {"zero": 0, "recompute": "full"}),
    ("llama tied", 2, {"zero": 0, "fused_loss": True}),
    ("llama", 1, {"zero": 0, "precision": "fp32"}),
    ("llama", 1, {"zero": 3}),
    ("llama", 2, {"zero": 3, "shard_size": 1}),
    ("llama", 2, {"zero": 2, "attention": "unfused", "precision": "fp32"}),
    ("llama", 2, {"zero": 3, "compiled": True}),
    ("llama tied", 4, {"zero": 3, "shard_size": 2, "recompute": "full", "fused_loss": True}),
    ("qwen3", 4, {"zero": 3, "tp": 2, "cp": 2, "recompute": "full"}),
    ("llama tied", 4, {"zero": 2, "tp": 2, "fused_loss": True}),
    *((model, 2, {"zero": 3}) for model in ("qwen3", "gemma3_text", "gpt2", "gpt_neox", "olmo2", "phi3")),
    *((model, 2, {"zero": 3}) for model in ("mixtral", "olmoe", "deepseek_v3", "glm4_moe", "llama4_text")),
    *((model, 2, {"zero": 3, "attention": "unfused"}) for model in ("gemma2", "mpt", "gpt_oss")),
]


@pytest.mark.parametrize(("model", "ranks", "settings"), TRAINED, ids=str)
def test_the_folder_trains_as_planned(tiny_folder, forked, trains_as_planned, model, ranks, settings):
    folder = tiny_folder("transformers", model, ranks, **settings)
    run = forked(folder)
    trains_as_planned(folder, run)
    # The two layers, and the root with the embedding and the head.
    sharding = (3, ["torch.float32"]) if settings["zero"] else (0, [])
    assert all((rank["fsdp_units"], rank["reduces_in"]) == sharding for rank in run.ranks)


def test_launch_sh_joins_two_hosts(tiny_folder, launched, trains_as_planned):
    folder = tiny_folder("transformers", "llama", 2, gpus_per_node=1, zero=3)
    trains_as_planned(folder, launched(folder, hosts=2))


def test_mpt_has_no_fused_attention(tiny_folder, forked):
    folder = tiny_folder("transformers", "mpt", 1, stored=True, attention="flash")
    assert any(warning.startswith("fused_attention_exists") for warning in folder.estimate.warnings)
    path = folder.path / "plan.json"
    for attention in ("sdpa", "flex_attention"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"attention": attention}))
        assert "MptForCausalLM does not support" in forked(folder).log


def test_it_learns_the_users_text_alike_with_either_loss(tiny_folder, forked, own_data):
    plain, fused = (
        forked(tiny_folder("transformers", "llama", 2, precision="fp32", fused_loss=fused_loss), **own_data)
        for fused_loss in (False, True)
    )
    assert [rank["batches"][0][0][:5] for rank in plain.ranks] == [[1, 2, 0, 1, 2], [3, 4, 4, 0, 3]], plain.log
    assert plain.losses[-1] < plain.losses[0] - 1
    assert fused.losses == pytest.approx(plain.losses, abs=2e-4)


def test_data_without_a_tokenizer_is_refused(tiny_folder, forked, own_data):
    run = forked(tiny_folder("transformers", "llama", 1), **own_data | {"TOKENIZER": ""})
    assert not run.ended_well and "DATA_PATH needs a TOKENIZER" in run.log
