"""What the server and its workers do first. Workers import this, so it does without FastAPI."""

from ...models.inputs.jobs import load_job
from ...models.inputs.workloads import estimate_job

_WARM_UP_JOB = {
    "model": {"model_type": "llama", "num_hidden_layers": 2},
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 2},
    "train": {"seq_len": 512, "global_batch_size": 4},
    "layout": {"pp": 2},
}


def warm_up() -> None:
    """Loads the engine and its compiled timeline, so that the first request does not wait for them."""
    estimate_job(load_job(_WARM_UP_JOB, allow_files=False))
