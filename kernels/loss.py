"""Cross-entropy that never holds a float32 copy of the logits."""

from typing import Any, Literal

from .dispatch import Backend, check_device, check_float, kernel_op, uses_triton, widen
from .extra import torch

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    backend: Backend = None,
) -> torch.Tensor:
    """The float32 loss of `logits` [..., V] for the classes in `target` [...]. The logits are left as they are.

    Tokens whose target is `ignore_index` have no loss and do not count towards the mean. Any other target outside
    the vocabulary makes that token's loss and gradient NaN: raising would mean waiting for the device.
    """
    if logits.dim() < 2 or logits.shape[-1] < 1 or target.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits must be [..., vocabulary] and target [...], not {list(logits.shape)} and {list(target.shape)}"
        )
    if target.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"target must be int32 or int64, not {target.dtype}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    check_float("logits", logits, backend)
    check_device("target", target, logits.device)
    if not uses_triton(logits, backend):
        return cross_entropy_reference(logits, target, ignore_index, reduction)
    losses = _CrossEntropy.apply(logits.flatten(0, -2), target.flatten(), ignore_index)
    return _reduce(losses.view(target.shape), target, ignore_index, reduction)


def cross_entropy_reference(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, reduction: Reduction = "mean"
) -> torch.Tensor:
    """`cross_entropy` in plain PyTorch, with the float32 copy."""
    counted = target != ignore_index
    known = (target >= 0) & (target < logits.shape[-1])
    log_probabilities = torch.where(counted[..., None], widen(logits), 0.0).log_softmax(dim=-1)
    picked = log_probabilities.gather(-1, torch.where(known, target, 0).long()[..., None])[..., 0]
    losses = torch.where(counted, -picked * torch.where(known | ~counted, 1.0, torch.nan), 0.0)
    return _reduce(losses, target, ignore_index, reduction)


def _reduce(losses: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: Reduction) -> torch.Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


@kernel_op("loss")
def _cross_entropy_forward(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The losses, and each row's largest logit and log of its sum of exponentials below that."""
    n_rows = logits.shape[0]
    return logits.new_empty(n_rows, dtype=torch.float32), logits.new_empty((n_rows, 2), dtype=torch.float32)


@kernel_op("loss")
def _cross_entropy_backward(
    logits: torch.Tensor, target: torch.Tensor, statistics: torch.Tensor, grad: torch.Tensor, ignore_index: int
) -> torch.Tensor:
    return logits.new_empty(logits.shape)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
        losses, statistics = _cross_entropy_forward(logits, target, ignore_index)
        ctx.save_for_backward(logits, target, statistics)
        ctx.ignore_index = ignore_index
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        logits, target, statistics = ctx.saved_tensors
        return _cross_entropy_backward(logits, target, statistics, grad, ctx.ignore_index), None, None
