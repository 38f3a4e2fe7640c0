import re

import pytest

CASES = {
    "fsdp": ("llama-3.1-8b", 8, {"recompute": "full", "micro_batch_size": 4}, {}),
    "hsdp": ("llama-3.1-8b", 32, {"shard_size": 8}, {"compiled": True}),
    "zero 2": ("qwen3-4b", 16, {"zero": 2}, {"train": {"precision": "fp16"}}),
    "ddp": ("llama-3.2-1b", 4, {"zero": 0, "recompute": "full"}, {"train": {"precision": "fp32"}}),
}


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("accelerate", *job, **more) for name, (*job, more) in CASES.items()}


def test_accelerate_reads_back_the_plan(cases, probe):
    for name, found in probe("accelerate", {name: case.export.text for name, case in cases.items()}).items():
        workload, layout, _ = cases[name]
        fsdp = {
            "version": 2,
            "reshards": layout.zero == 3,
            "recomputes": layout.recompute == "full",
            "shard_size": layout.shard_size,
            "total_size": layout.dp,
        }
        assert found == {
            "unknown_keys": [],
            "processes": layout.num_gpus,
            "machines": max(layout.num_gpus // 8, 1),
            "precision": workload.train.precision.replace("fp32", "no"),
            "fsdp": fsdp if layout.zero else None,
        }, name


@pytest.mark.parametrize("name", CASES)
def test_the_file_names_the_batch_that_its_script_must_use(cases, name):
    _, layout, export = cases[name]
    size, steps = map(int, re.search(r"batch_size (\d+) --gradient_accumulation_steps (\d+)", export.text).groups())
    assert (size, size * steps * layout.dp) == (layout.micro_batch_size, 256)
    assert ("--gradient_checkpointing" in export.text) == (name == "ddp")
