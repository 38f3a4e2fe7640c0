import json

import pytest

CASES = {
    "zero 0": ("gpt2", 8, {"zero": 0}, {"train": {"precision": "fp32", "seq_len": 1024}}),
    "zero 2": ("llama-3.1-8b", 32, {"tp": 2, "micro_batch_size": 2}, {"dp_overlap": False}),
    "zero 3": ("llama-3.1-70b", 64, {"zero": 3, "recompute": "full"}, {"train": {"precision": "fp16"}}),
    "pipeline": ("llama-2-7b", 16, {"zero": 1, "pp": 4, "stage_layers": [6, 8, 8, 10], "recompute": "full"}, {}),
    "experts": ("mixtral-8x7b", 64, {"ep": 8}, {}),
}


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("deepspeed", *job, **more) for name, (*job, more) in CASES.items()}


def test_deepspeed_reads_back_the_plan(cases, probe):
    inputs = {name: {"text": case.export.text, "world": case.layout.num_gpus} for name, case in cases.items()}
    for name, found in probe("deepspeed", inputs).items():
        workload, layout, _ = cases[name]
        assert found == {
            "unread_keys": [],
            "layout": layout.model_dump(include={"dp", "tp", "pp", "ep", "zero", "micro_batch_size"}),
            "global_batch_size": 256,
            "precision": workload.train.precision,
            "dp_overlap": workload.software.dp_overlap,
        }, name


@pytest.mark.parametrize("name", CASES)
def test_the_batch_multiplies_out(cases, name):
    config, dp = json.loads(cases[name].export.text), cases[name].layout.dp
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * dp == 256


def test_what_only_the_script_can_do_is_said(cases):
    notes = " ".join(cases["pipeline"].export.notes)
    assert "[6, 8, 8, 10]" in notes
    assert "checkpoint every layer" in notes
