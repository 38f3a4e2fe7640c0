"""DeepSpeed's JSON config, as at 0.20."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from ...models.frameworks.deepspeed import AUTOEP_PRESETS
from ...models.frameworks.zero import BUCKET_ELEMENTS
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload, features_of
from .common import Launch, Written, micro_batches, nodes, torchrun
from .hugging_face import model_notes, nested, script_launch, script_notes

FILE_NAME = "ds_config.json"


class Key(StrEnum):
    """Those that carry a plan. `meshplan import` reads the same."""

    GLOBAL_BATCH = "train_batch_size"
    MICRO_BATCH = "train_micro_batch_size_per_gpu"
    ACCUMULATION = "gradient_accumulation_steps"
    BF16 = "bf16.enabled"
    FP16 = "fp16.enabled"
    NO_MASTER_WEIGHTS = "bf16.bf16_master_weights_and_grads"
    BF16_STATE = "bf16.bf16_optimizer_states"
    GRADIENT_DTYPE = "data_types.grad_accum_dtype"
    REDUCED_DTYPE = "communication_data_type"
    CP_REDUCED_DTYPE = "seq_parallel_communication_data_type"
    OPTIMIZER = "optimizer.type"
    OWN_OPTIMIZER = "zero_allow_untested_optimizer"
    STAGE = "zero_optimization.stage"
    OVERLAP = "zero_optimization.overlap_comm"
    CONTIGUOUS = "zero_optimization.contiguous_gradients"
    REDUCE_BUCKET = "zero_optimization.reduce_bucket_size"
    GATHER_BUCKET = "zero_optimization.allgather_bucket_size"
    REDUCE_SCATTER = "zero_optimization.reduce_scatter"
    OPTIMIZER_DEVICE = "zero_optimization.offload_optimizer.device"
    OPTIMIZER_PINNED = "zero_optimization.offload_optimizer.pin_memory"
    OPTIMIZER_SHARE = "zero_optimization.offload_optimizer.ratio"
    WEIGHTS_DEVICE = "zero_optimization.offload_param.device"
    WEIGHTS_PINNED = "zero_optimization.offload_param.pin_memory"
    TP = "tensor_parallel.autotp_size"
    TP_OVERLAP = "tensor_parallel.tp_overlap_comm"
    SPLITS_EMBEDDING = "tensor_parallel.vocab_parallel_embedding"
    SPLITS_HEAD = "tensor_parallel.vocab_parallel_lm_head"
    TP_LOSS = "tensor_parallel.vocab_parallel_ce_backend"
    HAS_EP = "expert_parallel.enabled"
    EP = "expert_parallel.autoep_size"
    ETP = "expert_parallel.expert_tensor_parallel_size"
    DISPATCHER = "expert_parallel.comm_backend"
    DISPATCHED_TOKENS = "expert_parallel.comm_max_tokens_per_rank"
    EP_PRESET = "expert_parallel.preset_model"
    PP = "pipeline.stages"
    PP_CHECKPOINTS = "pipeline.activation_checkpoint_interval"
    SPLITS_CHECKPOINTS = "activation_checkpointing.partition_activations"
    HOST_CHECKPOINTS = "activation_checkpointing.cpu_checkpointing"


FUSED_TP_LOSS = "fused_linear"
Values = dict[str, Any]  # by dotted key


def write(workload: Workload, layout: Layout) -> Written:
    precision, optimizer = workload.train.precision, workload.stack.optimizer
    gradient_dtype = optimizer.gradient_dtype or precision
    values: Values = {
        # DeepSpeed checks it against all ranks, before it has made the tp or cp groups.
        Key.GLOBAL_BATCH: workload.train.global_batch_size if layout.tp * layout.cp == 1 else None,
        Key.MICRO_BATCH: layout.micro_batch_size,
        Key.ACCUMULATION: micro_batches(workload, layout),
        Key.BF16: precision == "bf16",
        Key.FP16: precision == "fp16",
        Key.GRADIENT_DTYPE: gradient_dtype,
        Key.REDUCED_DTYPE: gradient_dtype,
        **_optimizer(workload),
        **_zero(workload, layout),
        **_model_parallelism(workload, layout),
    }
    if not optimizer.master_weights:
        values |= {Key.NO_MASTER_WEIGHTS: True, Key.BF16_STATE: optimizer.state_dtype == "bf16"}
    if layout.cp > 1:  # it replaces communication_data_type, and would be fp32
        values[Key.CP_REDUCED_DTYPE] = gradient_dtype
    if layout.recompute == "full" or any(layout.recompute_layers):
        values |= {Key.SPLITS_CHECKPOINTS: False, Key.HOST_CHECKPOINTS: False}
    return Written(json.dumps(nested(values), indent=2) + "\n", list(_notes(workload, layout)))


def launch(workload: Workload, layout: Layout) -> Launch:
    return script_launch(workload, layout, f"{torchrun(workload, layout)} train.py", "train_deepspeed.py")


def _optimizer(workload: Workload) -> Values:
    """Only an optimizer that DeepSpeed builds gets its experts grouped. PyTorch's Adam needs no compiler at launch."""
    optimizer = workload.stack.optimizer
    if optimizer.state_dtype == "int8":  # the script brings it
        return {Key.OWN_OPTIMIZER: True}
    kernel = {} if workload.stack.offload.optimizer else {"torch_adam": True, "fused": True}
    return {Key.OPTIMIZER: "Muon" if optimizer.name == "muon" else "AdamW", "optimizer.params": kernel}


def _zero(workload: Workload, layout: Layout) -> Values:
    offload = workload.stack.offload
    values: Values = {
        Key.STAGE: layout.zero,
        Key.OVERLAP: workload.stack.dp_overlap,
        Key.CONTIGUOUS: True,
        Key.REDUCE_BUCKET: BUCKET_ELEMENTS,
        Key.GATHER_BUCKET: BUCKET_ELEMENTS,
    }
    if offload.optimizer:
        values |= {Key.OPTIMIZER_DEVICE: "cpu", Key.OPTIMIZER_PINNED: True, Key.OPTIMIZER_SHARE: offload.optimizer}
    if offload.weights:
        values |= {Key.WEIGHTS_DEVICE: "cpu", Key.WEIGHTS_PINNED: True}
    if workload.stack.optimizer.name == "muon" and layout.zero == 3:  # it needs whole gradients
        values[Key.REDUCE_SCATTER] = False
    return values


def _model_parallelism(workload: Workload, layout: Layout) -> Values:
    values = _autotp(workload, layout) if layout.tp > 1 else {}
    if layout.ep > 1:
        values |= {Key.HAS_EP: True, Key.EP: layout.ep, Key.ETP: 1}
        if features_of(workload, layout).dispatcher == "deepep":
            values |= {
                Key.DISPATCHER: "deepep",
                Key.DISPATCHED_TOKENS: layout.micro_batch_size * workload.train.seq_len,
            }
        values[Key.EP_PRESET] = AUTOEP_PRESETS.get(workload.model.family)
    if layout.pp > 1:
        values |= {Key.PP: layout.pp, Key.PP_CHECKPOINTS: int(layout.recompute == "full")}
    return values


def _autotp(workload: Workload, layout: Layout) -> Values:
    """Left to itself, AutoTP keeps an untied embedding whole, and gathers the logits of an untied head."""
    return {
        Key.TP: layout.tp,
        Key.TP_OVERLAP: workload.stack.tp_overlap,
        Key.SPLITS_EMBEDDING: True,
        Key.SPLITS_HEAD: True,
        Key.TP_LOSS: FUSED_TP_LOSS if workload.stack.style.fused_loss else "torch",
    }


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    hosts, per_host = nodes(workload, layout)
    stack = workload.stack
    yield f"Launch on {layout.num_gpus} GPUs: deepspeed --num_nodes {hosts} --num_gpus {per_host} train.py"
    yield from model_notes(workload)
    if stack.offload.optimizer:
        yield "DeepSpeed compiles its CPU Adam at the first launch, which needs a C++ compiler and ninja."
    yield "The train.py that `meshplan export --dir` writes does what follows. A script of your own must too."
    if stack.optimizer.state_dtype != "int8":
        yield f"In train.py: set optimizer.params.lr, and give deepspeed.initialize {FILE_NAME} and no optimizer."
    yield from (f"In train.py: {note[0].lower()}{note[1:]}" for note in script_notes(workload))
    if layout.cp > 1:
        yield f"In train.py: register UlyssesSPAttentionHF for {layout.cp} ranks, and pass its groups as mpu."
    if layout.recompute == "full":
        yield "In train.py: checkpoint every layer. The config alone does not."
    if any(layout.recompute_layers):
        yield f"In train.py: checkpoint this many whole layers, by stage: {list(layout.recompute_layers)}."
    if layout.pp > 1:
        yield f"In your own script: build a PipelineModule whose stages hold {list(layout.stage_layers)} layers."
    if stack.style.fused_loss and layout.tp == 1:
        yield "In train.py: use a fused cross-entropy."
    if stack.compiled:
        yield "In train.py: compile each layer."
