"""The planned optimizer under accelerate: AdamW, its 8-bit form, or Muon beside it."""

from collections import defaultdict
from typing import Any

import torch
from training import LEARNING_RATE, PLAN, layers_of

MAX_GRADIENT_NORM = 1.0


def new_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    trained = [it for it in model.parameters() if it.requires_grad]
    if PLAN.optimizer_state_dtype == "int8":
        return [_adam_in_8_bits(trained)]
    optimizers: list[torch.optim.Optimizer] = []
    if PLAN.optimizer == "muon":  # for the layers' matrices, with updates as large as AdamW's
        matrices = dict.fromkeys(it for it in layers_of(model).parameters() if it.requires_grad and it.ndim == 2)
        optimizers.append(torch.optim.Muon(list(matrices), LEARNING_RATE, adjust_lr_fn="match_rms_adamw"))
        trained = [it for it in trained if it not in matrices]
    if trained:
        optimizers.append(torch.optim.AdamW([{"params": it} for it in _by_mesh(trained)], LEARNING_RATE, fused=True))
    return optimizers


def clip_gradients(model: Any) -> None:
    groups = _by_mesh([it for it in model.parameters() if it.grad is not None])
    norms: list[Any] = [torch.nn.utils.get_total_norm([it.grad for it in group]) for group in groups]
    norm = torch.stack([it.full_tensor() if hasattr(it, "full_tensor") else it for it in norms]).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, MAX_GRADIENT_NORM, norm)


def _by_mesh(parameters: list[Any]) -> list[list[Any]]:
    """Under tp, split and whole weights lie on different meshes, and no kernel takes both at once."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(groups.values())


def _adam_in_8_bits(parameters: list[Any]) -> torch.optim.Optimizer:
    """bitsandbytes knows no DTensor, so it is given this rank's shards."""
    from bitsandbytes.optim import AdamW8bit

    if not PLAN.zero:
        return AdamW8bit(parameters, LEARNING_RATE)
    shards = {it: it.detach().to_local() for it in parameters}
    optimizer = AdamW8bit([it for it in shards.values() if it.numel()], LEARNING_RATE)

    def move_gradients(*_: Any) -> None:
        for parameter, shard in shards.items():
            shard.grad, parameter.grad = None if parameter.grad is None else parameter.grad.to_local(), None

    optimizer.register_step_pre_hook(move_gradients)
    return optimizer
