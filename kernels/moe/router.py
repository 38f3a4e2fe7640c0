"""Choosing experts for tokens.

Ties go to the lower index, and -0.0 equals +0.0. A score or logit of -inf or NaN masks its expert: it is chosen
last, with weight 0. The indices of a row are always distinct and in range.
"""

import math
import numbers
from typing import Any

from ..dispatch import Backend, check_device, check_float, kernel_op, uses_triton, widen
from ..extra import torch
from ..repeats import in_forward_ad, quick_to_repeat

MAX_EXPERTS = 4096
MAX_K = 64
_INTEGERS = (int, numbers.Integral)  # NumPy's too; int comes first because it is quicker to test

GateOutput = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@quick_to_repeat
def topk_gate(scores: torch.Tensor, num_topk: int, *, backend: Backend = None) -> torch.Tensor:
    """The experts with the best `scores` [T, E], as int64 [T, num_topk]: the start of a stable descending sort."""
    shape = scores.shape
    if len(shape) != 2:
        raise ValueError(f"scores must be [tokens, experts], not {list(shape)}")
    check_float("scores", scores, backend)
    num_topk = _checked_k("num_topk", num_topk, shape[1])
    if uses_triton(scores, backend):
        return _topk_gate(scores, num_topk, backend == "portable")
    return topk_gate_reference(scores, num_topk)


def topk_gate_reference(scores: torch.Tensor, num_topk: int) -> torch.Tensor:
    """`topk_gate` in plain PyTorch."""
    scores = widen(scores.detach())
    # Adding 0.0 turns -0.0 into +0.0, which a radix sort would tell apart.
    scores = torch.where(scores > -math.inf, scores + 0.0, -math.inf)
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :num_topk].contiguous()


@quick_to_repeat
def sigmoid_gate_topk_renorm(
    logits: torch.Tensor,
    k: int,
    n_shared_experts: int,
    route_scale: float,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
    *,
    backend: Backend = None,
) -> GateOutput:
    """The router of DeepSeek-V3-style models, in one kernel.

    `logits` is [T, N + S]: N routed experts, then S shared ones. The k routed experts with the largest
    `sigmoid(logit) + bias` are chosen, best first. Their sigmoids and the shared experts' are divided by their sum
    and multiplied by `route_scale * global_scale`; a row whose sum is 0 gets zeros.

    Returns the routed weights [T, k], the indices [T, k] as int32, and the shared weights [T, S]. Weights are
    computed in float32 and have the dtype of `logits`. Gradients flow to `logits` and `global_scale`.
    """
    if logits.dim() != 2:
        raise ValueError(f"logits must be [tokens, routed + shared experts], not {list(logits.shape)}")
    check_float("logits", logits, backend)
    n_columns = logits.shape[1]
    if not isinstance(n_shared_experts, _INTEGERS) or not 0 <= n_shared_experts < n_columns:
        raise ValueError(f"n_shared_experts must be an integer from 0 to {n_columns - 1}, not {n_shared_experts!r}")
    n_shared_experts = int(n_shared_experts)
    n_experts = n_columns - n_shared_experts
    k = _checked_k("k", k, n_experts)
    if bias.shape != (n_experts,):
        raise ValueError(f"bias must be [{n_experts}], one for each routed expert, not {list(bias.shape)}")
    if bias.dtype != torch.float32:
        check_float("bias", bias, backend)
        bias = widen(bias)
    if not isinstance(global_scale, torch.Tensor) or global_scale.numel() != 1:
        raise ValueError("global_scale must be a tensor with one element")
    check_float("global_scale", global_scale, backend)
    device = logits.device
    check_device("bias", bias, device)
    check_device("global_scale", global_scale, device)

    if not uses_triton(logits, backend):
        return sigmoid_gate_topk_renorm_reference(logits, k, n_shared_experts, route_scale, global_scale, bias)
    settings = (k, n_shared_experts, float(route_scale), backend == "portable")
    if ((logits.requires_grad or global_scale.requires_grad) and torch.is_grad_enabled()) or in_forward_ad():
        return _Gate.apply(logits, global_scale, bias.detach(), *settings)
    return _gate_forward(logits, global_scale, bias.detach() if bias.requires_grad else bias, *settings)


def sigmoid_gate_topk_renorm_reference(
    logits: torch.Tensor,
    k: int,
    n_shared_experts: int,
    route_scale: float,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
) -> GateOutput:
    """`sigmoid_gate_topk_renorm` in plain PyTorch."""
    n_experts = logits.shape[1] - n_shared_experts
    unmasked = (logits > -math.inf) & torch.nn.functional.pad(bias > -math.inf, (0, n_shared_experts), value=True)
    sigmoids = torch.where(unmasked, widen(logits), -math.inf).sigmoid()
    indices = topk_gate_reference(torch.where(unmasked[:, :n_experts], sigmoids[:, :n_experts] + bias, -math.inf), k)
    active = torch.cat([sigmoids.gather(1, indices), sigmoids[:, n_experts:]], dim=1)
    total = active.sum(dim=1, keepdim=True)
    weights = active / torch.where(total > 0, total, 1.0) * (route_scale * widen(global_scale).reshape(()))
    weights = weights.to(logits.dtype)
    return weights[:, :k].contiguous(), indices.int(), weights[:, k:].contiguous()


def _checked_k(name: str, k: int, n_experts: int) -> int:
    if not 1 <= n_experts <= MAX_EXPERTS:
        raise ValueError(f"the router takes 1 to {MAX_EXPERTS} experts, not {n_experts}")
    if not isinstance(k, _INTEGERS) or not (1 <= k <= n_experts and k <= MAX_K):
        raise ValueError(f"{name} must be an integer from 1 to {min(n_experts, MAX_K)}, not {k!r}")
    return int(k)


@kernel_op("topk")
def _topk_gate(scores: torch.Tensor, k: int, force_portable: bool) -> torch.Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int64)


@kernel_op("gate")
def _gate_forward(
    logits: torch.Tensor,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
    k: int,
    n_shared: int,
    route_scale: float,
    force_portable: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    n_tokens = logits.shape[0]
    routed = logits.new_empty(n_tokens, k)
    return routed, torch.empty_like(routed, dtype=torch.int32), logits.new_empty(n_tokens, n_shared)


@kernel_op("gate")
def _gate_backward(
    logits: torch.Tensor,
    global_scale: torch.Tensor,
    bias: torch.Tensor,
    indices: torch.Tensor,
    routed_grad: torch.Tensor,
    shared_grad: torch.Tensor,
    route_scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of the logits, and each token's part of the gradient of `global_scale`."""
    return logits.new_empty(logits.shape), logits.new_empty(logits.shape[0], dtype=torch.float32)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: torch.Tensor,
        global_scale: torch.Tensor,
        bias: torch.Tensor,
        k: int,
        n_shared: int,
        route_scale: float,
        force_portable: bool,
    ) -> GateOutput:
        routed, indices, shared = _gate_forward(logits, global_scale, bias, k, n_shared, route_scale, force_portable)
        # Load balancing may change the bias in place before the backward, which only asks where it is -inf. As an
        # attribute it escapes autograd's check for such changes.
        ctx.bias, ctx.route_scale = bias, route_scale
        ctx.save_for_backward(logits, global_scale, indices)
        ctx.mark_non_differentiable(indices)
        return routed, indices, shared

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, routed_grad: torch.Tensor, _: torch.Tensor, shared_grad: torch.Tensor) -> tuple[Any, ...]:
        logits, global_scale, indices = ctx.saved_tensors
        logits_grad, scale_grads = _gate_backward(
            logits, global_scale, ctx.bias, indices, routed_grad, shared_grad, ctx.route_scale
        )
        scale_grad = scale_grads.sum().to(global_scale.dtype).view_as(global_scale) if ctx.needs_input_grad[1] else None
        return logits_grad, scale_grad, None, None, None, None, None
