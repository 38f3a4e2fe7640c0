"""tests/launch/hugging_face trains with these files. Here is what no run on a CPU shows."""

import json

import pytest

from meshplan import InputError
from meshplan.planner.exports.run import export_layout, launch_folder

CASES = {
    "zero 0": ("gpt2", 8, {"zero": 0}, {"train": {"precision": "fp32", "seq_len": 1024}}),
    "zero 2": ("llama-3.1-8b", 32, {"tp": 2, "micro_batch_size": 2}, {"dp_overlap": False}),
    "zero 3": ("llama-3.1-70b", 64, {"zero": 3, "recompute": "full"}, {"train": {"precision": "fp16"}}),
    "experts": ("mixtral-8x7b", 64, {"ep": 8}, {}),
}


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("deepspeed", *job, **more) for name, (*job, more) in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_config_states_the_batch_precision_and_overlap(cases, name):
    workload, layout, export = cases[name]
    config = json.loads(export.text)
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * layout.dp == 256
    assert [it for it in ("bf16", "fp16") if config[it]["enabled"]] == list({workload.train.precision} - {"fp32"})
    assert config["zero_optimization"]["overlap_comm"] == workload.stack.dp_overlap


def test_a_stored_pipeline_is_exported_with_its_rule_and_its_split(cases):
    workload, layout, _ = cases["zero 0"]
    layout = layout.model_copy(update={"dp": 4, "shard_size": 4, "pp": 2, "stage_layers": (5, 7)})
    export = export_layout(workload, layout.model_copy(update={"recompute_layers": (0, 0)}), "deepspeed", stored=True)
    assert json.loads(export.text)["pipeline"]["stages"] == 2
    assert "no_pipeline" in export.notes[0] and "[5, 7]" in " ".join(export.notes)


def test_a_model_that_transformers_cannot_train_gets_settings_but_no_folder(exported):
    workload, layout, export = exported("deepspeed", "gpt2", 8, {}, train={"seq_len": 2048})
    assert any("no launch folder" in note and "1024 positions" in note for note in export.notes)
    with pytest.raises(InputError, match="1024 positions"):
        launch_folder(workload, layout, "deepspeed")
