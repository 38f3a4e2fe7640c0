"""What the server and its workers both ask of the engine. Workers import this, so it does without FastAPI."""

from ...models.estimate import estimate_job
from ...models.job import Job
from ...models.workload import Workload, workload_of
from .. import api

_WARM_UP_JOB = {
    "model": {"model_type": "llama", "num_hidden_layers": 2},
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 2},
    "train": {"seq_len": 512, "global_batch_size": 4},
    "layout": {"pp": 2},
}


def active_workload(job: Job, db: api.Database) -> Workload:
    """With the database's active cost table."""
    name = job.cluster.gpus[0].name
    return workload_of(job, table=api.active_tables(db, [name]).get(name))


def warm_up() -> None:
    """Loads the engine and its compiled timeline, so that the first request does not wait for them."""
    estimate_job(api.load_job(_WARM_UP_JOB, allow_files=False))
