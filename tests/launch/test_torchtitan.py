"""Launch folders under torchtitan 0.4 itself, in the environment that scripts/test_tools/torchtitan.sh builds."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.jobs.job import Train
from meshplan.models.layout.layout import Layout

TOOLS = Path(sys.prefix) / "torchtitan" / "bin"
SUPPORT = Path(__file__).parent / "torchtitan_cpu"
VOCABULARY = 256

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.05,  # large, so that a lost epsilon shows in the logits
    "rope_theta": 50.0,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 3,
}
# Hugging Face configs: one for each family that the recipe builds, and for each way in which its numerics vary.
MODELS = {
    "llama": {"model_type": "llama"},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "qwen2": {"model_type": "qwen2", "rope_scaling": YARN | {"beta_fast": 4.0}},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 4},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {"model_type": "qwen2_moe", "num_experts": 4, "shared_expert_intermediate_size": 64, **EXPERTS},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "deepseek_v2": {"model_type": "deepseek_v2", "q_lora_rank": None, **LATENT},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "q_lora_rank": 32,
        "n_group": 4,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
        **LATENT,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "rope_scaling": YARN | {"truncate": False},
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
    "seed_oss": {"model_type": "seed_oss", "head_dim": 16, "attention_dropout": 0.0, "residual_dropout": 0.0},
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", "q_lora_rank": 32, "num_nextn_predict_layers": 0, **LATENT},
    "hy_v3": {"model_type": "hy_v3", "head_dim": 16, "num_experts": 4, **EXPERTS},
    "ernie4_5_moe": {"model_type": "ernie4_5_moe", "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
    "deepseek_v4": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "index_n_heads": 16,
        "index_head_dim": 16,
        "index_topk": 12,
        "sliding_window": 8,
        "n_routed_experts": 4,
        "num_nextn_predict_layers": 0,
        "hc_mult": 2,
        "intermediate_size": 32,
        "swiglu_limit": 1.0,
        **EXPERTS,
    },
    "qwen3_next": {"model_type": "qwen3_next", **HYBRID, **SHARED_EXPERT},
    "qwen3_5": {"model_type": "qwen3_5_text", **HYBRID},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **HYBRID, **SHARED_EXPERT},
}


def tiny(name, **changes):
    return TINY | MODELS[name] | changes


MTP = tiny("deepseek_v3", num_nextn_predict_layers=1)
NO_MASTER = {"master_weights": False, "optimizer_state_dtype": "bf16"}
LATENT_TARGETS = ["q_b_proj", "kv_b_proj", "o_proj"]
HYBRID_TARGETS = ["q_proj", "v_proj", "in_proj_z", "out_proj", "down_proj", "lm_head"]
# Each is a model, its GPUs, its layout, and other settings of `job`.
TRAINED = {
    "fsdp": (tiny("llama3"), 2, {"micro_batch_size": 2}, {"fused_loss": True, "batch": 8}),
    "replicated": (tiny("mistral"), 2, {"zero": 0}, {"precision": "fp32"}),
    "hsdp": (tiny("qwen3"), 4, {"shard_size": 2, "recompute": "full"}, {}),
    "tp": (tiny("qwen2"), 4, {"tp": 2, "zero": 2, "recompute": "selective"}, {"fused_loss": True}),
    "ep": (tiny("qwen3_moe"), 4, {"ep": 2, "recompute": "selective"}, {}),
    "ep_tp": (tiny("qwen2_moe"), 2, {"ep": 2, "tp": 2, "sequence_parallel": False}, {}),
    "mtp": (MTP, 2, {"ep": 2}, {"gpu": "a100"}),
    "mtp_tp": (MTP, 2, {"ep": 2, "tp": 2, "recompute": "full"}, {"fused_loss": True}),
    "gpt_oss": (tiny("gpt_oss"), 2, {"ep": 2}, {}),
    "cp": (tiny("gpt_oss"), 2, {"cp": 2}, {"seq_len": 256}),
    "cp_mtp": (MTP, 2, {"cp": 2, "ep": 2}, {"seq_len": 256, "fused_loss": True}),
    "1f1b": (tiny("qwen3"), 4, {"pp": 2, "stage_layers": [3, 1]}, {"fused_loss": True}),
    "gpipe": (tiny("deepseek_v2"), 2, {"pp": 2, "schedule": "gpipe"}, {}),
    "interleaved": (tiny("qwen3"), 2, {"pp": 2, "vpp": 2, "stage_layers": [0, 2, 2, 0]}, {}),
    "zbv": (tiny("qwen3"), 2, {"pp": 2, "schedule": "zbv"}, {}),
    "dualpipev": (tiny("qwen3"), 2, {"pp": 2, "schedule": "dualpipev"}, {}),
    "hybrid_tp": (tiny("qwen3_5"), 2, {"tp": 2, "recompute": "selective"}, {"mean_document_len": 8}),
    "hybrid_pp": (tiny("qwen3_next"), 2, {"pp": 2, "recompute": "full"}, {"batch": 2}),
    "hybrid_mtp": (tiny("qwen3_5_moe", mtp_num_hidden_layers=1), 2, {"ep": 2}, {"batch": 2, "optimizer": "muon"}),
    "compressed": (tiny("deepseek_v4", num_nextn_predict_layers=1), 2, {"ep": 2, "recompute": "full"}, {"batch": 2}),
    "compressed_tp": (tiny("deepseek_v4"), 2, {"ep": 2, "tp": 2}, {"batch": 1, "fused_loss": True}),
    "muon_ep": (tiny("deepseek_v3"), 4, {"ep": 2}, {"optimizer": "muon"}),
    "muon_cp": (tiny("mistral"), 2, {"cp": 2}, {"optimizer": "muon", "cp_kind": "all_to_all"}),
    "muon_hsdp": (tiny("mixtral"), 4, {"shard_size": 2}, {"optimizer": "muon", **NO_MASTER}),
    "muon_pp": (tiny("llama"), 2, {"pp": 2, "pipeline_micro_batches": 2}, {"optimizer": "muon"}),
    "bf16_state": (tiny("llama"), 2, {}, {"optimizer_state_dtype": "bf16", "gradient_dtype": "bf16"}),
    "offload": (tiny("llama"), 2, {"offload": {"optimizer": 1, "weights": 1}}, {"mean_document_len": 4}),
    "all_to_all": (tiny("deepseek_v2"), 2, {"cp": 2}, {"cp_kind": "all_to_all", "mean_document_len": 16}),
}
# A model, its GPUs, its layout, its settings, and how many more lora_A the plan has in a layer, each hidden_size wide:
# torchtitan gives wqkv and w13 one each.
ADAPTED = {
    "all": (tiny("llama3"), 2, {"recompute": "full"}, {"lora": {"rank": 8}, "fused_loss": True}, 3),
    "experts": (tiny("mixtral"), 2, {"ep": 2}, {"lora": {"rank": 8, "targets": "w2"}, "optimizer": "muon"}, 0),
    "latent": (tiny("deepseek_v3"), 2, {"pp": 2}, {"lora": {"rank": 4, "targets": LATENT_TARGETS}, **NO_MASTER}, 0),
    "tp": (tiny("qwen3_5"), 2, {"tp": 2}, {"lora": {"rank": 4, "targets": HYBRID_TARGETS, "base_dtype": "fp32"}}, 0),
}
FULL_SIZE = {"seq_len": 4096, "batch": 256}
BUILT = {
    "fsdp": ("llama-3.2-1b", 8, {"micro_batch_size": 2}, {}),
    "hsdp": ("qwen2.5-7b", 64, {"tp": 2, "cp": 2, "shard_size": 8, "recompute": "selective"}, {"tp_overlap": True}),
    "replicated": ("qwen3-0.6b", 8, {"zero": 0}, {"precision": "fp32"}),
    "uneven": ("llama-2-7b", 16, {"pp": 4, "stage_layers": [6, 8, 8, 10], "zero": 2}, {"fused_loss": True}),
    "interleaved": ("llama-3.1-8b", 32, {"tp": 2, "pp": 2, "vpp": 4, "recompute": "full"}, {"compiled": True}),
    "zbv": ("mixtral-8x7b", 32, {"pp": 4, "ep": 8, "schedule": "zbv"}, {}),
    "dualpipev": ("deepseek-v2-lite", 32, {"pp": 2, "ep": 8, "tp": 2, "schedule": "dualpipev"}, {}),
    "mtp": ("deepseek-v3", 256, {"ep": 64, "cp": 2}, {"fused_loss": True}),
    "moe": ("qwen3-30b-a3b", 16, {"tp": 2, "ep": 8, "sequence_parallel": False}, {}),
    "shared_gate": ("qwen1.5-moe-a2.7b", 8, {"tp": 2, "ep": 4}, {}),
    "sinks": ("gpt-oss-20b", 128, {"ep": 2, "cp": 2}, {}),
    "hybrid": ("qwen3-next-80b-a3b", 32, {"pp": 2, "ep": 8, "cp": 2}, {"cp_kind": "all_to_all"}),
    "hybrid_mtp": ("qwen3.5-27b", 16, {"tp": 2, "cp": 2}, {"compiled": True}),
    "compressed": ({"model_type": "deepseek_v4", "num_nextn_predict_layers": 1}, 64, {"ep": 64}, {}),
    "graphs": ("smollm3-3b", 8, {}, {"cuda_graphs": "full"}),
    "glm": ("glm-4.7-flash", 8, {"ep": 8}, {}),
}
HEAD_ADAPTER, EMPTY_STAGE = {"lora": {"rank": 4, "targets": "lm_head"}}, {"pp": 2, "stage_layers": [2, 0]}
FULL_GRAPH = {"cuda_graphs": "full"}
# By the one launch rule that each breaks: how far it is run, torchtitan's complaint, and the case.
REFUSED = {
    "tp_divides_kv_heads": ("build", "must divide n_kv_heads", (tiny("llama"), 4, {"tp": 4}, {})),
    "tp_divides_vocabulary": ("build", "uneven model-parallel", (tiny("llama", vocab_size=255), 2, {"tp": 2}, {})),
    "shards_divide_mlp": ("build", "uneven sharding", (tiny("llama"), 64, {"tp": 2}, {"batch": 32})),
    "shards_divide_experts": ("build", "uneven sharding", (tiny("qwen3_moe"), 6, {"ep": 2}, {"batch": 6})),
    "ep_covers_tp": ("build", "greater than or equal", (tiny("mixtral"), 2, {"tp": 2, "ep": 1}, {})),
    "pipeline_needs_untied_ends": ("build", "Weight tying", (tiny("llama3"), 2, {"pp": 2}, {})),
    "cp_holds_whole_blocks": ("train", "Q block size", (tiny("llama"), 2, {"cp": 2}, {"seq_len": 128})),
    "cp_splits_heads": ("build", "n_kv_heads", (tiny("llama"), 4, {"cp": 4}, {"cp_kind": "all_to_all"})),
    "cp_kind_runs_model": ("build", "Ulysses", (tiny("gpt_oss"), 2, {"cp": 2}, {"cp_kind": "all_to_all"})),
    "lora_needs_split_matrices": ("build", "_adapter_sharding", (tiny("deepseek_v3"), 1, {}, {"lora": {"rank": 8}})),
    "dispatcher_needs_ep": ("build", "greater than 1", (tiny("mixtral"), 2, {"ep": 1}, {"dispatcher": "deepep"})),
    "lora_rank_fits_experts": ("build", "divisible by 8", (tiny("mixtral"), 1, {}, {"lora": {"rank": 4}})),
    "lora_leaves_tied_head": ("build", "weight tying", (tiny("llama3"), 1, {}, HEAD_ADAPTER)),
    "muon_needs_tp_1": ("train", "Muon parameter", (tiny("llama"), 2, {"tp": 2}, {"optimizer": "muon"})),
    "optimizer_needs_layers": (
        "train",
        "matched no parameters",
        (tiny("llama"), 2, EMPTY_STAGE, {"optimizer": "muon"}),
    ),
    "full_graph_needs_fixed_experts": ("validate", "CPU sync", (tiny("mixtral"), 2, {"ep": 2}, FULL_GRAPH)),
    "loss_chunks_are_even": ("train", "num_chunks", (tiny("llama"), 1, {}, {"seq_len": 36, "fused_loss": True})),
}
SCHEDULES = {"1F1B": "1f1b", "Interleaved1F1B": "interleaved", "ZBVZeroBubble": "zbv", "DualPipeV": "dualpipev"}
RECOMPUTE = {"NoneType": "none", "DefaultActivationRematConfig": "selective", "FullActivationRematConfig": "full"}


def job(model, num_gpus, layout, settings):
    software = dict(settings)
    train = {name: software.pop(name) for name in settings if name in Train.model_fields}
    return {
        "model": model,
        "cluster": {"gpu": software.pop("gpu", "h100"), "num_gpus": num_gpus},
        "train": {
            "seq_len": 32,
            "global_batch_size": software.pop("batch", 4 if "pp" in layout else num_gpus),
            **train,
        },
        "software": {"framework": "torchtitan", **software},
        "layout": layout,
    }


@pytest.fixture(scope="module")
def environment(needs, loopback):
    needs((TOOLS / "torchrun").exists(), "torchtitan's environment")
    paths = {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(SUPPORT)}
    return loopback() | paths | {"TORCHDYNAMO_DISABLE": "1", "TRAIN_STEPS": "2"}


@pytest.fixture(scope="module")
def ask(environment):
    """`ask(task, folder)` gives each rank's answer, which has a `result` or an `error`."""
    command = [TOOLS / "python", SUPPORT / "driver.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as driver:

        def run(do, folder, **settings):
            world = folder.estimate.layout.num_gpus
            task = {"do": do, "folder": str(folder.path), "world": world, "settings": settings}
            print(json.dumps(task), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield run


def results(answers):
    if errors := [answer["error"][-1500:] for answer in answers if "error" in answer]:
        pytest.fail("\n".join(errors), pytrace=False)
    return [answer["result"] for answer in answers]


def test_launch_sh_trains_as_it_is_and_logs_time_and_memory(environment, exported_folder):
    folder = exported_folder(job(MTP, 2, {"ep": 2}, {}))
    done = subprocess.run([folder.path / "launch.sh"], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    logged = re.findall(r"rank (\d) step (\d): step_time_s (\S+) peak_allocated_gib (\S+)", done.stdout)
    assert sorted(line[:2] for line in logged) == [("0", "1"), ("0", "2"), ("1", "1"), ("1", "2")]
    assert all(float(seconds) > 0 and float(peak) > 0 for *_, seconds, peak in logged)


@pytest.mark.parametrize("name", TRAINED)
def test_two_steps_train_and_each_rank_holds_what_the_plan_says(name, ask, exported_folder):
    folder = exported_folder(job(*TRAINED[name]))
    ranks = results(ask("train", folder))
    train, layout = folder.workload.train, folder.estimate.layout
    untrained_loss = math.log(VOCABULARY) * (1.3 if folder.workload.model.mtp_layers else 1)
    for rank in ranks:
        stage = folder.estimate.stages[rank["stage"]]
        if "offload" not in TRAINED[name][2]:  # the CPU is the device too, so nothing shows where a tensor lies
            shards_gib = stage.master_weights_gib if train.master_weights else stage.memory_gib["weights"]
            peers = [peer for peer in ranks if peer["stage"] == rank["stage"]]  # a matrix of one row is on one of them
            assert max(peer["trained_bytes"] for peer in peers) == shards_gib * 2**30
            assert (
                max(peer["moment_bytes"] for peer in peers)
                == (stage.memory_gib["optimizer"] - stage.master_weights_gib) * 2**30
            )
        # In bf16, the first small steps cannot move a norm's weight from 1.
        assert [each for each in rank["untrained"] if train.master_weights or "norm" not in each] == []
        if layout.shard_size > 1 and layout.zero:
            assert rank["reduce_bytes"] == [2 if train.gradient_dtype == "bf16" or not train.master_weights else 4]
        if train.mean_document_len:
            assert rank["documents"] == [train.seq_len // train.mean_document_len]
        if layout.pp > 1:
            assert rank["flushes"] == (2 if "pipeline_micro_batches" in TRAINED[name][2] else 1)
    losses = next(rank["losses"] for rank in ranks if rank["losses"])
    assert losses == pytest.approx([untrained_loss] * 2, rel=0.02)


@pytest.mark.parametrize("name", ADAPTED)
def test_lora_trains_the_plans_adapters_on_a_frozen_base(name, ask, exported_folder):
    *case, shared = ADAPTED[name]
    folder = exported_folder(job(*case))
    model, train, layout = folder.workload.model, folder.workload.train, folder.estimate.layout
    ranks = results(ask("train", folder))
    assert not any(rank["untrained"] or rank["thawed"] for rank in ranks)
    if layout.tp == 1:  # else some weights are on both ranks
        adapters = folder.estimate.trainable_params - shared * model.num_layers * train.lora.rank * model.hidden_size
        assert sum(rank["trained_bytes"] for rank in ranks) == adapters * (4 if train.master_weights else 2)
        assert sum(rank["frozen_bytes"] for rank in ranks) == 2 * parameter_counts(model).total
    else:
        assert ranks[0]["trained_bytes"] == folder.estimate.stages[0].master_weights_gib * 2**30
        assert ranks[0]["trained_bytes"] + ranks[0]["frozen_bytes"] == 4 * ranks[0]["parameters"]


def test_the_users_data_tokenizer_and_learning_rate_are_used(ask, exported_folder, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = ["<eos>", "one", "two", "three"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(4), strict=True)), "<eos>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "bos_token": "<eos>"}))
    (tmp_path / "texts.jsonl").write_text((json.dumps({"text": "one two three " * 7}) + "\n") * 8)
    folder = exported_folder(job(tiny("llama"), 1, {}, {"batch": 2}))
    settings = {"DATA_PATH": str(tmp_path / "*.jsonl"), "LEARNING_RATE": "0.02", "TRAIN_STEPS": "8"}
    assert "TOKENIZER must name" in ask("train", folder, **settings)[0]["error"]
    (rank,) = results(ask("train", folder, TOKENIZER=str(tmp_path), **settings))
    assert len(rank["losses"]) == 8
    assert rank["losses"][-1] < math.log(VOCABULARY) / 2  # mock data, or the default rate, stays near the start


@pytest.mark.parametrize("name", MODELS)
def test_the_recipes_model_gives_transformers_logits(name, ask, exported_folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = exported_folder(job(tiny(name), 1, {}, {"seq_len": 64}))
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(tiny(name))))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    weights, tokens = model.state_dict(), torch.randint(VOCABULARY, (64,))
    for key, weight in weights.items():  # large enough that attention and routing matter
        if weight.is_floating_point():
            weight.normal_(float(weight.mean()) if "norm" in key else 0.0, 0.15)
        else:  # the experts that each token hashes to
            weight.copy_(torch.rand(len(weight), 4).topk(2).indices)
    with torch.no_grad():
        reference = {"weights": weights, "tokens": tokens, "logits": model(tokens[None]).logits[0]}
    torch.save(reference, folder.path / "reference.pt")
    (errors,) = results(ask("logits", folder))
    # torchtitan runs attention and experts in bf16, which also sends a few tokens to another expert.
    assert statistics.quantiles(errors, n=10)[-1] < 0.02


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


@pytest.mark.parametrize("name", BUILT)
def test_a_full_size_plan_is_read_back_built_and_sharded(name, ask, exported_folder):
    *case, settings = BUILT[name]
    folder = exported_folder(job(*case, FULL_SIZE | settings))
    (found,) = results(ask("build", folder))
    workload, layout = folder.workload, folder.estimate.layout
    counts = parameter_counts(workload.model)
    assert layout_of(found) == layout
    assert found["parameters"] == counts.total + counts.mtp
    assert found["step_tokens"] == 256 * 4096
    assert ("AsyncRowParallelLinear" in found["modules"]) == workload.stack.tp_overlap
    assert found["loss"].startswith("Chunked") == (workload.stack.style.loss == "chunked")
    if layout.pp > 1:
        assert found["pipeline_micro_batches"] * layout.dp * layout.micro_batch_size == 256


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dispatcher": "deepep"}, "DeepEP"),
        (FULL_GRAPH | {"dispatcher": "hybridep", "routing": "capacity"}, "HybridEP"),
    ],
)
def test_torchtitan_accepts_the_dispatcher(settings, expected, ask, exported_folder):
    folder = exported_folder(job(tiny("mixtral"), 2, {"ep": 2}, settings))
    assert results(ask("validate", folder)) == [f"{expected}TokenDispatcher.Config"]


@pytest.mark.parametrize(
    ("model", "precision", "narrow"),
    [("qwen3.5-35b-a3b", "fp8", {"shared_experts.gate", "in_proj_a", "in_proj_b"}), ("deepseek-v3", "fp4", {"wkv_a"})],
)
def test_only_the_head_routers_and_narrow_matmuls_stay_in_bf16(model, precision, narrow, ask, exported_folder):
    settings = FULL_SIZE | {"gpu": "B200_180G_SXM", "precision": precision}
    folder = exported_folder(job(model, 8, {"tp": 2, "ep": 8}, settings))
    assert results(ask("unquantized", folder)) == [sorted(narrow | {"lm_head", "router.gate"})]


def test_context_parallel_ranks_shard_even_a_replicated_model(ask, exported_folder):
    folder = exported_folder(job(tiny("llama"), 2, {"cp": 2, "zero": 0}, {"seq_len": 256}), stored=True)
    assert [warning.partition(":")[0] for warning in folder.estimate.warnings] == ["cp_always_shards"]
    held = [rank["parameters"] for rank in results(ask("train", folder))]
    assert held == [parameter_counts(folder.workload.model).total / 2] * 2


@pytest.mark.parametrize("rule", REFUSED)
def test_torchtitan_refuses_what_a_launch_rule_refuses(rule, ask, exported_folder):
    do, complaint, case = REFUSED[rule]
    folder = exported_folder(job(*case), stored=True)
    assert [warning.partition(":")[0] for warning in folder.estimate.warnings] == [rule]
    assert complaint in "".join(answer.get("error", "") for answer in ask(do, folder))
