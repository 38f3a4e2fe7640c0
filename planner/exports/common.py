"""What the writers share."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ...models.architecture.model import Architecture
from ...models.base.errors import InputError
from ...models.layout.axes import axes_of
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload

Target = Literal["megatron", "torchtitan", "deepspeed", "accelerate", "trace"]


class Written(NamedTuple):
    text: str
    notes: list[str]  # what the file cannot say, and the user must do for the plan to hold
    environment: Mapping[str, str] = {}  # for every rank


class Setting(NamedTuple):
    """One of the user's own settings. It reaches the launch command and every rank as an environment variable."""

    name: str
    default: str
    meaning: str


class Launch(NamedTuple):
    """What a launch folder holds for one framework, beside the written settings and the scripts that all share."""

    files: Mapping[str, str]  # texts by file name
    # Bash, run in the folder on every host. It may read the settings, NODE_RANK, MASTER_ADDR and MASTER_PORT.
    command: str
    settings: tuple[Setting, ...]


def micro_batches(workload: Workload, layout: Layout) -> int:
    return int(axes_of(layout).micro_batches(workload.train.global_batch_size))


def nodes(workload: Workload, layout: Layout) -> tuple[int, int]:
    """Hosts, and GPUs on each."""
    per_host = workload.gpu.host_gpus
    while layout.num_gpus % per_host:
        per_host -= 1
    return layout.num_gpus // per_host, per_host


def torchrun(workload: Workload, layout: Layout) -> str:
    """The rendezvous is static, so that ranks follow the hosts' order as the plan assumes."""
    hosts, per_host = nodes(workload, layout)
    rendezvous = '--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"'
    return f"torchrun --nnodes {hosts} --nproc-per-node {per_host} {rendezvous}"


def allocator_environment(workload: Workload) -> dict[str, str]:
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if workload.stack.expandable_segments else {}


def fsdp_degrees(layout: Layout) -> tuple[int, int]:
    """FSDP2's replicate and shard degrees. Context-parallel ranks always shard too, so `shard_size` counts them."""
    shard = layout.shard_size // layout.cp if layout.zero else 1
    return layout.dp // shard, shard


def refuse_model(model: Architecture, refusal: InputError) -> str:
    """Raises the refusal of a model that a framework cannot build. A plan that was stored before models had `numerics`
    was exported then, so it still is: this returns its warning."""
    if model.numerics is not None:
        raise refusal
    return f"THIS TRAINS ANOTHER MODEL: {refusal.problem}. The plan is older than that check. {refusal.fix}"
