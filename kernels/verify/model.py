"""The model of one rank, with random weights."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..extra import torch
from .peers import LocalAllGather, LocalReduceScatter

COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WEIGHT_SCALE = 0.02
# Random layers add much the same vector to every token. Unless embeddings outweigh it, all tokens pick one expert.
MOE_EMBEDDING_SCALE = 10.0


class NoFusedAttention(ValueError):
    """The model's attention has something that SDPA lacks, such as sinks."""


@dataclass(frozen=True)
class RankSpec:
    config: dict[str, Any]  # a Hugging Face config.json
    seq_len: int
    ranks: int
    shard_size: int
    micro_batch_size: int = 1
    micro_batches: int = 1
    reshard: bool = True  # free the gathered weights after forward: ZeRO-3, as against ZeRO-2
    ddp: bool = False  # no FSDP2: whole fp32 weights under autocast, as accelerate runs ZeRO stage 0
    recompute: bool = False
    precision: str = "bf16"
    fused_attention: bool = True
    compiled: bool = False


def build_model(spec: RankSpec, device: torch.device, all_gather: LocalAllGather) -> Any:
    """fp32 shards, with FSDP2 on each layer and at the root, unless `ddp`. Only this rank's share ever takes memory."""
    config = transformers.AutoConfig.for_model(**{**spec.config, "use_cache": False})
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if spec.fused_attention and not model_class._supports_sdpa:
        problem = f"transformers {transformers.__version__} cannot run {config.model_type} on PyTorch's fused attention"
        raise NoFusedAttention(problem)
    attention = "sdpa" if spec.fused_attention else "eager"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.float32
        )
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    layers = next(layers for layers in lists if len(layers) == config.num_hidden_layers)
    if spec.recompute:
        # transformers has renamed it, and will drop the old name.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    if spec.compiled:
        for layer in layers:
            layer.compile()
    if not spec.ddp:
        _shard(model, layers, spec, device, all_gather)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.to_empty(device=device)
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    _fill(model)
    if spec.ddp and spec.precision != "fp32":
        model.forward = torch.autocast(device.type, COMPUTE_DTYPES[spec.precision])(model.forward)
    if spec.ddp and spec.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        model.register_comm_hook(None, noop_hook)  # the fake group would return nothing for the buckets
    return model.train()


def _shard(model: Any, layers: Any, spec: RankSpec, device: torch.device, all_gather: LocalAllGather) -> None:
    if spec.shard_size < spec.ranks:
        shape = spec.ranks // spec.shard_size, spec.shard_size
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device.type, (spec.ranks,))
    policy = MixedPrecisionPolicy(param_dtype=COMPUTE_DTYPES[spec.precision], reduce_dtype=torch.float32)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=spec.reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    for module in (*layers, model):
        module.set_custom_all_gather(all_gather)
        module.set_custom_reduce_scatter(LocalReduceScatter())


def _local(parameter: Any) -> torch.Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


@torch.no_grad()
def _fill(model: Any) -> None:
    for name, parameter in model.named_parameters():
        shard = _local(parameter)
        if name.endswith("bias"):
            shard.zero_()
        elif parameter.ndim == 1:
            shard.fill_(1)
        else:
            shard.normal_(std=WEIGHT_SCALE)
    if any("experts" in name for name, _ in model.named_parameters()):
        _local(model.get_input_embeddings().weight).normal_(std=MOE_EMBEDDING_SCALE)
    for name, buffer in model.named_buffers():
        # Rotary frequencies and scales may be anything; a router's balancing bias must favour no expert.
        if not buffer.is_floating_point():
            buffer.fill_(1)
        elif name.endswith("bias"):
            buffer.zero_()
        else:
            buffer.uniform_(0.5, 1)
