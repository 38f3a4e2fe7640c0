"""What a Megatron layout is priced with: only the features that it can have."""

import pytest

from meshplan import load_job
from meshplan.models.base.values import GIB
from meshplan.models.costs.calls import job_kernels
from meshplan.models.hardware.kernels import Collective
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.workload import features_of

LONG = {"seq_len": 131072, "recompute": "full"}


@pytest.fixture
def planned(job_of):
    def plan(*arguments, **options):
        job = job_of(*arguments, **options)
        workload = workload_of(job)
        return workload, layout_of_job(workload, job)

    return plan


def test_the_native_loss_peaks_as_in_a_public_log(estimate_of):
    """elena-lyulina/Megatron-LM-Attention-Benchmark, attn_bench/logs/2340717.out: 43,481 MiB at most."""
    run = {"gpu": "H200", "seq_len": 8192, "batch": 336, "tp": 2, "micro_batch_size": 4}
    native, te = (estimate_of("llama-3.2-1b", 56, software=each, **run) for each in ({}, {"loss_kernel": "te"}))
    assert native.peak_allocated_gib == pytest.approx(43481 / 1024, rel=0.02)
    assert te.peak_allocated_gib < 0.7 * native.peak_allocated_gib
    assert te.step_time_s < native.step_time_s


@pytest.mark.parametrize(("framework", "default"), [("megatron", "native"), ("generic", "te")])
def test_the_default_loss_kernel(estimate_of, framework, default):
    unset, stated = ({"framework": framework, "loss_kernel": kernel} for kernel in (None, default))
    assert estimate_of("llama-3.2-1b", 8, software=unset) == estimate_of("llama-3.2-1b", 8, software=stated)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("qwen3-30b-a3b", {"ep": 16}, "deepep"),
        ("qwen3-30b-a3b", {"ep": 16, "precision": "fp8"}, "deepep"),
        ("qwen3-30b-a3b", {"ep": 16, "precision": "fp16"}, "alltoall"),
        ("qwen3-30b-a3b", {"ep": 16, "gpu": "GB200"}, "hybridep"),
        ("qwen3-30b-a3b", {"ep": 8, "gpu": "A100"}, "deepep"),
        ("qwen3-30b-a3b", {"ep": 16, "gpu": "A100"}, "alltoall"),
        ("qwen3-30b-a3b", {"ep": 8, "tp": 2, "etp": 2, "gpu": "A100"}, "alltoall"),
        ("qwen3-30b-a3b", {"ep": 16, "software": {"year": 2024}}, "alltoall"),
        ("qwen1.5-moe-a2.7b", {"ep": 6}, "alltoall"),
        ("deepseek-v3", {"ep": 256}, "alltoall"),
    ],
)
def test_deepep_is_priced_only_where_it_runs(planned, model, options, expected):
    workload, layout = planned(model, 768, batch=768, **options)
    assert features_of(workload, layout).dispatcher == expected
    exchanges = {kernel for kernel in job_kernels(workload, layout) if getattr(kernel, "op", "") == "all_to_all"}
    if layout.ep > workload.gpu.gpus_per_node:  # DeepEP's goes in two hops, neither of all the ranks
        assert any(exchange.ranks == layout.ep for exchange in exchanges) == (expected == "alltoall")


@pytest.mark.parametrize(
    ("setting", "model", "options", "helps"),
    [
        ("tp_overlap", "llama-3.1-8b", {"tp": 4}, True),
        ("tp_overlap", "deepseek-v3", {"tp": 4, "ep": 8}, False),
        ("ep_overlap", "deepseek-v3", {"ep": 16}, True),  # with multi-token prediction, and no pipeline
        ("ep_overlap", "deepseek-v3", {"ep": 16, "recompute": "full"}, True),
        ("ep_overlap", "deepseek-v3", {"ep": 8, "pp": 2}, False),
        ("ep_overlap", "mixtral-8x7b", {"ep": 8, "precision": "fp32"}, False),
        ("ep_overlap", "mixtral-8x7b", {"tp": 2, "etp": 2}, False),
    ],
)
def test_an_overlap_helps_only_where_megatron_has_it(estimate_of, setting, model, options, helps):
    off_s, on_s = (estimate_of(model, 16, software={setting: on}, **options).step_time_s for on in (False, True))
    assert on_s < off_s if helps else on_s == off_s


@pytest.mark.parametrize(("options", "graphed"), [({}, True), ({"zero": 3}, False), ({"recompute_layers": [1]}, False)])
def test_cuda_graphs_are_priced_only_where_they_are_captured(estimate_of, monkeypatch, options, graphed):
    with_graphs_s = estimate_of("qwen3-30b-a3b", 8, ep=8, **options).step_time_s
    monkeypatch.setattr("meshplan.models.frameworks.transformer_engine.GRAPHED_MOE_YEAR", 2100)
    # A later year is no older or newer to the constants, and shares no remembered prices with the first estimate.
    without_s = estimate_of("qwen3-30b-a3b", 8, ep=8, software={"year": 2027}, **options).step_time_s
    assert with_graphs_s < without_s if graphed else with_graphs_s == without_s


@pytest.mark.parametrize(
    ("model", "layout", "collectives"),
    [
        ("llama-3.1-8b", {"tp": 8, "cp": 4}, {"send_recv"}),
        ("gemma-3-27b", {"tp": 4, "cp": 4}, {"send_recv", "all_to_all"}),
        ("gemma-3-27b", {"tp": 8, "cp": 4}, {"send_recv", "all_gather", "reduce_scatter"}),
        ("gpt-oss-20b", {"tp": 2, "cp": 4}, {"all_to_all"}),
    ],
)
def test_windows_and_sinks_leave_the_ring(planned, model, layout, collectives):
    workload, layout = planned(model, 64, zero=0, **layout, **LONG)
    tokens_bytes = 2 * workload.model.hidden_size * LONG["seq_len"] // layout.cp  # what tp's collectives move
    kernels = [kernel for kernel in job_kernels(workload, layout) if isinstance(kernel, Collective)]
    assert {kernel.op for kernel in kernels if kernel[1] != tokens_bytes} - {"all_reduce"} == collectives


def test_gathered_keys_take_memory(estimate_of):
    """On a stage with neither the embedding nor the loss, and with so much cp that the keys outweigh the MLP."""
    ring, gathered = (
        estimate_of("gemma-3-27b", 768, tp=8, cp=32, pp=3, software={"framework": name}, **LONG).stages[1]
        for name in ("generic", "megatron")
    )
    keys_gib = 2 * 2 * 2 * 128 * LONG["seq_len"] / GIB  # keys and values of two heads, in bf16
    assert 2 * keys_gib < gathered.peak_allocated_gib - ring.peak_allocated_gib <= 3 * keys_gib


@pytest.mark.parametrize(
    ("model", "gpu", "kernel"),
    [
        ("deepseek-v3", "A100", "flash2"),
        ("deepseek-v3", "H100", "vendor"),
        ("deepseek-v3", "B200", "vendor"),
        ("gemma-2-2b", "H100", "vendor"),
        ("gemma-2-2b", "B200", "flash2"),
        ("gpt-oss-20b", "A100", "vendor"),
    ],
)
def test_cudnn_is_priced_only_for_heads_that_it_has(planned, model, gpu, kernel):
    assert planned(model, 8, gpu=gpu)[0].stack.style.attention_kernel == kernel


def test_fp32_attention_is_unfused_and_so_has_no_cp(estimate_of):
    flash, unfused = (
        estimate_of("llama-3.2-1b", 8, precision="fp32", software={"attention": kernel}, cp=2)
        for kernel in ("flash", "unfused")
    )
    assert flash == unfused
    assert flash.warnings[0].startswith("cp_needs_fused_attention")


MOE = {"model": "qwen3-30b-a3b", "layout.ep": 16}
FP8 = {"train.precision": "fp8"}
# What Megatron, Transformer Engine or DeepEP refuse only on a GPU, or have no flag for. tests/launch has the others.
REFUSED = [
    ("fp8_recipe_runs_on_gpu", FP8 | {"software.fp8_recipe": "mxfp8"}, {"cluster.gpu": "B200"}),
    (
        "fp8_recipe_runs_on_gpu",
        FP8 | {"software.fp8_recipe": "blockwise", "cluster.gpu": "L40S"},
        {"cluster.gpu": "H100"},
    ),
    ("fp4_needs_blackwell", {"train.precision": "fp4", "cluster.gpu": "MI355X"}, {"cluster.gpu": "B200"}),
    ("gradient_dtype_exists", {"train.gradient_dtype": "bf16", "train.precision": "fp16"}, FP8),
    ("narrow_state_needs_zero", {"train.optimizer_state_dtype": "bf16", "layout.zero": 0}, {"layout.zero": 1}),
    ("master_weights_are_kept", {"train.master_weights": False}, {"layout.zero": 3}),
    ("muon_shards_by_matrix", {"train.optimizer": "muon", "layout.shard_size": 8}, {"layout.shard_size": 32}),
    ("weight_offload_exists", {"layout.offload": {"weights": True}}, {"layout.offload": {"optimizer": True}}),
    ("lora_base_dtype_exists", {"train.lora": {"rank": 8, "base_dtype": "nf4"}}, {"train.lora": {"rank": 8}}),
    ("one_flush_a_step", {"layout.pp": 2, "layout.pipeline_micro_batches": 2}, {"layout.pipeline_micro_batches": 4}),
    ("dispatcher_runs", MOE | {"software.dispatcher": "deepep", "cluster.gpu": "A100"}, {"layout.ep": 8}),
    ("dispatcher_runs", MOE | {"software.dispatcher": "hybridep", "train.precision": "fp16"}, FP8),
    (
        "dispatcher_runs",
        MOE | {"software.dispatcher": "deepep", "cluster.gpu": "L40S"},
        {"model": "qwen3-8b", "layout.ep": 1},
    ),
    ("full_graph_needs_fixed_experts", MOE | {"software.cuda_graphs": "full", "layout.ep": 1}, MOE),
    (
        "full_graph_needs_fixed_shapes",
        {"software.cuda_graphs": "full", "train.mean_document_len": 512},
        {"train.mean_document_len": 4096},
    ),
    (
        "graphs_have_a_module",
        MOE
        | {"software.cuda_graphs": "partial", "train.mean_document_len": 512}
        | {"layout.recompute": "selective", "layout.recompute_modules": ["moe"]},
        {"layout.recompute": "none"},
    ),
]


def estimate_with(keys):
    job = {"model": "llama-3.1-8b", "cluster": {"gpu": "H100", "num_gpus": 32}}
    job["train"] = {"seq_len": 4096, "global_batch_size": 64}
    for path, value in keys.items():
        section, _, key = path.rpartition(".")
        (job.setdefault(section, {}) if section else job)[key] = value
    return estimate_job(load_job(job))


@pytest.mark.parametrize(("rule", "keys", "mended"), REFUSED)
def test_a_stated_setting_is_priced_and_refused_by_name(rule, keys, mended):
    refused = estimate_with(keys)
    assert refused.step_time_s > 0 and not refused.launchable
    assert any(warning.startswith(f"{rule}:") for warning in refused.warnings)
    assert estimate_with(keys | mended).launchable
    assert estimate_with(keys | {"software.framework": "generic"}).launchable


def test_a_stated_dispatcher_stands_where_the_presets_gives_way(planned):
    preset, stated = (
        features_of(*planned("qwen3-30b-a3b", 16, ep=16, gpu="A100", software=software)).dispatcher
        for software in ({}, {"dispatcher": "deepep"})
    )
    assert (preset, stated) == ("alltoall", "deepep")
