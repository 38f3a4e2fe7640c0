import json

import pytest

from meshplan.models.architecture.counts import parameter_counts

# model, ranks, settings
TRAINED = [
    ("llama", 2, {"zero": 0, "precision": "fp32"}),
    ("llama tied", 2, {"zero": 0, "fused_loss": True}),
    ("llama", 2, {"zero": 1, "recompute_layers": [1], "attention": "unfused"}),
    ("llama", 2, {"zero": 2, "compiled": True}),
    ("llama tied", 4, {"zero": 3, "recompute": "full", "fused_loss": True}),
    ("llama", 4, {"zero": 2, "tp": 2, "recompute": "full"}),
    ("llama tied", 2, {"zero": 1, "tp": 2}),
    ("llama", 4, {"zero": 3, "cp": 2, "recompute": "full", "fused_loss": True}),
    ("qwen3", 2, {"zero": 0, "tp": 2, "fused_loss": True}),
    ("gemma3_text", 2, {"zero": 2, "tp": 2}),
    ("gpt_neox", 2, {"zero": 2, "tp": 2}),
    ("mixtral", 4, {"zero": 2, "ep": 2}),
    ("mixtral", 2, {"zero": 0, "ep": 2}),
    ("qwen2_moe", 2, {"zero": 1, "ep": 2, "recompute": "full"}),
    ("deepseek_v3", 4, {"zero": 3, "ep": 2}),
    ("glm4_moe", 2, {"zero": 2, "ep": 2}),
    ("olmoe", 2, {"zero": 2, "ep": 2}),
    ("gpt_oss", 2, {"zero": 3, "attention": "unfused"}),
    ("llama4_text", 2, {"zero": 2}),
    ("gpt2", 2, {"zero": 3}),
    ("mpt", 2, {"zero": 2, "attention": "unfused"}),
    ("olmo2", 2, {"zero": 1}),
    ("phi3", 2, {"zero": 3}),
]
CUT_UP = [
    *((model, {"tp": 2}) for model in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "nemotron", "gpt_neox")),
    *((model, {"tp": 2}) for model in ("smollm3", "granite", "seed_oss", "ministral3")),
    *(
        (model, {"ep": 2})
        for model in ("qwen3_5_moe_text", "qwen3_next", "glm4_moe_lite", "mistral4", "deepseek_v32", "glm_moe_dsa")
    ),
    ("llama tied", {"tp": 2, "fused_loss": True}),
    *((model, {"ep": 2}) for model in ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe")),
    *((model, {"ep": 2}) for model in ("deepseek_v2", "deepseek_v3")),
]
# model, settings, rule, and what the log says
REFUSED = [
    ("gpt2", {"tp": 2}, "autotp_knows_family", "AutoTP not supported for model"),
    ("mpt", {"tp": 2, "attention": "unfused"}, "autotp_knows_family", "The size of tensor a (2) must match"),
    ("olmo2", {"tp": 2}, "autotp_knows_family", "unsupported partition style"),
    ("phi3", {"tp": 2}, "autotp_knows_family", "unsupported partition style"),
    ("gemma2", {"tp": 2, "attention": "unfused"}, "autotp_knows_family", "does not support the custom embedding"),
    ("gemma3_text capped", {"tp": 2, "fused_loss": True}, "tp_fused_loss_without_softcap", "softcap"),
    ("llama", {"tp": 2, "zero": 3, "fused_loss": True}, "tp_fused_loss_without_zero_3", "not support ZeRO stage 3"),
    ("llama", {"pp": 2, "zero": 1}, "no_pipeline", "no PipelineModule"),
]


@pytest.mark.parametrize(("model", "ranks", "settings"), TRAINED, ids=str)
def test_the_folder_trains_as_planned(tiny_folder, forked, trains_as_planned, model, ranks, settings):
    folder = tiny_folder("deepspeed", model, ranks, **settings)
    trains_as_planned(folder, forked(folder))


def test_launch_sh_joins_two_hosts(tiny_folder, launched, trains_as_planned):
    folder = tiny_folder("deepspeed", "llama", 2, gpus_per_node=1, zero=2)
    trains_as_planned(folder, launched(folder, hosts=2))


@pytest.mark.parametrize(("model", "settings"), CUT_UP, ids=str)
def test_a_model_that_is_cut_up_computes_the_same_loss(tiny_folder, forked, model, settings):
    run = forked(tiny_folder("deepspeed", model, 2, zero=2, precision="fp32", **settings), "same_loss.py")
    assert run.ended_well, run.log[-6000:]


def test_tp_at_stage_3_learns_as_the_whole_model_does(tiny_folder, forked):
    run = forked(tiny_folder("deepspeed", "llama", 4, zero=3, tp=2, precision="fp32"), "same_steps.py")
    assert run.ended_well, run.log[-6000:]


@pytest.mark.parametrize(("model", "settings"), [("llama", {"tp": 2}), ("mixtral", {"ep": 2}), ("llama", {"zero": 3})])
def test_no_rank_builds_the_whole_model(tiny_folder, forked, model, settings):
    folder = tiny_folder("deepspeed", model, 2, **settings)
    run = forked(folder, "build_only.py")
    assert run.ended_well, run.log[-6000:]
    whole_bytes = 2 * parameter_counts(folder.workload.model).total
    assert int(run.log.rpartition("stored_bytes ")[2].split()[0]) <= whole_bytes / 2


@pytest.mark.parametrize(("model", "settings", "rule", "error"), REFUSED, ids=str)
def test_what_a_rule_refuses_does_fail(tiny_folder, forked, broken_rules, model, settings, rule, error):
    folder = tiny_folder("deepspeed", model, 2, stored=True, **settings)
    assert rule in broken_rules(folder)
    run = forked(folder)
    assert not run.ended_well and not run.losses
    assert error in run.log


@pytest.mark.parametrize("model", ["gpt_oss", "llama4_text"])
def test_autoep_leaves_the_experts_of_a_refused_family_whole(tiny_folder, forked, broken_rules, model):
    folder = tiny_folder("deepspeed", model, 2, stored=True, ep=2, attention="unfused")
    assert "autoep_knows_family" in broken_rules(folder)
    (stage,), run = folder.estimate.stages, forked(folder)
    assert [rank["parameters"] for rank in run.ranks] == [stage.dense_params + 2 * stage.expert_params] * 2, run.log


def test_under_tp_the_stated_batch_would_be_refused(tiny_folder, forked):
    folder = tiny_folder("deepspeed", "llama", 2, tp=2)
    path = folder.path / "ds_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"train_batch_size": folder.estimate.global_batch_size}))
    assert "train_batch_size is not equal" in forked(folder).log
