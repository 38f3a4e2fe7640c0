"""tp and cp must leave the training as it was."""

import pytest

import meshplan

SPLIT = [
    ("transformers", "llama", 2, {"cp": 2}),
    ("transformers", "mixtral", 2, {"cp": 2, "cp_kind": "ring", "recompute": "full"}),
    ("transformers", "qwen3", 4, {"tp": 2, "cp": 2, "fused_loss": True}),
    *(("transformers", model, 2, {"tp": 2}) for model in ("llama tied", "mistral", "qwen2", "nemotron", "gpt_neox")),
    *(("transformers", model, 2, {"tp": 2}) for model in ("smollm3", "seed_oss", "ministral3")),
    ("transformers", "granite", 2, {"tp": 2, "fused_loss": True}),
    ("transformers", "glm4_moe_lite", 2, {"cp": 2}),
    ("transformers", "gpt2 without dropout", 2, {"cp": 2}),
    ("transformers", "gemma2", 2, {"tp": 2, "attention": "unfused"}),
    ("transformers", "gemma3_text capped", 2, {"tp": 2, "fused_loss": True}),
    ("transformers", "llama", 1, {"recompute": "full", "offload": {"activations": 0.5}}),
    ("deepspeed", "llama", 2, {"cp": 2, "zero": 0}),
    ("deepspeed", "qwen3_moe", 2, {"cp": 2, "zero": 2}),
    ("deepspeed", "qwen3", 4, {"cp": 4, "zero": 1, "recompute": "full"}),
]


@pytest.mark.parametrize(("framework", "model", "ranks", "settings"), SPLIT, ids=str)
def test_a_split_model_learns_as_the_whole_one_does(tiny_folder, forked, framework, model, ranks, settings):
    """In fp32, which only a GPU's kernels lack under cp."""
    same = {"precision": "fp32", "attention": settings.get("attention", "flash")}
    assert tiny_folder(framework, model, ranks, **settings).estimate.launchable
    folder = tiny_folder(framework, model, ranks, stored=True, **settings | same)
    split, whole = (forked(it, TRAIN_STEPS="3") for it in (folder, tiny_folder(framework, model, 1, zero=0, **same)))
    assert split.ended_well, split.log[-6000:]
    assert split.losses == pytest.approx(whole.losses, abs=2e-4)
    if "tp" not in settings:  # Adam hides a gradient's scale from the loss, but not from its moments
        copies = 1 if folder.estimate.layout.zero else ranks
        moments = sum(rank["squared_moments"] for rank in split.ranks) / copies
        assert moments == pytest.approx(whole.ranks[0]["squared_moments"], rel=1e-3)


@pytest.mark.parametrize(
    ("train", "software", "layout"),
    [
        pytest.param((1048576, 1), {"fused_loss": True}, {"cp": 8, "recompute": "full"}, id="trl's pull request 6845"),
        pytest.param((8192, 2), {}, {"tp": 2, "cp": 2}, id="axolotl's example with FSDP2, tp and cp"),
    ],
)
def test_layouts_that_users_have_run_launch(exported_folder, train, software, layout):
    job = {
        "model": "qwen3-8b",
        "cluster": {"gpu": "h100", "num_gpus": 8},
        "train": dict(zip(("seq_len", "global_batch_size"), train, strict=True)),
        "software": {"framework": "transformers"} | software,
        "layout": layout,
    }
    assert meshplan.estimate(job).launchable
    assert f"parallelism_config_cp_size: {layout['cp']}" in (exported_folder(job).path / "accelerate.yaml").read_text()
