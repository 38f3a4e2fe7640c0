"""The bytes of optimizers, dtypes, LoRA and offload, against closed forms, real libraries and measured runs."""

import pytest

from meshplan.models.base.values import GIB
from meshplan.models.estimates.reliability import checkpoint_bytes
from meshplan.models.frameworks.state import NF4_BYTES
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of

LLAMA_8B = 8_030_261_248
MATRICES = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
OTHERS = LLAMA_8B - MATRICES
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "tie_word_embeddings": False,
}


def job(framework, gpus=8, *, model="llama-3.1-8b", cluster=None, software=None, train=None, **layout):
    return load_job(
        {
            "model": model,
            "cluster": {"gpu": "H100", "num_gpus": gpus, **(cluster or {})},
            "train": {"seq_len": 4096, "global_batch_size": 2 * gpus, **(train or {})},
            "software": {"framework": framework, **(software or {})},
            "layout": layout,
        }
    )


def estimate(*arguments, **options):
    return estimate_job(job(*arguments, **options))


def held(result, part):
    return result.stages[0].memory_gib[part] * GIB


@pytest.mark.parametrize(
    ("framework", "train", "weights", "gradients", "optimizer"),
    [
        ("megatron", {}, 2, 4, 12 / 8),
        ("megatron", {"gradient_dtype": "bf16"}, 2, 2, 12 / 8),
        ("megatron", {"optimizer_state_dtype": "bf16"}, 2, 4, (2 + 4) / 8),  # the master's 16-bit remainder
        ("megatron", {"master_weights": False}, 2, 4, 8 / 8),
        ("deepspeed", {"optimizer_state_dtype": "int8"}, 2, 2 / 8, (4 + 2 + 8 / 256) / 8),
        ("torchtitan", {"optimizer_state_dtype": "bf16"}, 0, 4 / 8, 8 / 8),
        ("torchtitan", {"optimizer_state_dtype": "bf16", "master_weights": False}, 2 / 8, 2 / 8, 4 / 8),
    ],
)
def test_bytes_a_parameter(framework, train, weights, gradients, optimizer):
    result = estimate(framework, train=train)
    parts = [held(result, part) / LLAMA_8B for part in ("weights", "gradients", "optimizer")]
    assert parts == pytest.approx([weights, gradients, optimizer], rel=1e-4)


@pytest.mark.parametrize(
    ("gpu", "precision", "recipe", "zero", "each"),
    [
        ("H100", "fp8", "tensorwise", 1, 2),
        ("H100", "fp8", "tensorwise", 0, 4),
        ("B200", "fp8", "tensorwise", 1, 1),
        ("B200", "fp8", "mxfp8", 1, 2 * (1 + 1 / 32)),
        ("B200", "fp4", None, 1, 2 * (1 / 2 + 1 / 16)),
    ],
)
def test_only_the_layers_matrices_are_quantized(gpu, precision, recipe, zero, each):
    options = {"cluster": {"gpu": gpu}, "train": {"precision": precision}, "software": {"fp8_recipe": recipe}}
    assert held(estimate("megatron", zero=zero, **options), "weights") == pytest.approx(each * MATRICES + 2 * OTHERS)


def test_muon_keeps_one_moment_for_a_matrix():
    muon = job("torchtitan", train={"optimizer": "muon"})
    assert held(estimate_job(muon), "optimizer") == (8 * MATRICES + 12 * OTHERS) / 8
    assert checkpoint_bytes(workload_of(muon).setup) == 8 * MATRICES + 12 * OTHERS


@pytest.mark.parametrize("ranks", [1, 8, 48, 512])
def test_megatrons_muon_is_as_uneven_as_whole_matrices_dealt_back_and_forth(ranks):
    sizes = sorted([4096 * 6144, 4096 * 4096, 4096 * 28672, 14336 * 4096] * 32)
    order, loads = [*range(ranks), *reversed(range(ranks))], [0] * ranks
    for index, size in enumerate(sizes):
        loads[order[index % len(order)]] += size
    ours = (held(estimate("megatron", ranks, train={"optimizer": "muon"}), "optimizer") - 12 * OTHERS / ranks) / 8
    assert max(loads) - 1 <= ours <= max(loads) + max(sizes)


def test_the_optimizers_state_is_pytorchs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**TINY))
    model(torch.zeros(1, 4, dtype=torch.long)).logits.sum().backward()
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    real = sum(weight.nbytes for weight in model.parameters())
    for optimizer in (torch.optim.Muon(matrices), torch.optim.AdamW(others)):
        optimizer.step()
        real += sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values() if tensor.ndim)
    assert held(estimate("torchtitan", 1, model=TINY, train={"optimizer": "muon"}), "optimizer") == real


@pytest.mark.parametrize("targets", ["all", ["q_proj", "v_proj"]])
def test_lora_trains_what_peft_trains(targets):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**TINY))
    config = peft.LoraConfig(r=4, target_modules="all-linear" if targets == "all" else targets)
    trained, total = peft.get_peft_model(model, config).get_nb_trainable_parameters()
    tuning = job("transformers", 1, model=TINY, train={"lora": {"rank": 4, "targets": targets}}, zero=0)
    result = estimate_job(tuning)
    assert result.trainable_params == trained
    assert [held(result, part) for part in ("weights", "optimizer")] == [2 * (total - trained), 12 * trained]
    assert checkpoint_bytes(workload_of(tuning).setup) == 12 * trained


def test_an_nf4_base_weighs_what_bitsandbytes_makes_of_it():
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.randn(512, 512), quant_type="nf4", compress_statistics=True)
    assert packed.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes == NF4_BYTES * 512 * 512
    result = estimate("transformers", 1, train={"lora": {"rank": 16, "base_dtype": "nf4"}}, zero=0)
    assert held(result, "weights") == pytest.approx(NF4_BYTES * MATRICES + 2 * OTHERS, rel=1e-3)


# Measured for this project on one H100, with DeepSpeed 0.20.3 and peft 0.21.
@pytest.mark.parametrize(
    ("model", "gpus", "seq_len", "sequences", "layout", "allocated_gib"),
    [
        ("llama-3.1-8b", 8, 4096, 2, {"zero": 1, "recompute": "full"}, 50.06),
        ("llama-3.1-8b", 8, 4096, 1, {"zero": 3}, 48.37),
        ("llama-3.1-8b", 4, 2048, 2, {"zero": 2, "recompute": "full"}, 52.5),  # the optimizer's step
        ("llama-3.1-8b", 4, 2048, 2, {"zero": 3, "recompute": "full"}, 36.53),  # likewise, of one sub-group
        ("llama-3.1-8b", 8, 4096, 2, {"zero": 2, "recompute": "full", "offload": {"optimizer": True}}, 23.0),
        ("llama-3.2-1b", 8, 4096, 2, {"zero": 0, "micro_batch_size": 2}, 41.31),
    ],
)
def test_deepspeed_as_measured(model, gpus, seq_len, sequences, layout, allocated_gib):
    train = {"seq_len": seq_len, "global_batch_size": gpus * sequences}
    result = estimate("deepspeed", gpus, model=model, train=train, **layout)
    assert result.peak_allocated_gib == pytest.approx(allocated_gib, rel=0.005)


def test_lora_as_measured():
    train = {"seq_len": 16384, "global_batch_size": 1, "lora": {"rank": 64}}
    result = estimate("transformers", 1, train=train, zero=0, recompute="full")
    assert result.peak_allocated_gib == pytest.approx(44.66, rel=0.005)


def test_an_offloaded_optimizer_must_fit_its_host():
    def on(gpus, host_gib):
        return estimate("deepspeed", gpus, cluster={"host_memory_gib": host_gib}, zero=3, offload={"optimizer": True})

    # DeepSpeed's own estimator counts 18 bytes, too: the master, two moments, and gradients in both dtypes.
    assert on(8, 512).host_memory_gib * GIB == pytest.approx(18 * LLAMA_8B)
    assert on(8, 512).fits
    assert on(16, 100).fits
    small = on(8, 100)
    assert (small.fits, small.launchable) == (False, True)
    assert [warning.split(":")[0] for warning in small.warnings] == ["host_memory"]
    assert estimate("deepspeed", cluster={"host_memory_gib": 1}).host_memory_gib == 0


def test_a_host_holds_what_its_stages_offload():
    result = estimate("generic", 16, train={"global_batch_size": 64}, pp=4, tp=4, offload={"activations": 0.5})
    first, second, *_ = (stage.offloaded_gib for stage in result.stages)
    assert first / second == pytest.approx(4 / 3)  # micro-batches in flight
    assert result.host_memory_gib == pytest.approx(4 * first + 4 * second)


def test_offloaded_activations_that_travel_stay_on_the_gpu():
    def first_stage(share):
        options = {"train": {"global_batch_size": 64}, "offload": {"activations": share}}
        return estimate("generic", 4, pp=4, vpp=4, **options).stages[0]

    kept, half = first_stage(0), first_stage(0.5)
    in_flight = 2 * 3 + 3 * 4 + 1
    freed_gib = kept.peak_allocated_gib - half.peak_allocated_gib
    assert freed_gib == pytest.approx(half.offloaded_gib * (in_flight - 4) / in_flight)


def test_a_flush_frees_activations_and_keeps_gradients():
    def first_stage(**layout):
        return estimate("torchtitan", 8, train={"global_batch_size": 64}, pp=4, schedule="gpipe", **layout).stages[0]

    flushed, short = first_stage(pipeline_micro_batches=8), first_stage()
    assert flushed.memory_gib["activations"] == pytest.approx(short.memory_gib["activations"] / 4, rel=0.02)
    assert flushed.memory_gib["gradients"] * GIB == pytest.approx((4 + 4 / 2) * flushed.dense_params)


def test_without_expert_parallelism_ep_overlap_holds_no_more():
    def peak(ep, overlap):
        options = {"software": {"ep_overlap": overlap, "dispatcher": "alltoall"}, "train": {"global_batch_size": 64}}
        return estimate("megatron", model="mixtral-8x7b", pp=4, vpp=2, ep=ep, **options).stages[0].peak_allocated_gib

    assert peak(1, True) == peak(1, False)
    assert peak(2, True) > peak(2, False)


def test_llama_405b_fits_as_it_ran():
    """Its paper shards optimizer state and gradients, keeps weights gathered, and checkpoints no activations."""
    options = {"train": {"seq_len": 8192, "global_batch_size": 2048}, "software": {"year": 2024}}
    layout = {"tp": 8, "pp": 16, "vpp": 8, "zero": 2, "stage_layers": [0, *[1] * 126, 0]}
    assert estimate("generic", 16384, model="llama-3.1-405b", **options, **layout).fits


def test_torchtitan_reserves_what_its_users_reported():
    options = {"cluster": {"gpu": {"base": "H100_80G_SXM", "memory_gib": 95}}, "software": {"year": 2025}}
    result = estimate(
        "torchtitan", 4, train={"seq_len": 8192, "global_batch_size": 2}, cp=2, recompute="full", **options
    )
    assert 40.4 <= result.peak_memory_gib <= 49.3  # torchtitan, pull request 1884


def test_the_deepspeed_job_that_ran_out_does_not_fit():
    """LlamaFactory's report 6999."""
    shape = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
    model = TINY | shape | {"model_type": "qwen2", "num_key_value_heads": 8, "vocab_size": 152064}
    options = {"cluster": {"gpu": "A800_80G_SXM"}, "train": {"seq_len": 1024}, "software": {"year": 2025}}
    result = estimate("deepspeed", 7, model=model, zero=3, recompute="full", **options)
    assert not result.fits


def test_deepseek_v3_fits_and_takes_as_long_as_it_did():
    def as_run(**train):
        train |= {"global_batch_size": 15360, "precision": "fp8"}
        software = {"year": 2024, "ep_overlap": True, "fp8_recipe": "blockwise"}
        layout = {"pp": 16, "ep": 64, "schedule": "dualpipe", "recompute": "selective"}
        cluster = {"gpu": "H800_80G_SXM"}
        return estimate("generic", 2048, model="deepseek-v3", cluster=cluster, train=train, software=software, **layout)

    result = as_run(optimizer_state_dtype="bf16")
    assert result.fits
    assert result.step_time_s == pytest.approx(19.926, rel=0.1)  # arXiv 2505.09343, table 4
    assert not as_run().fits
