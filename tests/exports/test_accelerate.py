"""tests/launch/hugging_face trains with these files. Here is what no run on a CPU shows."""

import re

import pytest
import yaml

CASES = {
    "fsdp": ("llama-3.1-8b", 8, {"recompute": "full", "micro_batch_size": 4}, {}),
    "hsdp": ("llama-3.1-8b", 32, {"shard_size": 8}, {"compiled": True}),
    "zero 2": ("qwen3-4b", 16, {"zero": 2}, {"train": {"precision": "fp16"}}),
    "ddp": ("llama-3.2-1b", 4, {"zero": 0, "recompute": "full"}, {"train": {"precision": "fp32"}}),
}


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("accelerate", *job, **more) for name, (*job, more) in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_file_alone_states_the_plan(cases, name):
    workload, layout, export = cases[name]
    config = yaml.safe_load(export.text)
    assert (config["num_processes"], config["num_machines"]) == (layout.num_gpus, max(layout.num_gpus // 8, 1))
    assert config["mixed_precision"] == workload.train.precision.replace("fp32", "no")
    assert config["distributed_type"] == ("FSDP" if layout.zero else "MULTI_GPU")
    if layout.zero:
        assert config["fsdp_config"]["fsdp_reshard_after_forward"] == (layout.zero == 3)
        assert config["fsdp_config"]["fsdp_activation_checkpointing"] == (layout.recompute == "full")
        assert config["parallelism_config"]["parallelism_config_dp_shard_size"] == layout.shard_size


@pytest.mark.parametrize("name", CASES)
def test_the_file_names_the_batch_that_its_script_must_use(cases, name):
    _, layout, export = cases[name]
    size, steps = map(int, re.search(r"batch_size (\d+) --gradient_accumulation_steps (\d+)", export.text).groups())
    assert (size, size * steps * layout.dp) == (layout.micro_batch_size, 256)
    assert ("--gradient_checkpointing" in export.text) == (name == "ddp")


def test_fp8_turns_off_the_loading_that_accelerate_refuses_with_it(exported):
    config = yaml.safe_load(exported("accelerate", "llama-3.1-8b", 8, {}, train={"precision": "fp8"}).export.text)
    assert config["fp8_config"] == {"backend": "AO"} and not config["fsdp_config"]["fsdp_cpu_ram_efficient_loading"]


@pytest.mark.parametrize(
    ("model", "compiled", "attention"),
    [("gemma-2-2b", False, "flex_attention"), ("gpt-oss-20b", True, "flex_attention"), ("gpt-oss-20b", False, "eager")],
)
def test_a_model_that_sdpa_cannot_run_gets_another_attention(exported, model, compiled, attention):
    assert f'attn_implementation="{attention}"' in exported("accelerate", model, 8, {}, compiled=compiled).export.text
