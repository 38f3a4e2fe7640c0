"""Jobs that users of Megatron and transformers ran. torchtitan's have a file of their own."""

import pytest

from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job


def test_megatron_native_loss_keeps_an_fp32_softmax():
    job = {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": "GH200_96G", "num_gpus": 56, "gpus_per_node": 4, "scaleout_gbps": 200},
        "train": {"seq_len": 8192, "global_batch_size": 336},
        "software": {"framework": "megatron", "tp_overlap": False},
        "layout": {"tp": 2, "micro_batch_size": 4},
    }
    assert estimate_job(load_job(job)).peak_allocated_gib == pytest.approx(42.45, rel=0.1)


@pytest.mark.parametrize(
    ("seq_len", "batch", "software", "layout"),
    [(2**20, 1, {"fused_loss": True}, {"cp": 8, "recompute": "full"}), (8192, 2, {}, {"tp": 2, "cp": 2})],
    ids=["trl's pull request 6845", "an axolotl example"],
)
def test_transformers_launches_with_cp_and_tp(estimate_of, seq_len, batch, software, layout):
    software = software | {"framework": "transformers"}
    assert estimate_of("qwen3-8b", 8, seq_len=seq_len, batch=batch, software=software, **layout).launchable
