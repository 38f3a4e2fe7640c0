"""Trains the model of config.json under DeepSpeed, as ds_config.json and plan.json say. launch.sh starts it."""

import json
from functools import partial
from typing import Any

import deepspeed
import torch
import training
from adapters import adapt_ends, adapt_layer
from batches import batches
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from fused_loss import fuse_loss
from training import COMPUTE_DTYPE, FOLDER, LEARNING_RATE, PLAN
from transformers.integrations.deepspeed import HfDeepSpeedConfig


def build_model(config: dict[str, Any], device: torch.device) -> Any:
    """No rank makes more of the model than it keeps."""
    if PLAN.lora:
        return adapted_model(config, device)
    if PLAN.zero == 3:
        _partitions_while_alive = HfDeepSpeedConfig(config)
        return training.new_model(COMPUTE_DTYPE)
    if "tensor_parallel" in config or "expert_parallel" in config:
        return hollow_model(device)
    with device:
        return training.new_model(COMPUTE_DTYPE)


def adapted_model(config: dict[str, Any], device: torch.device) -> Any:
    """A layer is quantized and adapted while it is whole, and at stage 3 partitioned before the next is drawn."""
    with torch.device("meta"):
        model = training.new_model(COMPUTE_DTYPE)
    for layer in training.drawn_layers(model, device):
        adapt_layer(layer, COMPUTE_DTYPE)
        if PLAN.zero == 3:
            deepspeed.zero.Init(module=layer, config_dict_or_path=config)
    adapt_ends(model, COMPUTE_DTYPE)
    return model


def hollow_model(device: torch.device) -> Any:
    """AutoTP and AutoEP cut up a whole model. So each matrix is a view of one zero, and is drawn after they have."""
    with torch.device("meta"):
        model = training.new_model(COMPUTE_DTYPE)
    model._apply(lambda tensor: tensor if tensor.ndim > 1 else torch.empty_like(tensor, device=device))
    model.initialize_weights()
    model._apply(lambda it: torch.zeros((), dtype=it.dtype, device=device).expand(it.shape) if it.is_meta else it)
    model.tie_weights()

    def draw_matrices(*_: Any) -> None:
        torch.manual_seed(torch.distributed.get_rank())
        for matrix in (parameter for parameter in model.parameters() if parameter.ndim > 1):
            matrix.data = matrix.new_empty(matrix.shape).normal_(std=model.config.initializer_range)

    # The engine calls this after it has cut the model, and before it copies weights to replicas and the optimizer.
    model.set_deepspeed_parallelism = draw_matrices
    return model


def new_engine(config: dict[str, Any], device: torch.device) -> Any:
    groups, optimizer = None, None
    if PLAN.cp > 1:  # replaces transformers' attention
        shape = PLAN.cp, PLAN.micro_batch_size, PLAN.seq_len
        groups = UlyssesSPAttentionHF.register_with_transformers(str(FOLDER), PLAN.attention, *shape, False)
    model = build_model(config, device)
    if PLAN.fused_loss and PLAN.tp == 1:  # under AutoTP, ds_config.json chooses the loss
        fuse_loss(model)
    if PLAN.optimizer_state_dtype == "int8":
        from bitsandbytes.optim import AdamW8bit

        optimizer = partial(AdamW8bit, lr=LEARNING_RATE)
    else:
        config["optimizer"]["params"]["lr"] = LEARNING_RATE
    engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=optimizer, mpu=groups)
    if PLAN.tp > 1 and not PLAN.fused_loss:
        # AutoTP's loss peaks in forward, where it would hold the 16-bit logits beside their fp32 copy.
        model.get_output_embeddings().register_forward_hook(lambda _module, _inputs, logits: logits.float())
    return engine


def main() -> None:
    config = json.loads((FOLDER / "ds_config.json").read_text())
    if "pipeline" in config:
        raise SystemExit("This script has no PipelineModule, which DeepSpeed's pipeline needs. Search again.")
    deepspeed.init_distributed()
    accelerator, local_rank = deepspeed.get_accelerator(), deepspeed.comm.get_local_rank()
    accelerator.set_device(local_rank)
    device = torch.device(accelerator.device_name(local_rank))
    torch.manual_seed(0)
    engine = new_engine(config, device)
    rank, ranks = torch.distributed.get_rank(), PLAN.tp * PLAN.cp
    data = batches(rank // ranks, torch.distributed.get_world_size() // ranks, device)

    def step() -> torch.Tensor:
        total = torch.zeros((), device=device)
        for _ in range(PLAN.micro_batches):
            batch = {name: it.chunk(PLAN.cp, 1)[rank % PLAN.cp].contiguous() for name, it in next(data).items()}
            loss = engine(**batch).loss
            engine.backward(loss / PLAN.cp)  # the engine sums the gradients of a sequence's parts
            engine.step()  # updates after the last micro-batch only
            total += loss.detach()
        return total / PLAN.micro_batches

    training.train(step, device)


if __name__ == "__main__":
    main()
    training.leave()
