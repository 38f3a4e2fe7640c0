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
def tiny_folder(exported_folder, needs):
    """`settings` may be keys of `layout` and `software`, and `precision`."""

    def write(framework, model, ranks, *, stored=False, gpus_per_node=8, precision="bf16", **settings):
        for package in ("accelerate", framework):
            needs(importlib.util.find_spec(package), package)
        software = {key: settings.pop(key) for key in ("attention", "fused_loss", "compiled") if key in settings}
        dp = ranks // settings.get("tp", 1) // settings.get("pp", 1)
        batch = dp * MICRO_BATCHES * MICRO_BATCH_SIZE
        job = {
            "model": MODELS[model] | {"model_type": model.split()[0]},
            "cluster": {"gpu": "h100", "num_gpus": ranks, "gpus_per_node": gpus_per_node},
            "train": {"seq_len": SEQ_LEN, "global_batch_size": batch, "precision": precision},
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

        def run(folder, script=None, **variables):
            if (package := _package(folder)) not in forkers:
                command, pipes = [sys.executable, RANK_FILES / "forker.py", package], subprocess.PIPE
                process = subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=loopback())
                forkers[package] = stack.enter_context(process)
            request = {
                "folder": str(folder.path),
                "ranks": folder.estimate.layout.num_gpus,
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
            assert shapes == [(MICRO_BATCH_SIZE, SEQ_LEN)] * STEPS * MICRO_BATCHES
            assert rank["learning_rate"] == float(SETTINGS["LEARNING_RATE"])
            assert rank["attention"] == ("sdpa" if stack.style.fused_attention else "eager")
            assert rank["returns_logits"] != stack.style.fused_loss
            assert bool(rank["compiled_graphs"]) == stack.compiled
            assert stack.style.fused_loss or rank["computes_in"] == dtype
        assert len({json.dumps(rank["batches"]) for rank in run.ranks}) == layout.dp
        # Replicas have stayed alike, though their data differed. Shards are not copies of each other.
        distinct = layout.shard_size if keeps_shards else layout.tp * layout.ep
        assert len({rank["checksum"] for rank in run.ranks}) == distinct

    return check
