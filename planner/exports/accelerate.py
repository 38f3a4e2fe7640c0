"""Hugging Face Accelerate's launch config for FSDP2, as at 1.16."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import yaml

from ...models.layout.layout import Layout
from ...models.workload.workload import Workload, features_of
from .common import Launch, Written, fsdp_degrees, micro_batches, nodes
from .hugging_face import model_notes, nested, script_launch, script_notes, script_plan

FILE_NAME = "accelerate.yaml"
PLAN_COMMENT = "# For `meshplan import`, the script's part of the plan: "
ROTATIONS = {"ring": "alltoall", "all_gather": "allgather"}  # by cp_kind


class Key(StrEnum):
    """Those that carry a plan. `meshplan import` reads the same."""

    HOSTS = "num_machines"
    RANKS = "num_processes"
    PRECISION = "mixed_precision"
    COMPILER = "dynamo_config.dynamo_backend"
    COMPILES_LAYERS = "dynamo_config.dynamo_use_regional_compilation"
    ENGINE = "distributed_type"
    FSDP_VERSION = "fsdp_config.fsdp_version"
    WRAPS = "fsdp_config.fsdp_auto_wrap_policy"
    RESHARDS = "fsdp_config.fsdp_reshard_after_forward"
    CHECKPOINTS = "fsdp_config.fsdp_activation_checkpointing"
    OFFLOADS = "fsdp_config.fsdp_offload_params"
    REPLICATE = "parallelism_config.parallelism_config_dp_replicate_size"
    SHARD = "parallelism_config.parallelism_config_dp_shard_size"
    TP = "parallelism_config.parallelism_config_tp_size"
    CP = "parallelism_config.parallelism_config_cp_size"
    ROTATION = "parallelism_config.parallelism_config_cp_comm_strategy"
    FP8_BACKEND = "fp8_config.backend"


def write(workload: Workload, layout: Layout) -> Written:
    precision, compiled = workload.train.precision, workload.stack.compiled
    values = {
        "compute_environment": "LOCAL_MACHINE",
        Key.HOSTS: nodes(workload, layout)[0],
        Key.RANKS: layout.num_gpus,
        "machine_rank": 0,
        "rdzv_backend": "static",
        Key.PRECISION: "no" if precision == "fp32" else precision,
        Key.COMPILER: "INDUCTOR" if compiled else "NO",
        Key.COMPILES_LAYERS: compiled or None,
        **_parallelism(workload, layout),
        Key.FP8_BACKEND: "AO" if precision == "fp8" else None,
    }
    notes = list(_notes(workload, layout))
    comments = "".join(f"# {note}\n" for note in notes)
    plan = f"{PLAN_COMMENT}{json.dumps(script_plan(workload, layout))}\n"
    # The model's notes may quote the user's text, so they stay out of the file.
    return Written(comments + yaml.safe_dump(nested(values), sort_keys=False) + plan, [*notes, *model_notes(workload)])


def launch(workload: Workload, layout: Layout) -> Launch:
    rendezvous = '--machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT"'
    command = f"accelerate launch --config_file {FILE_NAME} {rendezvous} train.py"
    return script_launch(workload, layout, command, "train_accelerate.py", "splitting.py", "optimizers.py")


def _parallelism(workload: Workload, layout: Layout) -> dict[str, Any]:
    (replicate, shard), precision = fsdp_degrees(layout), workload.train.precision
    rotation = ROTATIONS.get(features_of(workload, layout).full_cp_kind, ROTATIONS["all_gather"])
    if shard * layout.cp == 1:  # Accelerate refuses FSDP2 with nothing to shard over
        return {Key.ENGINE: "MULTI_GPU" if layout.num_gpus > 1 else "NO"}
    return {
        Key.ENGINE: "FSDP",
        Key.FSDP_VERSION: 2,
        Key.WRAPS: "TRANSFORMER_BASED_WRAP",
        Key.RESHARDS: layout.zero == 3,
        Key.CHECKPOINTS: layout.recompute == "full",
        Key.OFFLOADS: bool(workload.stack.offload.weights),
        "fsdp_config.fsdp_cpu_ram_efficient_loading": precision != "fp8",  # accelerate refuses it with torchao
        "fsdp_config.fsdp_state_dict_type": "SHARDED_STATE_DICT",
        Key.REPLICATE: replicate,
        Key.SHARD: shard,
        Key.TP: layout.tp,
        Key.CP: layout.cp,
        Key.ROTATION: rotation if layout.cp > 1 else None,
    }


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    ranks = " --machine_rank RANK --main_process_ip HOST --main_process_port PORT"
    launch = f"accelerate launch --config_file {FILE_NAME}{ranks if nodes(workload, layout)[0] > 1 else ''} train.py"
    yield f"Launch on {layout.num_gpus} GPUs: {launch}"
    yield "The train.py that `meshplan export --dir` writes does what follows. A script of your own must too."
    arguments = [
        f"--per_device_train_batch_size {layout.micro_batch_size}",
        f"--gradient_accumulation_steps {micro_batches(workload, layout)}",
    ]
    optimizer, lora = workload.stack.optimizer, workload.stack.lora
    if optimizer.name == "adam":
        arguments.append(f"--optim {'adamw_bnb_8bit' if optimizer.state_dtype == 'int8' else 'adamw_torch_fused'}")
    if steps := workload.train.total_steps:
        arguments.append(f"--max_steps {steps}")
    if layout.recompute == "full" and fsdp_degrees(layout)[1] * layout.cp == 1:
        arguments.append("--gradient_checkpointing")
    yield f"Training arguments: {' '.join(arguments)}"
    yield from script_notes(workload)
    dtype = "torch.float32" if optimizer.master_weights or workload.train.precision == "fp32" else "torch.bfloat16"
    yield f"Keep the {'adapters' if lora else 'model'} in {dtype}."
    if optimizer.name == "muon":
        yield "Use torch.optim.Muon for the layers' matrices, and fused AdamW for the rest."
    if layout.tp > 1:
        yield "Split the layers by the model's tp plan, and the embedding and the head by vocabulary."
    if workload.train.precision == "fp8":
        yield f"Convert the layers with torchao's {workload.stack.style.fp8_recipe} recipe."
        if not workload.stack.compiled:
            yield "Without software.compiled, torchao casts in many small kernels, and fp8 is slower than bf16."
    if layout.zero:
        yield f"Call fully_shard on each layer and then on the model, with reduce_dtype={dtype}, before prepare."
    if micro_batches(workload, layout) > 1 and fsdp_degrees(layout)[1] > 1:
        yield "Set sync_each_batch=True in accelerator_config's gradient_accumulation_kwargs, or gradients stay whole."
    if workload.stack.style.fused_loss:
        yield "Use a fused cross-entropy, such as Liger's."
    if (
        workload.model.experts
        and not (layout.zero or lora)
        and optimizer.master_weights
        and workload.train.precision != "fp32"
    ):
        yield "Without sharding, transformers runs the experts in fp32: they take more time and memory than estimated."
