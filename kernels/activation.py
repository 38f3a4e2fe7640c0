"""SwiGLU (Shazeer, 2020)."""

from typing import Any

from .dispatch import Backend, check_device, check_float, kernel_op, uses_triton, widen
from .extra import torch


def swiglu(gate: torch.Tensor, up: torch.Tensor, *, backend: Backend = None) -> torch.Tensor:
    """`silu(gate) * up`, computed in float32 and rounded once. The two may be halves of one tensor."""
    if gate.dim() < 1 or gate.shape != up.shape or gate.dtype != up.dtype:
        raise ValueError(
            "gate and up must have at least one dim and the same shape and dtype, "
            f"not {gate.dtype} {list(gate.shape)} and {up.dtype} {list(up.shape)}"
        )
    check_float("gate", gate, backend)
    check_device("up", up, gate.device)
    if uses_triton(gate, backend):
        return _SwiGLU.apply(gate, up)
    return swiglu_reference(gate, up)


def swiglu_reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`swiglu` in plain PyTorch."""
    return (torch.nn.functional.silu(widen(gate)) * widen(up)).to(gate.dtype)


@kernel_op("activation")
def _swiglu_forward(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate.new_empty(gate.shape)


@kernel_op("activation")
def _swiglu_backward(grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return gate.new_empty(gate.shape), gate.new_empty(gate.shape)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu_forward(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return _swiglu_backward(grad, gate, up)
