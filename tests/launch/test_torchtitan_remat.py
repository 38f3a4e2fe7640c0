"""What a layer keeps under each of torchtitan 0.4's policies, measured in torchtitan itself on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.graph.tensors import Tokens
from meshplan.models.layout.axes import axes_of

PYTHON = Path(sys.prefix) / "torchtitan" / "bin" / "python"
SEQ_LEN = 128
SMALL = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 96}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "deepseek_v3": EXPERTS | LATENT | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0},
}


@pytest.mark.parametrize("family", MODELS)
def test_a_layer_keeps_what_the_default_remat_keeps(family, needs, exported_folder):
    needs(PYTHON.exists(), "torchtitan's environment")
    folder = exported_folder(
        {
            "model": {"model_type": family} | SMALL | MODELS[family],
            "cluster": {"gpu": "h100", "num_gpus": 1},
            "train": {"seq_len": SEQ_LEN, "global_batch_size": 1},
            "software": {"framework": "torchtitan"},
            "layout": {"recompute": "selective"},
        }
    )
    command = [PYTHON, Path(__file__).parent / "torchtitan_cpu" / "retained.py", folder.path]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, env=environment, cwd=folder.path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]

    setup, axes = folder.workload.setup, axes_of(folder.estimate.layout)
    kept = setup.retention(setup.blocks.layers[-1], setup.stack.policy(axes.micro.recompute)).kept
    ours = Tokens(SCALARS, SEQ_LEN, axes).bytes_of(kept) / SEQ_LEN
    assert ours == pytest.approx(float(done.stdout.split()[-1]), rel=0.03)
