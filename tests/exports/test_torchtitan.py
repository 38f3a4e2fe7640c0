"""What a recipe says. tests/launch/test_torchtitan.py runs recipes under torchtitan."""

import ast
import re
import subprocess
import sys

import pytest

import meshplan
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.workloads import layout_of_job, workload_of
from meshplan.planner.exports.run import export_layout

BLACKWELL = {"gpu": "B200_180G_SXM"}
FIXED_EXPERTS = {"dispatcher": "hybridep", "routing": "capacity", "cuda_graphs": "full"}
CASES = {
    "fp4": ("deepseek-v3", 256, {"ep": 64}, BLACKWELL | FIXED_EXPERTS | {"train": {"precision": "fp4"}}),
    "compressed": ("deepseek-v4-flash", 64, {"ep": 64}, {"train": {"optimizer": "muon"}}),
    "deepep": ("qwen3-30b-a3b", 16, {"ep": 8, "tp": 2}, {"dispatcher": "deepep"}),
    "muon": ("qwen3.5-35b-a3b", 16, {"ep": 8, "cp": 2}, {"train": {"optimizer": "muon"}, "compiled": True}),
    "lora": ("llama-2-7b", 8, {"cp": 2}, {"train": {"lora": {"rank": 8}, "optimizer": "muon"}, "cp_kind": "a2a"}),
    "offload": ("llama-2-7b", 8, {"offload": {"optimizer": True, "weights": True}}, {}),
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
    "deepseek-v3.2": "sparse attention with an indexer",
    "gemma-4-26b-a4b": "experts with norms of their own",
    "glm-5": "sparse attention with an indexer",
    "granite-4.0-h-tiny": "scaled residual branches",
    "kimi-linear-48b-a3b": "Kimi-Linear's delta attention",
    "minimax-m2.5": "RoPE on part of a head",
    "nemotron-3-nano-30b-a3b": "Mamba-2",
    "nemotron-3-super-120b-a12b": "latent experts",
    "nemotron-h-56b": "only a mixer or only a feed-forward",
    "olmo-3-7b": "another RoPE in the layers with a window",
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
    ({"model_type": "apertus"}, "xielu"),
    ({"model_type": "ministral3"}, "queries scaled by their position"),
    ({"model_type": "mimo_v2_flash"}, "values of another width"),
    ({"model_type": "qwen3_next", "linear_key_head_dim": 32}, "both 64 or both 128"),
    (LLAMA | {"model_type": "granite", "logits_scaling": 4.0}, "scaled logits"),
    (LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "linear RoPE scaling"),
    (LLAMA | {"attention_dropout": 0.1}, "dropout"),
    (LLAMA | {"mlp_bias": True}, "MLP biases"),
    (MIXTRAL | {"router_jitter_noise": 0.1}, "router jitter"),
    (LLAMA | GROUPED | {"model_type": "deepseek_v2", "moe_intermediate_size": 64}, "ranked by their best expert"),
]

LORA = {"rank": 8}
FP8, FP4 = {"train": {"precision": "fp8"}}, {"train": {"precision": "fp4"}}
DENSE, SPARSE, COMPRESSED = "llama-3.1-8b", "qwen3-30b-a3b", "deepseek-v4-flash"
# The one launch rule that each breaks, its model, its layout and its other settings.
REFUSED_SETTINGS = [
    ("state_dtype_exists", DENSE, {}, {"train": {"optimizer_state_dtype": "int8"}}),
    ("state_follows_weights", DENSE, {}, {"train": {"master_weights": False}}),
    ("muon_state_follows_weights", DENSE, {}, {"train": {"optimizer": "muon", "optimizer_state_dtype": "bf16"}}),
    ("muon_stays_on_gpu", DENSE, {"offload": {"optimizer": 1, "weights": 1}}, {"train": {"optimizer": "muon"}}),
    ("offloads_all_or_nothing", DENSE, {"offload": {"optimizer": 1}}, {}),
    ("offloads_all_or_nothing", DENSE, {"offload": {"optimizer": 0.5, "weights": 0.5}}, {}),
    ("no_activation_offload", DENSE, {"offload": {"activations": 0.5}}, {}),
    ("no_recompute_modules", DENSE, {"recompute": "selective", "recompute_modules": "mlp"}, {}),
    ("no_loss_kernel", DENSE, {}, {"loss_kernel": "te"}),
    ("fp8_needs_blackwell", DENSE, {}, FP8),
    ("fp4_needs_blackwell", DENSE, {}, FP4 | {"gpu": "mi355x"}),
    ("fp8_recipe_exists", DENSE, {}, BLACKWELL | FP8 | {"fp8_recipe": "blockwise"}),
    ("quantized_widths_are_whole", "gpt-oss-20b", {}, BLACKWELL | FP4),
    ("quantized_tokens_are_whole", DENSE, {}, BLACKWELL | {"train": {"precision": "fp4", "seq_len": 4000}}),
    ("quantized_heads_are_whole", LLAMA | {"head_dim": 80}, {}, BLACKWELL | FP8),
    ("tp_overlap_needs_plain_matmuls", DENSE, {"tp": 2}, BLACKWELL | FP8 | {"tp_overlap": True}),
    ("tp_overlap_needs_plain_matmuls", DENSE, {"tp": 2}, {"train": {"lora": LORA}, "tp_overlap": True}),
    ("lora_base_dtype_exists", DENSE, {}, {"train": {"lora": LORA | {"base_dtype": "nf4"}}}),
    ("lora_base_matches_precision", DENSE, {}, {"train": {"lora": LORA, "precision": "fp32"}}),
    ("lora_takes_whole_matrices", DENSE, {}, {"train": {"lora": LORA | {"targets": ["q_proj", "v_proj"]}}}),
    ("lora_takes_whole_matrices", "mixtral-8x7b", {}, {"train": {"lora": LORA | {"targets": "w1"}}}),
    ("lora_needs_split_matrices", "qwen3.5-27b", {}, {"train": {"lora": LORA}}),
    ("optimizer_needs_adapters", DENSE, {"pp": 2}, {"train": {"lora": LORA | {"targets": "lm_head"}}}),
    ("no_cp", COMPRESSED, {"cp": 2}, {}),
    ("compressed_attention_is_plain", COMPRESSED, {}, BLACKWELL | FP8),
    ("predictions_need_whole_loss", COMPRESSED, {}, {"fused_loss": True}),
    ("cp_kind_exists", DENSE, {"cp": 2}, {"cp_kind": "ring"}),
    ("dispatcher_exists", SPARSE, {"ep": 8}, {"dispatcher": "allgather"}),
    ("dispatcher_runs", SPARSE, {"ep": 8}, {"dispatcher": "deepep", "gpu": "a100"}),
    ("dispatcher_pads_experts", SPARSE, {"ep": 8}, BLACKWELL | FP8 | {"dispatcher": "deepep"}),
    ("cuda_graphs_exist", DENSE, {}, {"cuda_graphs": "partial"}),
    ("cuda_graphs_exist", DENSE, {}, {"cuda_graphs": "full", "gpu": "mi300x"}),
    ("graphs_keep_state_on_gpu", DENSE, {"offload": {"optimizer": 1, "weights": 1}}, {"cuda_graphs": "full"}),
    ("full_graph_needs_fixed_experts", SPARSE, {"ep": 8}, {"cuda_graphs": "full"}),
]


def planned(model, layout, settings):
    software = {"framework": "torchtitan", **settings}
    cluster = {"gpu": software.pop("gpu", "h100"), "num_gpus": 8}
    train = {"seq_len": 4096, "global_batch_size": 256} | software.pop("train", {})
    return meshplan.load_job(
        {"model": model, "cluster": cluster, "train": train, "software": software, "layout": layout}
    )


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
    fp8 = BLACKWELL | FP8
    names = [model.name for model in builtin_models() if model.name not in (*UNBUILDABLE_BUILTINS, COMPRESSED)]
    for number, case in enumerate([*cases.values(), *(exported("torchtitan", name, 8, {}, **fp8) for name in names)]):
        (tmp_path / f"recipe_{number}.py").write_text(case.export.text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("model", "feature"), UNBUILDABLE)
def test_what_torchtitan_cannot_build_is_refused_by_name(exported, model, feature):
    with pytest.raises(InputError, match=feature):
        exported("torchtitan", model, 8, {})


def test_a_family_that_was_read_from_transformers_is_refused(exported):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    with pytest.raises(InputError, match="read from transformers' modules"):
        exported("torchtitan", {"model_type": "exaone4", "num_hidden_layers": 4}, 8, {})


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gpt2", "gemma-3-27b", "llama-4-scout", "pythia-6.9b"])
def test_a_plan_stored_without_numerics_exports_and_says_if_it_is_another_model(name):
    job = planned(name, {}, {"train": {"seq_len": 1024}})
    job = job.model_copy(update={"model": job.model.model_copy(update={"numerics": None})})
    workload = workload_of(job)
    export = export_layout(workload, layout_of_job(workload, job), "torchtitan", stored=True)
    ast.parse(export.text)
    assert "family's defaults" in " ".join(export.notes)
    for told in (" ".join(export.notes), export.text):
        assert ("TRAINS ANOTHER MODEL" in told) == (name in UNBUILDABLE_BUILTINS)


@pytest.mark.parametrize(("rule", "model", "layout", "settings"), REFUSED_SETTINGS)
def test_a_setting_that_torchtitan_lacks_is_refused_by_name(rule, model, layout, settings):
    job = planned(model, layout, settings)
    workload = workload_of(job)
    warnings = estimate_layout(workload, layout_of_job(workload, job)).warnings
    assert [warning.partition(":")[0] for warning in warnings if re.match(r"\w+:", warning)] == [rule]


def test_the_settings_that_only_a_gpu_shows_are_in_the_recipe(cases):
    def stated(case, function):
        return {name: ast.unparse(value) for name, value in literals(cases[case].export.text, function).items()}

    assert stated("offload", "TrainingConfig")["enable_cpu_offload"] == "True"
    assert [stated(case, "TrainingConfig")["disable_cuda_graphs"] for case in ("fp4", "deepep")] == ["False", "True"]
    assert "NVFP4GroupedLinearConverter" in cases["fp4"].export.text
    assert stated("deepep", "transform.TokenDispatcherTransform") == {
        "dispatcher": "token_dispatcher.DeepEPTokenDispatcher",
        "num_max_tokens_per_rank": str(4096 // 2),
    }
    # The worst case sends a rank 4096 tokens from each of 64 ranks for each of its 4 experts. Its share is 4096 * 8.
    factor = stated("fp4", "transform.TokenDispatcherTransform")["kwargs"]
    assert ast.literal_eval(factor) == {"non_blocking_capacity_factor": 8 / (64 * 4)}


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
