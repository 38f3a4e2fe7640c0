"""Trains the model of config.json under accelerate, as accelerate.yaml and plan.json say. launch.sh starts it."""

from contextlib import nullcontext
from typing import Any

import torch
import training
from accelerate import Accelerator
from accelerate.utils import convert_model_to_fp8_ao
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from training import COMPUTE_DTYPE, PLAN

MAX_GRADIENT_NORM = 1.0


def new_model(accelerator: Accelerator, device: torch.device) -> Any:
    with device:
        model = training.new_model(torch.float32)
    if PLAN.fused_loss:
        training.fuse_loss(model)
    if PLAN.precision == "fp8":
        convert_model_to_fp8_ao(model, accelerator.ao_recipe_handler.config, module_filter_func=None)
    return model


def sharded_model(accelerator: Accelerator) -> Any:
    """FSDP2 on each layer and at the root, with gradients reduced in fp32. No rank makes more than its shards.

    `accelerator.prepare` would reduce in 16 bits, make units of the embedding and the head, and fill a whole model.
    """
    if not torch.distributed.is_initialized():  # accelerate starts a single process without a group
        torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    shape = accelerator.num_processes // PLAN.shard_size, PLAN.shard_size
    mesh = init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("replicate", "shard"))
    mesh = mesh if shape[0] > 1 else mesh["shard"]
    policy = MixedPrecisionPolicy(param_dtype=COMPUTE_DTYPE, reduce_dtype=torch.float32)
    model = new_model(accelerator, torch.device("meta"))
    for layer in training.layers_of(model):
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=PLAN.zero == 3)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    model.to_empty(device=accelerator.device)
    model.tie_weights()
    # On a GPU, DTensor draws each shard from one seed. Elsewhere, only the seed tells shards apart.
    torch.manual_seed(mesh.get_local_rank("shard") if accelerator.device.type == "cpu" else 0)
    model.initialize_weights()
    return model


def main() -> None:
    accelerator = Accelerator(dynamo_backend="no")  # `training.new_model` compiles each layer
    torch.manual_seed(0)
    if PLAN.zero:
        model = sharded_model(accelerator)
    else:
        model = accelerator.prepare_model(new_model(accelerator, accelerator.device))
    optimizer = accelerator.prepare_optimizer(torch.optim.AdamW(model.parameters(), training.LEARNING_RATE, fused=True))
    data = training.batches(accelerator.process_index, accelerator.num_processes, accelerator.device)

    def step() -> torch.Tensor:
        total = torch.zeros((), device=accelerator.device)
        for remaining in reversed(range(PLAN.micro_batches)):
            # Shards are reduced after every micro-batch, and replicas after the last.
            if PLAN.zero:
                model.set_requires_all_reduce(not remaining)
            with accelerator.no_sync(model) if remaining and not PLAN.zero else nullcontext():
                loss = model(**next(data)).loss / PLAN.micro_batches
                accelerator.backward(loss)
            total += loss.detach()
        accelerator.unscale_gradients()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=PLAN.zero > 0)
        return total

    training.train(step, accelerator.device)


if __name__ == "__main__":
    main()
    training.leave()
