"""Trains the model of config.json under accelerate, as accelerate.yaml and plan.json say. launch.sh starts it."""

from contextlib import nullcontext
from typing import Any

import splitting
import torch
import training
from accelerate import Accelerator
from accelerate.utils import convert_model_to_fp8_ao
from adapters import adapt_ends, adapt_layer
from batches import batches
from fused_loss import fuse_loss
from optimizers import clip_gradients, new_optimizers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from training import COMPUTE_DTYPE, PLAN

TRAINED_DTYPE = torch.float32 if PLAN.master_weights else COMPUTE_DTYPE  # also of gradients and the optimizer's state


def new_meshes(accelerator: Accelerator) -> tuple[Any, Any]:
    """The ranks, as the data and the model are split over them, and as FSDP2 shards over them."""
    if not torch.distributed.is_initialized():  # accelerate starts a single process without a group
        torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    kind, replicas = accelerator.device.type, accelerator.num_processes // PLAN.tp
    splits = init_device_mesh(kind, (replicas // PLAN.cp, PLAN.cp, PLAN.tp), mesh_dim_names=("dp", "cp", "tp"))
    shape = replicas // PLAN.shard_size, PLAN.shard_size, PLAN.tp
    return splits, init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard", "tp"))


def build_model(device: torch.device, mesh: Any) -> Any:
    """No rank holds more than one whole layer at a time. With a `mesh`, FSDP2 takes each layer and the root.

    `accelerator.prepare` would reduce in 16 bits, make units of the embedding and the head, and fill a whole model.
    """
    frozen_dtype = torch.float32 if PLAN.lora and PLAN.lora["base_dtype"] == "fp32" else COMPUTE_DTYPE
    with torch.device("meta"):
        model = training.new_model(frozen_dtype if PLAN.lora else TRAINED_DTYPE)
    for layer in training.drawn_layers(model, device):
        if PLAN.lora:
            adapt_layer(layer, TRAINED_DTYPE)
        if PLAN.precision == "fp8":
            from torchao.float8 import Float8LinearConfig

            convert_model_to_fp8_ao(layer, Float8LinearConfig.from_recipe_name(PLAN.fp8_recipe), fp8_takes)
        if PLAN.tp > 1:
            splitting.split_layer(layer, model.config, mesh["tp"])
        if mesh:
            shard(layer, mesh, reshard=PLAN.zero == 3)
    if PLAN.lora:
        adapt_ends(model, TRAINED_DTYPE)
    if PLAN.tp > 1:
        splitting.split_vocabulary(model, mesh["tp"])
    if PLAN.fused_loss:
        fuse_loss(model, mesh["tp"].get_group() if PLAN.tp > 1 else None)
    if mesh:
        shard(model, mesh, reshard=False)
    return model


def fp8_takes(linear: Any, _name: str) -> bool:
    return isinstance(linear, torch.nn.Linear) and linear.in_features % 16 == linear.out_features % 16 == 0


def shard(module: Any, mesh: Any, reshard: bool) -> None:
    fully_shard(
        module,
        mesh=mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"],
        reshard_after_forward=reshard,
        mp_policy=MixedPrecisionPolicy(param_dtype=COMPUTE_DTYPE, reduce_dtype=TRAINED_DTYPE),
        offload_policy=CPUOffloadPolicy(mesh.device_type != "cpu") if PLAN.offloads_state else OffloadPolicy(),
    )


def main() -> None:
    # `training.new_model` compiles each layer, and `build_model` converts it to fp8.
    precision = {"fp32": "no", "fp8": "bf16"}.get(PLAN.precision, PLAN.precision)
    accelerator = Accelerator(mixed_precision=precision, dynamo_backend="no")
    device, (splits, mesh) = accelerator.device, new_meshes(accelerator) if PLAN.zero else (None, None)
    torch.manual_seed(0)
    model = build_model(device, mesh)
    optimizers = [accelerator.prepare_optimizer(it) for it in new_optimizers(model)]
    if not PLAN.zero:
        model = accelerator.prepare_model(model)
    ranks = PLAN.tp * PLAN.cp
    data = batches(accelerator.process_index // ranks, accelerator.num_processes // ranks, device)

    def step() -> torch.Tensor:
        total = torch.zeros((), device=device)
        for remaining in reversed(range(PLAN.micro_batches)):
            # Shards are reduced after every micro-batch, and replicas after the last.
            if PLAN.zero:
                model.set_requires_all_reduce(not remaining)
            unsynced = accelerator.no_sync(model) if remaining and not PLAN.zero else nullcontext()
            with unsynced, splitting.own_tokens(next(data), splits) as batch:
                loss = model(**batch).loss / PLAN.micro_batches
                accelerator.backward(loss)
            total += loss.detach()
        accelerator.unscale_gradients()
        clip_gradients(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=PLAN.zero > 0)
        return total

    training.train(step, device)


if __name__ == "__main__":
    main()
    training.leave()
