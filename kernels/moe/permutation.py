"""Moving tokens into expert order, and their results back.

`slots` [T, k] says in which row of the expert-sorted buffer each choice of each token lies. It must hold every
number from 0 to T * k - 1 once, as `expert_slots` makes it.
"""

from typing import Any

from ..dispatch import Backend, check_device, check_float, kernel_op, uses_triton, widen
from ..extra import torch


def expert_slots(indices: torch.Tensor, n_experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots [T, k] for a router's `indices` [T, k], and how many rows each expert gets [n_experts]; both int64.

    Rows are sorted by expert, then by token. It never waits for the device, so it can be captured in a graph.
    """
    _check_integer_matrix("indices", indices)
    if n_experts < 1:
        raise ValueError(f"n_experts must be at least 1, not {n_experts}")
    experts = indices.flatten().long()
    counts = experts.new_zeros(n_experts).scatter_add_(0, experts, torch.ones_like(experts))
    order = indices.flatten().argsort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=order.device))
    return slots.view(indices.shape), counts


def permute(tokens: torch.Tensor, slots: torch.Tensor, *, backend: Backend = None) -> torch.Tensor:
    """Copy each of `tokens` [T, H] to its k slots of a new [T * k, H] buffer."""
    _check("tokens", tokens, slots, backend)
    if tokens.shape[0] != slots.shape[0]:
        raise ValueError(f"slots has {slots.shape[0]} rows for {tokens.shape[0]} tokens")
    if uses_triton(tokens, backend):
        return _Permute.apply(tokens, slots)
    return permute_reference(tokens, slots)


def permute_reference(tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """`permute` in plain PyTorch."""
    choices = torch.arange(slots.numel(), device=slots.device)
    sources = torch.zeros_like(choices).scatter(0, slots.flatten().long(), choices // slots.shape[1])
    return widen(tokens)[sources].to(tokens.dtype)


def unpermute(
    rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor | None = None, *, backend: Backend = None
) -> torch.Tensor:
    """Sum each token's k `rows` [T * k, H] into [T, H] in float32, times `weights` [T, k] if given."""
    _check("rows", rows, slots, backend)
    if rows.shape[0] != slots.numel():
        raise ValueError(f"slots {list(slots.shape)} needs {slots.numel()} rows, not {rows.shape[0]}")
    if weights is not None:
        if weights.shape != slots.shape:
            raise ValueError(f"weights must be {list(slots.shape)} like slots, not {list(weights.shape)}")
        check_float("weights", weights, backend)
        check_device("weights", weights, rows.device)
    if uses_triton(rows, backend):
        return _Unpermute.apply(rows, slots, weights)
    return unpermute_reference(rows, slots, weights)


def unpermute_reference(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """`unpermute` in plain PyTorch."""
    gathered = widen(rows[slots])
    if weights is not None:
        gathered = gathered * widen(weights)[:, :, None]
    return gathered.sum(dim=1).to(rows.dtype)


def _check_integer_matrix(name: str, matrix: torch.Tensor) -> None:
    if matrix.dim() != 2 or matrix.shape[1] < 1 or matrix.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64 [tokens, k], not {matrix.dtype} {list(matrix.shape)}")


def _check(name: str, matrix: torch.Tensor, slots: torch.Tensor, backend: Backend) -> None:
    if matrix.dim() != 2 or matrix.shape[1] < 1:
        raise ValueError(f"{name} must be a matrix with at least one column, not {list(matrix.shape)}")
    check_float(name, matrix, backend)
    _check_integer_matrix("slots", slots)
    check_device("slots", slots, matrix.device)


@kernel_op("permutation")
def _scatter_rows(tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return tokens.new_empty((slots.numel(), tokens.shape[1]))


@kernel_op("permutation")
def _gather_rows(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    return rows.new_empty((slots.shape[0], rows.shape[1]))


@kernel_op("permutation")
def _weighted_gather_backward(
    grad: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(slots)
        return _scatter_rows(tokens, slots)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (slots,) = ctx.saved_tensors
        return _gather_rows(grad, slots, None), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(None if weights is None else rows, slots, weights)
        return _gather_rows(rows, slots, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        rows, slots, weights = ctx.saved_tensors
        if weights is None:
            return _scatter_rows(grad, slots), None, None
        rows_grad, weights_grad = _weighted_gather_backward(grad, rows, slots, weights)
        return rows_grad, None, weights_grad
