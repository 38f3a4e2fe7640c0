"""What a recipe says. tests/launch/test_torchtitan.py runs recipes under torchtitan."""

import ast
import subprocess
import sys

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models
from meshplan.models.estimates.estimate import estimate_layout

CASES = {
    "hsdp": ("qwen2.5-7b", 64, {"tp": 2, "cp": 2, "shard_size": 8, "recompute": "selective"}, {"tp_overlap": True}),
    "ddp": ("qwen3-0.6b", 8, {"zero": 0}, {"train": {"precision": "fp32"}}),
    "uneven": ("llama-2-7b", 16, {"pp": 4, "stage_layers": [6, 8, 8, 10], "zero": 2}, {"fused_loss": True}),
    "mtp": ("deepseek-v3", 256, {"ep": 64, "cp": 2}, {"fused_loss": True}),
    "ampere": ("deepseek-v2-lite", 8, {}, {"gpu": "a100", "compiled": True}),
    "sinks": ("gpt-oss-20b", 16, {"ep": 8, "cp": 2}, {}),
}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
MIXTRAL = LLAMA | {"model_type": "mixtral"}
GROUPED = {"n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy", "num_experts_per_tok": 6}
UNBUILDABLE_BUILTINS = {
    "gemma-2-2b": "soft-capped logits",
    "gemma-3-27b": "norms after attention and the MLP",
    "glm-4.5-air": "RoPE on part of a head",
    "gpt2": "learned positions",
    "llama-4-scout": "chunked attention",
    "nemotron-4-340b": "relu2",
    "olmoe-1b-7b": "a query and key norm across all heads",
    "pythia-6.9b": "attention and the MLP in parallel",
}
UNBUILDABLE = [
    *UNBUILDABLE_BUILTINS.items(),
    ({"model_type": "mpt"}, "ALiBi"),
    (LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "linear RoPE scaling"),
    (LLAMA | {"attention_dropout": 0.1}, "dropout"),
    (LLAMA | {"mlp_bias": True}, "MLP biases"),
    (MIXTRAL | {"router_jitter_noise": 0.1}, "router jitter"),
    (LLAMA | GROUPED | {"model_type": "deepseek_v2", "moe_intermediate_size": 64}, "ranked by their best expert"),
]


@pytest.fixture(scope="module")
def cases(exported):
    return {name: exported("torchtitan", *job, **more) for name, (*job, more) in CASES.items()}


def literals(text, *functions):
    calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    chosen = [call for call in calls if ast.unparse(call.func) in functions]
    return {keyword.arg: keyword.value for call in chosen for keyword in call.keywords}


def test_the_degrees_and_batch_are_plain_literals(cases):
    found = literals(cases["uneven"].export.text, "ParallelismConfig", "TrainingConfig")
    values = {name: ast.literal_eval(value) for name, value in found.items()}
    assert (values["data_parallel_shard_degree"], values["pipeline_parallel_degree"]) == (4, 4)
    assert (values["num_tokens_per_train_step"], values["num_pp_microbatches"]) == (256 * 4096, 64)
    assert [len(part) for part in values["pipeline_parallel_module_fqns_per_model_part"]] == [1 + 6, 8, 8, 10 + 2]


def test_a_built_in_model_has_its_published_numerics(cases):
    text = cases["mtp"].export.text
    found = literals(text, "common.ComplexRoPE.Config", "deepseek.make_deepseek_v3_router_config")
    expected = {"theta": "10000.0", "rope_factor": "40.0", "route_scale": "2.5", "route_norm": "True"}
    assert {name: ast.unparse(found[name]) for name in expected} == expected
    assert "NORM_EPS = 1e-06" in text
    assert "Sigmoid" in ast.unparse(found["score_func"])


def test_no_recipe_has_an_undefined_or_unused_name(cases, exported, tmp_path):
    pytest.importorskip("ruff")
    fp8 = {"gpu": "B200_180G_SXM", "train": {"precision": "fp8"}}
    names = [model.name for model in builtin_models() if model.name not in UNBUILDABLE_BUILTINS]
    for number, case in enumerate([*cases.values(), *(exported("torchtitan", name, 8, {}, **fp8) for name in names)]):
        (tmp_path / f"recipe_{number}.py").write_text(case.export.text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("model", "feature"), UNBUILDABLE)
def test_what_torchtitan_cannot_build_is_refused_by_name(exported, model, feature):
    with pytest.raises(InputError, match=feature):
        exported("torchtitan", model, 8, {})


def test_the_notes_name_the_torch_and_the_attention_kernels_to_install(cases):
    notes = " ".join(cases["uneven"].export.notes)
    assert "torch 2.15" in notes
    assert "FlashAttention 3" in notes


def test_the_estimate_holds_an_eighth_of_the_logits_where_the_recipe_chunks_them(exported):
    peaks_gib = {}
    for chunked in (False, True):
        layout = {"micro_batch_size": 8, "recompute": "full"}
        case = exported("torchtitan", "qwen3-0.6b", 8, layout, fused_loss=chunked, compiled=True)
        assert ("ChunkedLossWrapper" in case.export.text) == chunked
        peaks_gib[chunked] = estimate_layout(case.workload, case.layout).stages[0].peak_allocated_gib
    logits_gib = 2 * 8 * 4096 * 151936 / 2**30
    # Whole, the gradient overwrites the logits. A chunk has both.
    assert peaks_gib[False] - peaks_gib[True] == pytest.approx(logits_gib * (1 - 2 / 8), rel=0.05)
