"""LoRA's graph, against peft on small models on the CPU, and against closed forms."""

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.costs.calls import job_kernels
from meshplan.models.graph.policy import KEEP_ALL
from meshplan.models.graph.tensors import Share
from meshplan.models.hardware.kernels import Gemm
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of

SEQ_LEN = 64
SMALL = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 448}
SMALL |= {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ONLY_IN_PARALLEL = (Share.RING, Share.GATHERED, Share.REGATHERED)


def lora_job(model, framework="transformers", seq_len=SEQ_LEN, **lora):
    train = {"seq_len": seq_len, "global_batch_size": 1} | ({"lora": lora} if lora else {})
    rest = {"cluster": {"gpu": "h100", "num_gpus": 1}, "software": {"framework": framework}, "layout": {"zero": 0}}
    return load_job({"model": model, "train": train, **rest})


def trainable(setup):
    blocks = (setup.blocks.embedding, *setup.blocks.layers, setup.blocks.head)
    return sum(w.size for block in blocks for op in setup.graph(block).ops for w in op.weights if not w.frozen)


def last_layer_bytes_per_token(model, autocast):
    """What one more sequence adds to the distinct storages that autograd saves, so that weights drop out."""
    import torch

    layer = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[-1]
    inside, totals = [], []
    layer.register_forward_pre_hook(lambda *_: inside.append(True))
    layer.register_forward_hook(lambda *_: inside.clear())
    for batch in (2, 3):
        saved = {}

        def pack(tensor, saved=saved):
            if inside:
                saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast("cpu", enabled=autocast):
            model(input_ids=torch.randint(SMALL["vocab_size"], (batch, SEQ_LEN)))
        totals.append(sum(tensor.untyped_storage().nbytes() for tensor in saved.values()))
    return (totals[1] - totals[0]) / SEQ_LEN


@pytest.mark.parametrize("framework", ["transformers", "deepspeed"], ids=["fp32 adapters", "bf16 adapters"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all"),
        ("llama", "attention"),
        ("llama", ["q_proj", "v_proj"]),
        ("llama", ["down_proj"]),
        ("qwen3", "all"),
        ("olmo2", ["up_proj", "k_proj"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        ("gpt_neox", ["query_key_value", "dense_4h_to_h"]),
    ],
    ids=str,
)
def test_adapters_and_saved_tensors_are_pefts(family, targets, framework):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    config = {"model_type": family, **SMALL} | ({} if family == "gpt_neox" else {"num_key_value_heads": 2})
    config |= {"head_dim": 48} if family == "qwen3" else {}
    built = transformers.AutoConfig.for_model(**config, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(built, attn_implementation="sdpa", dtype=torch.bfloat16)
    names = "all-linear" if targets == "all" else ATTENTION if targets == "attention" else targets
    in_fp32 = framework == "transformers"
    model = peft.get_peft_model(model, peft.LoraConfig(r=24, target_modules=names), autocast_adapter_dtype=in_fp32)

    setup = workload_of(lora_job(config, framework, rank=24, targets=targets)).setup
    kept = setup.retention(setup.blocks.layers[-1], KEEP_ALL).kept
    assert trainable(setup) == model.get_nb_trainable_parameters()[0]
    ours = sum(size for share, size in kept.items() if share not in ONLY_IN_PARALLEL)
    assert ours == pytest.approx(last_layer_bytes_per_token(model.train(), in_fp32), rel=0.01)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "transformers"])
def test_the_adapters_do_not_depend_on_which_gemms_are_fused(framework):
    widths = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert trainable(workload_of(lora_job("llama-3.1-8b", framework, rank=16)).setup) == 32 * 16 * widths


def test_a_target_that_matches_nothing_is_refused_with_the_names_that_do():
    with pytest.raises(InputError, match=r"train.lora.targets(?s:.*)'query'(?s:.*)q_proj"):
        estimate_job(lora_job("llama-3.1-8b", rank=8, targets=["v_proj", "query"]))


def test_frozen_matrices_have_no_weight_gradient_gemm():
    def shapes(job):
        kernels = job_kernels(workload_of(job), estimate_job(job).layout)
        return {kernel[1:] for kernel in kernels if isinstance(kernel, Gemm)}

    full, adapted = shapes(lora_job("llama-3.1-8b")), shapes(lora_job("llama-3.1-8b", rank=8))
    assert (14336, 4096, SEQ_LEN) in full - adapted
    assert {(SEQ_LEN, 14336, 4096), (8, 4096, SEQ_LEN), (14336, 8, SEQ_LEN)} <= adapted


def test_model_flops_lose_the_frozen_gradients_and_gain_the_adapters():
    full, adapted = (workload_of(lora_job("llama-3.1-8b", **lora)) for lora in ({}, {"rank": 16}))
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 128256 * 4096
    assert (full.step_flops - adapted.step_flops) / SEQ_LEN == pytest.approx(2 * matrices - 6 * 41_943_040)


def test_nf4_costs_the_time_to_widen_each_matrix_in_both_passes():
    plain, packed = (
        estimate_job(lora_job("llama-3.1-8b", "deepspeed", 4096, rank=16, base_dtype=dtype))
        for dtype in ("bf16", "nf4")
    )
    cloned_bytes = 2 * 2 * 32 * 4096 * (3 * 4096 + 2 * 1024 + 2 * 14336)  # peft copies each matmul's result
    at_full_bandwidth_s = (2 * 6.98e9 * 2.5 + cloned_bytes) / 3.35e12
    assert at_full_bandwidth_s < packed.step_time_s - plain.step_time_s < 2 * at_full_bandwidth_s
