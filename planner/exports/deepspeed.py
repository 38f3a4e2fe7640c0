"""DeepSpeed's JSON config, as at 0.20."""

import json
from collections.abc import Iterator
from typing import Any

from ...models.frameworks.deepspeed import AUTOEP_PRESETS
from ...models.frameworks.zero import BUCKET_ELEMENTS
from ...models.layout.layout import Layout
from ...models.workload.workload import Workload, features_of
from .common import Launch, Written, micro_batches, nodes, torchrun
from .hugging_face import model_notes, script_launch, script_notes

FILE_NAME = "ds_config.json"


def write(workload: Workload, layout: Layout) -> Written:
    precision, optimizer = workload.train.precision, workload.stack.optimizer
    gradient_dtype = optimizer.gradient_dtype or precision
    config: dict[str, Any] = {
        "train_batch_size": workload.train.global_batch_size,
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_accumulation_steps": micro_batches(workload, layout),
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "data_types": {"grad_accum_dtype": gradient_dtype},
        "communication_data_type": gradient_dtype,
        **_optimizer(workload),
        "zero_optimization": _zero(workload, layout),
        **dict(_model_parallelism(workload, layout)),
    }
    if not optimizer.master_weights:
        config["bf16"]["bf16_master_weights_and_grads"] = True
        config["bf16"]["bf16_optimizer_states"] = optimizer.state_dtype == "bf16"
    if layout.cp > 1:  # it replaces communication_data_type, and would be fp32
        config["seq_parallel_communication_data_type"] = gradient_dtype
    if layout.tp * layout.cp > 1:  # DeepSpeed checks it against all ranks, before it has made the tp or cp groups
        del config["train_batch_size"]
    if layout.recompute == "full" or any(layout.recompute_layers):
        config["activation_checkpointing"] = {"partition_activations": False, "cpu_checkpointing": False}
    return Written(json.dumps(config, indent=2) + "\n", list(_notes(workload, layout)))


def launch(workload: Workload, layout: Layout) -> Launch:
    return script_launch(workload, layout, f"{torchrun(workload, layout)} train.py", "train_deepspeed.py")


def _optimizer(workload: Workload) -> dict[str, Any]:
    """Only an optimizer that DeepSpeed builds gets its experts grouped. PyTorch's Adam needs no compiler at launch."""
    optimizer = workload.stack.optimizer
    if optimizer.state_dtype == "int8":  # the script brings it
        return {"zero_allow_untested_optimizer": True}
    kernel = {} if workload.stack.offload.optimizer else {"torch_adam": True, "fused": True}
    return {"optimizer": {"type": "Muon" if optimizer.name == "muon" else "AdamW", "params": kernel}}


def _zero(workload: Workload, layout: Layout) -> dict[str, Any]:
    offload, host = workload.stack.offload, {"device": "cpu", "pin_memory": True}
    zero: dict[str, Any] = {
        "stage": layout.zero,
        "overlap_comm": workload.stack.dp_overlap,
        "contiguous_gradients": True,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }
    if offload.optimizer:
        zero["offload_optimizer"] = host | {"ratio": offload.optimizer}
    if offload.weights:
        zero["offload_param"] = host
    if workload.stack.optimizer.name == "muon" and layout.zero == 3:  # it needs whole gradients
        zero["reduce_scatter"] = False
    return zero


def _model_parallelism(workload: Workload, layout: Layout) -> Iterator[tuple[str, Any]]:
    if layout.tp > 1:
        yield "tensor_parallel", _autotp(workload, layout)
    if layout.ep > 1:
        autoep: dict[str, Any] = {"enabled": True, "autoep_size": layout.ep, "expert_tensor_parallel_size": 1}
        if features_of(workload, layout).dispatcher == "deepep":
            tokens = layout.micro_batch_size * workload.train.seq_len
            autoep |= {"comm_backend": "deepep", "comm_max_tokens_per_rank": tokens}
        preset = AUTOEP_PRESETS.get(workload.model.family)
        yield "expert_parallel", autoep | ({"preset_model": preset} if preset else {})
    if layout.pp > 1:
        yield "pipeline", {"stages": layout.pp, "activation_checkpoint_interval": int(layout.recompute == "full")}


def _autotp(workload: Workload, layout: Layout) -> dict[str, Any]:
    """Left to itself, AutoTP keeps an untied embedding whole, and gathers the logits of an untied head."""
    return {
        "autotp_size": layout.tp,
        "tp_overlap_comm": workload.stack.tp_overlap,
        "vocab_parallel_embedding": True,
        "vocab_parallel_lm_head": True,
        "vocab_parallel_ce_backend": "fused_linear" if workload.stack.style.fused_loss else "torch",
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
