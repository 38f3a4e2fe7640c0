import ast
import subprocess
import sys

import pytest

from meshplan.models.catalogue import builtin_models
from meshplan.models.graph.totals import parameter_counts
from meshplan.models.layout import Layout

CASES = {
    "fsdp": ("llama-3.2-1b", 8, {"micro_batch_size": 2}, {}),
    "hsdp": ("qwen2.5-7b", 64, {"tp": 2, "cp": 2, "shard_size": 8, "recompute": "selective"}, {"tp_overlap": True}),
    "ddp": ("qwen3-0.6b", 8, {"zero": 0}, {"train": {"precision": "fp32"}}),
    "uneven": ("llama-2-7b", 16, {"pp": 4, "stage_layers": [6, 8, 8, 10], "zero": 2}, {"fused_loss": True}),
    "interleaved": ("llama-3.1-8b", 32, {"tp": 2, "pp": 2, "vpp": 4, "recompute": "full"}, {"compiled": True}),
    "zbv": ("mixtral-8x7b", 32, {"pp": 4, "ep": 8, "schedule": "zbv"}, {}),
    "dualpipev": ("deepseek-v2-lite", 32, {"pp": 2, "ep": 8, "tp": 2, "schedule": "dualpipev"}, {}),
    "mtp": ("deepseek-v3", 256, {"ep": 64, "cp": 2}, {"fused_loss": True}),
    "moe": ("qwen3-30b-a3b", 16, {"tp": 2, "ep": 8, "sequence_parallel": False}, {}),
    "sinks": ("gpt-oss-20b", 16, {"ep": 8, "cp": 2}, {}),
}
SCHEDULES = {"1F1B": "1f1b", "Interleaved1F1B": "interleaved", "ZBVZeroBubble": "zbv", "DualPipeV": "dualpipev"}
RECOMPUTE = {"NoneType": "none", "DefaultActivationRematConfig": "selective", "FullActivationRematConfig": "full"}


def layout_of(found):
    degrees, layers = dict(found["degrees"]), found["stage_layers"]
    replicate, shard = degrees.pop("dp_replicate"), degrees.pop("dp_shard")
    return Layout(
        **degrees,
        dp=replicate * shard,
        etp=1,
        vpp=len(layers) // degrees["pp"],
        zero=0 if shard == 1 else 2 if found["reshard"] == "never" else 3,
        shard_size=(replicate if shard == 1 else shard) * degrees["cp"],
        micro_batch_size=found["micro_batch_tokens"] // found["seq_len"],
        recompute=RECOMPUTE[found["remat"]],
        recompute_layers=[0] * degrees["pp"],
        sequence_parallel=found["sequence_parallel"],
        schedule=SCHEDULES[found["schedule"]],
        stage_layers=layers,
    )


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("torchtitan", *job, **more) for name, (*job, more) in CASES.items()}


def test_torchtitan_reads_back_the_plan_and_builds_its_model(cases, probe):
    inputs = {name: {"text": case.export.text, "world": case.layout.num_gpus} for name, case in cases.items()}
    for name, found in probe("torchtitan", inputs).items():
        workload, layout, _ = cases[name]
        counts = parameter_counts(workload.model)
        assert layout_of(found) == layout, name
        assert found["parameters"] == counts.total + counts.mtp, name
        assert found["step_tokens"] == 256 * 4096, name
        assert ("AsyncRowParallelLinear" in found["modules"]) == workload.software.tp_overlap, name
        if layout.pp > 1:
            assert found["pipeline_micro_batches"] * layout.dp * layout.micro_batch_size == 256, name


def test_the_degrees_and_batch_are_plain_literals(cases):
    calls = [node for node in ast.walk(ast.parse(cases["uneven"].export.text)) if isinstance(node, ast.Call)]
    configs = [call for call in calls if getattr(call.func, "id", "") in ("ParallelismConfig", "TrainingConfig")]
    values = {keyword.arg: ast.literal_eval(keyword.value) for call in configs for keyword in call.keywords}
    assert (values["data_parallel_shard_degree"], values["pipeline_parallel_degree"]) == (4, 4)
    assert (values["num_tokens_per_train_step"], values["num_pp_microbatches"]) == (256 * 4096, 64)
    assert [len(part) for part in values["pipeline_parallel_module_fqns_per_model_part"]] == [1 + 6, 8, 8, 10 + 2]


def test_no_recipe_has_an_undefined_or_unused_name(cases, exported, tmp_path):
    pytest.importorskip("ruff")
    fp8 = {"gpu": "B200_180G_SXM", "train": {"precision": "fp8"}}
    others = [exported("torchtitan", model.name, 8, {}, **fp8) for model in builtin_models()]
    for number, case in enumerate([*cases.values(), *others]):
        (tmp_path / f"recipe_{number}.py").write_text(case.export.text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_what_torchtitan_cannot_build_is_said_in_the_recipe(exported):
    assert "learned positions" in exported("torchtitan", "gpt2", 8, {}).export.text
