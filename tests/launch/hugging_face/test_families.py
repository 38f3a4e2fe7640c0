"""The hybrids and the other recent families build and train from their folders."""

import json

import pytest

from meshplan.models.architecture.counts import parameter_counts

# The dense families that tp takes are in test_splitting.py.
ATTENDING = (
    "apertus",
    "olmo3",
    "exaone4",
    "mistral4",
    "minimax_m2",
    "hy_v3",
    "ernie4_5_moe",
    "mimo_v2_flash",
    "gemma4_text",
)
RECURRENT = (
    "qwen3_5_text",
    "qwen3_next",
    "qwen3_5_moe_text",
    "qwen4_exp_text",
    "kimi_linear",
    "nemotron_h",
    "granitemoehybrid",
)
SPARSE = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")


@pytest.mark.parametrize("model", [*RECURRENT, *SPARSE, *ATTENDING])
@pytest.mark.parametrize("framework", ["transformers", "deepspeed"])
def test_it_learns_with_all_its_weights_sharded(tiny_folder, forked, own_data, learns, framework, model):
    folder = tiny_folder(framework, model, 2, zero=3, recompute="full")
    learns(run := forked(folder, **own_data | {"TRAIN_STEPS": "2"}))
    assert run.ranks[0]["all_parameters"] == parameter_counts(folder.workload.model).total


def test_no_weight_or_buffer_of_any_family_is_left_empty(tiny_folder, forked, tiny_configs):
    folder = tiny_folder("transformers", "llama", 1)
    (folder.path / "configs.json").write_text(json.dumps(tiny_configs))
    run = forked(folder, "all_drawn.py")
    assert run.ended_well, run.log[-6000:]
