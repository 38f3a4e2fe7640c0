"""Recompute by module, offload, narrow formats, packed documents and communication's buffers, against closed forms."""

import pytest

from meshplan.models.base.values import GIB
from meshplan.models.costs.calls import job_kernels
from meshplan.models.graph.policy import KEEP_ALL
from meshplan.models.graph.tensors import Share
from meshplan.models.hardware.kernels import Collective, FusedAttention
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.layout.axes import RecomputeMode

HIDDEN, KEYS, WIDTH = 4096, 2 * 1024, 14336  # of Llama 3.1 8B and Mixtral 8x7B
GENERIC = {"framework": "generic", "year": 2024}


def job(model="llama-3.1-8b", num_gpus=8, gpu="h100", train=None, software=GENERIC, **layout):
    train = {"seq_len": 8192, "global_batch_size": 8} | (train or {})
    cluster = {"gpu": gpu, "num_gpus": num_gpus}
    return load_job({"model": model, "cluster": cluster, "train": train, "software": software, "layout": layout})


def retained(of, mode=RecomputeMode.none):
    setup = workload_of(of).setup
    return setup.retention(setup.blocks.layers[-1], setup.stack.policy(mode))


def kernels(of, kind):
    return [each for each in job_kernels(workload_of(of), estimate_job(of).layout) if isinstance(each, kind)]


@pytest.mark.parametrize(
    ("model", "modules", "freed_elements"),
    [
        ("llama-3.1-8b", ["mlp_act"], WIDTH),
        ("llama-3.1-8b", ["layernorm"], 2 * HIDDEN),
        ("llama-3.1-8b", ["mlp"], 3 * WIDTH),
        ("llama-3.1-8b", ["moe", "moe_act", "shared_experts"], 0),
        ("mixtral-8x7b", ["moe_act"], 2 * WIDTH),
        ("mixtral-8x7b", ["moe"], 2 * (HIDDEN + 3 * WIDTH)),
        ("mixtral-8x7b", ["mlp"], 0),
        ("deepseek-v3", ["shared_experts"], 3 * 2048),
        ("deepseek-v3", ["mla_up_proj"], 128 * (192 + 192 + 128)),
    ],
    ids=str,
)
def test_a_recomputed_module_frees_what_it_made(model, modules, freed_elements):
    of = job(model, recompute_modules=modules)
    freed = retained(of).kept.total() - retained(of, RecomputeMode.selective).kept.total()
    assert freed == pytest.approx(2 * freed_elements, rel=1e-3)  # the router's scores are a few bytes


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "transformers", "deepspeed"])
def test_a_recomputed_mlp_costs_its_forward_again_in_any_framework(framework):
    options = {"software": {"framework": framework}, "train": {"seq_len": 16384}}
    plain, again = estimate_job(job(**options)), estimate_job(job(recompute_modules=["mlp"], **options))
    at_peak_s = 32 * 16384 * 6 * HIDDEN * WIDTH / 989e12
    assert at_peak_s < again.step_time_s - plain.step_time_s < 2.2 * at_peak_s
    assert again.peak_allocated_gib < plain.peak_allocated_gib


@pytest.mark.parametrize(
    ("modules", "elements"),
    [
        (["attn_norm"], HIDDEN),
        (["qkv_linear", "mlp_norm"], 2 * HIDDEN),
        (["core_attn"], HIDDEN + KEYS),
        (["core_attn", "attn_proj"], 2 * HIDDEN + KEYS),
        (["expert_fc1"], 2 * HIDDEN),
        (["moe_act"], 2 * 2 * WIDTH),
        (["fused_group_mlp"], 2 * (HIDDEN + 2 * WIDTH)),
    ],
    ids=str,
)
def test_an_offloaded_module_sends_its_input(modules, elements):
    moved, whole = retained(job("mixtral-8x7b", offload={"activations": modules})), retained(job("mixtral-8x7b"))
    assert moved.offloaded.total() == 2 * elements
    assert moved.kept + moved.offloaded == +whole.kept


def test_a_share_is_taken_of_what_recompute_leaves():
    full = retained(job(offload={"activations": 0.25}), RecomputeMode.full)
    assert (full.offloaded.total(), full.kept.total()) == (2 * HIDDEN // 4, 2 * HIDDEN * 3 // 4)


@pytest.mark.parametrize(
    ("precision", "recipe", "element_bytes"),
    [("fp8", "delayed", 1), ("fp8", "blockwise", 132 / 128), ("fp8", "mxfp8", 33 / 32), ("fp4", None, 9 / 16)],
)
def test_matmuls_save_narrow_inputs_with_their_scales(precision, recipe, element_bytes):
    narrow = job(gpu="b200", train={"precision": precision}, software=GENERIC | {"fp8_recipe": recipe})
    inputs = 3 * HIDDEN + WIDTH  # and attention keeps its own output in 16 bits
    assert retained(job()).kept.total() - retained(narrow).kept.total() == (2 - element_bytes) * inputs - 2 * HIDDEN


def test_packed_documents_attend_as_separate_sequences_do():
    packed = job(train={"seq_len": 32768, "mean_document_len": 2048})
    apart = job(train={"seq_len": 2048, "global_batch_size": 128}, micro_batch_size=16)
    assert kernels(packed, FusedAttention) == kernels(apart, FusedAttention)
    assert estimate_job(packed).model_flops == estimate_job(apart).model_flops
    assert estimate_job(packed).step_time_s == pytest.approx(estimate_job(apart).step_time_s)


@pytest.mark.parametrize("framework", ["generic", "transformers"])
@pytest.mark.parametrize(
    ("kind", "op", "elements"),
    [("ring", "send_recv", KEYS), ("all_to_all", "all_to_all", HIDDEN + KEYS), ("all_gather", "all_gather", 4 * KEYS)],
)
def test_each_kind_of_cp_sends_its_own_tensors(framework, kind, op, elements):
    sent = kernels(job(software={"framework": framework, "cp_kind": kind}, cp=4), Collective)
    assert (op, 2 * elements * 8192 // 4) in {each[:2] for each in sent}


def test_only_all_to_all_cp_saves_attentions_output_twice():
    def saved_bytes(kind):
        return estimate_job(job(software=GENERIC | {"cp_kind": kind}, cp=4)).stages[0].memory_gib["activations"] * GIB

    assert saved_bytes("all_gather") == saved_bytes("ring")
    assert saved_bytes("all_to_all") - saved_bytes("ring") == pytest.approx(32 * 2 * HIDDEN * 8192 / 4)


def test_the_allgather_dispatcher_moves_every_ranks_tokens_and_no_all_to_all():
    sent = kernels(job("mixtral-8x7b", software=GENERIC | {"dispatcher": "allgather"}, ep=8), Collective)
    size = 8 * 8192 * 2 * HIDDEN
    assert {("all_gather", size, 8), ("reduce_scatter", size, 8)} <= {each[:3] for each in sent}
    assert "all_to_all" not in {each.op for each in sent}


def test_hybridep_dispatches_16_bits_where_deepep_sends_fp8():
    def sizes(dispatcher):
        of = job("mixtral-8x7b", train={"precision": "fp8"}, software=GENERIC | {"dispatcher": dispatcher}, ep=8)
        return sorted(each.size_bytes for each in kernels(of, Collective) if each.op == "all_to_all")

    (both_ways,) = sizes("hybridep")
    assert sizes("deepep") == pytest.approx([both_ways / 2, both_ways], abs=1)


def test_a_fused_linear_loss_keeps_no_logits():
    options = {"train": {"seq_len": 65536}, "recompute": "full"}
    fused = job(software={"framework": "transformers", "fused_loss": True}, **options)
    assert estimate_job(fused).fits
    assert estimate_job(fused).peak_allocated_gib == pytest.approx(51, rel=0.1)
    assert not estimate_job(job(software={"framework": "transformers"}, **options)).fits
    setup = workload_of(fused).setup
    assert Share.TENSOR not in setup.retention(setup.blocks.head, KEEP_ALL).kept
