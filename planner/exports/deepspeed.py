"""DeepSpeed's JSON config, as at 0.20."""

import json
from collections.abc import Iterator
from typing import Any

from ...models.frameworks.deepspeed import BUCKET_ELEMENTS
from ...models.layout import Layout
from ...models.workload import Workload
from .common import Written, environment_note, micro_batches, nodes

FILE_NAME = "ds_config.json"


def write(workload: Workload, layout: Layout) -> Written:
    precision = workload.train.precision
    config: dict[str, Any] = {
        "train_batch_size": workload.train.global_batch_size,
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_accumulation_steps": micro_batches(workload, layout),
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "data_types": {"grad_accum_dtype": precision},
        "zero_optimization": _zero(workload, layout),
        **dict(_model_parallelism(workload, layout)),
    }
    if layout.recompute == "full" or any(layout.recompute_layers):
        config["activation_checkpointing"] = {"partition_activations": False, "cpu_checkpointing": False}
    return Written(json.dumps(config, indent=2) + "\n", list(_notes(workload, layout)))


def _zero(workload: Workload, layout: Layout) -> dict[str, Any]:
    return {
        "stage": layout.zero,
        "overlap_comm": bool(workload.software.dp_overlap),
        "contiguous_gradients": True,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }


def _model_parallelism(workload: Workload, layout: Layout) -> Iterator[tuple[str, Any]]:
    if layout.tp > 1:
        yield "tensor_parallel", {"autotp_size": layout.tp, "tp_overlap_comm": bool(workload.software.tp_overlap)}
    if layout.ep > 1:
        yield "expert_parallel", {"enabled": True, "autoep_size": layout.ep, "expert_tensor_parallel_size": 1}
    if layout.pp > 1:
        yield "pipeline", {"stages": layout.pp, "activation_checkpoint_interval": int(layout.recompute == "full")}


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    hosts, per_host = nodes(workload, layout)
    software = workload.software
    yield f"Launch on {layout.num_gpus} GPUs: deepspeed --num_nodes {hosts} --num_gpus {per_host} train.py"
    yield from environment_note(workload)
    yield f"In train.py: pass {FILE_NAME} and an Adam optimizer to deepspeed.initialize."
    yield f"In train.py: use sequences of {workload.train.seq_len} tokens and {software.attention} attention."
    if layout.recompute == "full":
        yield "In train.py: checkpoint every layer. The config alone does not."
    if any(layout.recompute_layers):
        yield f"In train.py: checkpoint this many whole layers, by stage: {list(layout.recompute_layers)}."
    if layout.pp > 1:
        yield f"In train.py: build a PipelineModule whose stages hold {list(layout.stage_layers)} layers."
    if software.fused_loss:
        yield "In train.py: use a fused cross-entropy."
    if software.compiled:
        yield "In train.py: call engine.compile()."
