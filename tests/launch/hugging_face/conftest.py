"""Tiny models of each family, and ranks that train them on the CPU from their launch folders."""

import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from meshplan.models.base.values import GIB
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface.writer import transformers_config
from meshplan.models.jobs.job import Software, Train

RANK_FILES = Path(__file__).parent / "rank"
STEPS, MICRO_BATCHES, MICRO_BATCH_SIZE, SEQ_LEN, VOCABULARY = 2, 2, 2, 16, 256
SETTINGS = {"TRAIN_STEPS": str(STEPS), "LEARNING_RATE": "0.003", "DATA_PATH": "", "TOKENIZER": ""}
LOG_LINE = r"^step \d+ \| loss (\S+) \| step_time_s [\d.]+ \| peak_allocated_gib [\d.]+ \| peak_reserved_gib [\d.]+$"

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_DENSE = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_MIXTRAL = _DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
_ROUTED |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_LATENT = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "llama": _DENSE,
    "llama tied": _DENSE | {"tie_word_embeddings": True},
    "mistral": _DENSE | {"sliding_window": 8},
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "gemma2": _DENSE | {"sliding_window": 8},
    "gemma3_text": _DENSE | {"sliding_window": 8},
    "gemma3_text capped": _DENSE | {"final_logit_softcapping": 30.0},
    "nemotron": _DENSE,
    "gpt_neox": _SIZES | {"intermediate_size": 128},
    "phi3": _DENSE,
    "olmo2": _DENSE,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 32, "vocab_size": VOCABULARY},
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": 8, "vocab_size": VOCABULARY},
    "mixtral": _MIXTRAL,
    "olmoe": _DENSE | {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _QWEN_MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _QWEN_MOE | {"norm_topk_prob": True},
    "deepseek_v2": _LATENT | _ROUTED | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | _ROUTED,
    "glm4_moe": _DENSE | _ROUTED,
    "gpt_oss": _MIXTRAL | {"sliding_window": 8},
    "llama4_text": _MIXTRAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": 128, "attention_chunk_size": 8},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = _DENSE | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_DELTA |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_MOE = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}
_INDEXED = _LATENT | _ROUTED | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8}
_POOLED_INDEX = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_POOLED_INDEX |= {"indexer_compress_ratio": 2}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "ngram_vocab_size_base": 50,
    "heads_per_ngram": 2,
    "eos_token_id": 0,
}
_UNPADDED = {"pad_token_id": None}
MODELS |= {
    **dict.fromkeys(("apertus", "ministral3", "smollm3"), _DENSE | _UNPADDED),
    "seed_oss": _DENSE | {"attention_dropout": 0.0, "residual_dropout": 0.0},
    "gpt2 without dropout": MODELS["gpt2"] | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "granite": _DENSE | {"logits_scaling": 4.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    "exaone4": _DENSE | _WINDOWED,  # no family of ours: it is read from transformers' modules
    "olmo3": _DENSE | _WINDOWED,
    "mistral4": _LATENT | _ROUTED | {"v_head_dim": 24},
    "glm4_moe_lite": _LATENT | _ROUTED | {"v_head_dim": 24},
    "minimax_m2": _MIXTRAL,
    "hy_v3": _DENSE | _EXPERTS,
    "ernie4_5_moe": _DENSE | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
    "mimo_v2_flash": _DENSE | _ROUTED | _WINDOWED | {"head_dim": 24, "v_head_dim": 16},
    "gemma4_text": _DENSE | _WINDOWED | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA_MOE,
    "qwen3_5_moe_text": _DELTA_MOE,
    "qwen4_exp_text": _DELTA_MOE | {"hc_lowrank": 8} | _POOLED_INDEX | _NGRAMS,
    "kimi_linear": _LATENT
    | _EXPERTS
    | _UNPADDED
    | {"layer_types": _DELTA["layer_types"], "q_lora_rank": None, "linear_head_dim": 16, "linear_num_heads": 4},
    "nemotron_h": _DENSE
    | _ROUTED
    | {
        "hybrid_override_pattern": "M*-E",
        "num_hidden_layers": 4,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": _MIXTRAL
    | {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "shared_intermediate_size": 32,
    },
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED,
    "deepseek_v4": _SIZES
    | _ROUTED
    | {
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 8,
        "compress_ratios": [0, 4],
        "num_hash_layers": 1,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 2,
    },
}


class Run(NamedTuple):
    ended_well: bool
    log: str
    ranks: list[dict]  # what each rank's observer saw

    @property
    def losses(self):
        return [float(loss) for loss in re.findall(LOG_LINE, self.log, re.MULTILINE)]


def _run_in(path, ended_well, log):
    return Run(ended_well, log, [json.loads(file.read_text()) for file in sorted(path.glob("rank*.json"))])


def _package(folder):
    return "deepspeed" if (folder.path / "ds_config.json").exists() else "accelerate"


@pytest.fixture(scope="session")
def tiny_configs():
    return {name: transformers_config(load_model(it | {"model_type": name.split()[0]})) for name, it in MODELS.items()}


@pytest.fixture(scope="session")
def tiny_folder(exported_folder, needs):
    """`settings` may be keys of `layout`, `software` and `train`."""

    def write(framework, model, ranks, *, stored=False, gpu="h100", gpus_per_node=8, **settings):
        for package in ("accelerate", "peft", "bitsandbytes", framework):
            needs(importlib.util.find_spec(package), package)
        software, train = (
            {key: settings.pop(key) for key in section.model_fields if key in settings} for section in (Software, Train)
        )
        dp = ranks // math.prod(settings.get(axis, 1) for axis in ("tp", "cp", "pp"))
        batch = dp * MICRO_BATCHES * MICRO_BATCH_SIZE
        job = {
            "model": MODELS[model] | {"model_type": model.split()[0]},
            "cluster": {"gpu": gpu, "num_gpus": ranks, "gpus_per_node": gpus_per_node},
            "train": {"seq_len": SEQ_LEN, "global_batch_size": batch} | train,
            "software": {"framework": framework} | software,
            "layout": {"micro_batch_size": MICRO_BATCH_SIZE, "recompute": "none"} | settings,
        }
        return exported_folder(job, stored)

    return write


@pytest.fixture(scope="session")
def forked(loopback):
    """Runs a folder's train.py, or a script of `rank/`, on ranks that are forked to save the imports' time."""
    with ExitStack() as stack:
        forkers = {}

        def run(folder, script=None, ranks=None, **variables):
            if (package := _package(folder)) not in forkers:
                command, pipes = [sys.executable, RANK_FILES / "forker.py", package], subprocess.PIPE
                process = subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=loopback())
                forkers[package] = stack.enter_context(process)
            request = {
                "folder": str(folder.path),
                "ranks": ranks or folder.estimate.layout.num_gpus,
                "script": str(RANK_FILES / script) if script else "train.py",
                "environment": {"MASTER_PORT": loopback()["MASTER_PORT"]} | SETTINGS | variables,
            }
            print(json.dumps(request), file=forkers[package].stdin, flush=True)
            ended_well = json.loads(forkers[package].stdout.readline())
            log = "".join(file.read_text() for file in sorted(folder.path.glob("rank*.log")))
            return _run_in(folder.path, ended_well, log)

        yield run


@pytest.fixture(scope="session")
def launched(loopback):
    """Runs a folder's launch.sh once for each host, all on this machine."""

    def run(folder, hosts):
        environment = loopback() | {key: value for key, value in SETTINGS.items() if value}
        environment |= {"PYTHONPATH": str(RANK_FILES), "STAND_INS_FOR": _package(folder)}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        with (folder.path / "launch.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            started = [
                subprocess.Popen([folder.path / "launch.sh"], env=environment | {"NODE_RANK": str(host)}, **options)
                for host in range(hosts)
            ]
        try:
            statuses = [process.wait(timeout=400) for process in started]
        finally:
            for process in started:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)
        return _run_in(folder.path, not any(statuses), (folder.path / "launch.log").read_text())

    return run


@pytest.fixture(scope="session")
def trains_as_planned():
    def check(folder, run):
        layout, (stage,), stack = folder.estimate.layout, folder.estimate.stages, folder.workload.stack
        assert run.ended_well, run.log[-6000:]
        assert run.losses == pytest.approx([math.log(VOCABULARY)] * STEPS, rel=0.05)
        assert len(run.ranks) == layout.num_gpus
        optimized = (stage.memory_gib["optimizer"] - stage.master_weights_gib) * GIB / 8  # two fp32 moments each
        keeps_shards = layout.zero == 3 or (layout.zero and folder.workload.framework.name == "transformers")
        recomputed = 2 if layout.recompute == "full" else sum(layout.recompute_layers)
        dtype = {"bf16": "torch.bfloat16", "fp32": "torch.float32"}[folder.estimate.precision]
        for rank in run.ranks:
            planned = optimized if keeps_shards else stage.dense_params + stage.expert_params
            assert rank["parameters"] == pytest.approx(planned, abs=0.5)
            assert rank["optimized"] == pytest.approx(optimized, abs=8)  # DeepSpeed aligns its flat buffers
            assert all(0.005 < spread < 0.03 for spread in rank["spreads"])  # drawn, not left empty
            assert rank["passes"] == [STEPS * MICRO_BATCHES * (1 + (layer < recomputed)) for layer in range(2)]
            shapes = [(len(batch), len(batch[0])) for batch in rank["batches"]]
            assert shapes == [(MICRO_BATCH_SIZE, SEQ_LEN // layout.cp)] * STEPS * MICRO_BATCHES
            assert rank["learning_rate"] == float(SETTINGS["LEARNING_RATE"])
            assert rank["attention"] == ("sdpa" if stack.style.fused_attention else "eager")
            assert rank["returns_logits"] != stack.style.fused_loss
            assert bool(rank["compiled_graphs"]) == stack.compiled
            assert stack.style.fused_loss or rank["computes_in"] == dtype
        assert len({json.dumps(rank["batches"]) for rank in run.ranks}) == layout.dp * layout.cp
        # Replicas have stayed alike, though their data differed. Shards are not copies of each other.
        distinct = layout.tp * (layout.shard_size if keeps_shards else layout.ep)
        assert len({rank["checksum"] for rank in run.ranks}) == distinct

    return check


@pytest.fixture(scope="session")
def broken_rules():
    def names(folder):
        return [] if folder.estimate.launchable else [it.partition(":")[0] for it in folder.estimate.warnings]

    return names


@pytest.fixture(scope="session")
def learns():
    """For a run on `own_data`."""

    def check(run):
        assert run.ended_well, run.log[-6000:]
        assert run.losses[0] == pytest.approx(math.log(VOCABULARY), rel=0.1) and run.losses[-1] < run.losses[0] - 0.02

    return check


@pytest.fixture
def own_data(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"end": 0, "a": 1, "b": 2, "c": 3, "d": 4}, unk_token="end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("a b\n\nc d d\n")
    return {"DATA_PATH": str(tmp_path / "text.txt"), "TOKENIZER": str(tmp_path), "TRAIN_STEPS": "4"}
