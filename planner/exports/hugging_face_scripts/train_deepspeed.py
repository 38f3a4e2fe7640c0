"""Trains the model of config.json under DeepSpeed, as ds_config.json and plan.json say. launch.sh starts it."""

import json
from typing import Any

import deepspeed
import torch
import training
from training import COMPUTE_DTYPE, FOLDER, PLAN
from transformers.integrations.deepspeed import HfDeepSpeedConfig


def build_model(config: dict[str, Any], device: torch.device) -> Any:
    """No rank makes more of the model than it keeps."""
    if config["zero_optimization"]["stage"] == 3:
        _partitions_while_alive = HfDeepSpeedConfig(config)
        return training.new_model(COMPUTE_DTYPE)
    if "tensor_parallel" in config or "expert_parallel" in config:
        return hollow_model(device)
    with device:
        return training.new_model(COMPUTE_DTYPE)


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


def main() -> None:
    config = json.loads((FOLDER / "ds_config.json").read_text())
    if "pipeline" in config:
        raise SystemExit("This script has no PipelineModule, which DeepSpeed's pipeline needs. Search again.")
    config["optimizer"]["params"]["lr"] = training.LEARNING_RATE
    deepspeed.init_distributed()
    accelerator, local_rank = deepspeed.get_accelerator(), deepspeed.comm.get_local_rank()
    accelerator.set_device(local_rank)
    device = torch.device(accelerator.device_name(local_rank))
    torch.manual_seed(0)
    model = build_model(config, device)
    if PLAN.fused_loss and "tensor_parallel" not in config:  # under AutoTP, ds_config.json chooses the loss
        training.fuse_loss(model)
    engine, *_ = deepspeed.initialize(model=model, config=config)
    if "tensor_parallel" in config and not PLAN.fused_loss:
        # AutoTP's loss peaks in forward, where it would hold the 16-bit logits beside their fp32 copy.
        model.get_output_embeddings().register_forward_hook(lambda _module, _inputs, logits: logits.float())
    data = training.batches(engine.data_parallel_group.rank(), engine.dp_world_size, device)

    def step() -> torch.Tensor:
        total = torch.zeros((), device=device)
        for _ in range(PLAN.micro_batches):
            loss = engine(**next(data)).loss
            engine.backward(loss)
            engine.step()  # updates after the last micro-batch only
            total += loss.detach()
        return total / PLAN.micro_batches

    training.train(step, device)


if __name__ == "__main__":
    main()
    training.leave()
