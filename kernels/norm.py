"""RMSNorm (Zhang and Sennrich, 2019)."""

from typing import Any

from .dispatch import Backend, check_device, check_float, kernel_op, uses_triton, widen
from .extra import torch

MAX_HIDDEN = 65536


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, backend: Backend = None) -> torch.Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dim of `x`, computed in float32 and rounded once."""
    if x.dim() < 1 or not 1 <= x.shape[-1] <= MAX_HIDDEN:
        raise ValueError(f"the last dim of x must hold 1 to {MAX_HIDDEN} values, but x is {list(x.shape)}")
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must be [{x.shape[-1]}] like the last dim of x, not {list(weight.shape)}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    check_float("x", x, backend)
    check_float("weight", weight, backend)
    check_device("weight", weight, x.device)
    if not uses_triton(x, backend):
        return rms_norm_reference(x, weight, eps)
    if x.dim() == 2:
        return _RMSNorm.apply(x, weight, float(eps))
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), weight, float(eps)).view(x.shape)


def rms_norm_reference(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`rms_norm` in plain PyTorch."""
    wide = widen(x)
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps) * widen(weight)).to(x.dtype)


@kernel_op("norm")
def _rms_norm_forward(x: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and each row's 1 / RMS."""
    return x.new_empty(x.shape), x.new_empty(x.shape[0], dtype=torch.float32)


@kernel_op("norm")
def _rms_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, inverse_rms: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape) if x.shape[0] else weight.new_zeros(weight.shape)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        y, inverse_rms = _rms_norm_forward(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        x_grad, weight_grad = _rms_norm_backward(grad, x, weight, inverse_rms)
        return x_grad, weight_grad, None
