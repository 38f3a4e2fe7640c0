"""Causal attention, forward and backward, through each of PyTorch's fused kernels."""

from contextlib import nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from ..extra import torch
from .cases import Call, Case, Inputs, require_close

BACKENDS = {"flash2": SDPBackend.FLASH_ATTENTION, "vendor": SDPBackend.CUDNN_ATTENTION}
CHECKED_POSITIONS = 64


def attention_case(
    kernel: str, backward: bool, batch: int, heads: int, kv_heads: int, seq_len: int, head_dim: int, value_dim: int
) -> Case:
    def prepare(inputs: Inputs) -> Call:
        def take(count: int, width: int) -> torch.Tensor:
            return inputs.take("bf16", batch, seq_len, count, width).transpose(1, 2)

        query, key, value = take(heads, head_dim), take(kv_heads, head_dim), take(kv_heads, value_dim)
        if kernel == "flash2" and value_dim < head_dim:  # it takes one width, so frameworks pad the values
            value = pad(value, (0, head_dim - value_dim))
        query, key, value = operands = [tensor.detach().requires_grad_() for tensor in (query, key, value)]

        def forward() -> torch.Tensor:
            with nullcontext() if inputs.device.type == "mps" else sdpa_kernel(BACKENDS[kernel]):
                return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=heads != kv_heads)

        if not backward:
            return Call(
                forward, lambda output: require_close(_tail(output, heads // kv_heads), _reference(operands)[0])
            )
        output, gradient = forward(), take(heads, value.shape[-1])
        return Call(
            lambda: torch.autograd.grad(output, operands, gradient),
            lambda gradients: _check_gradients(gradients, operands, gradient),
        )

    shape = {"kernel": kernel, "backward": backward, "batch": batch, "heads": heads, "kv_heads": kv_heads}
    shape |= {"seq_len": seq_len, "head_dim": head_dim, "value_dim": value_dim, "window": seq_len}
    return Case("attention", "bf16", shape, prepare)


def _tail(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor[-1, -heads:, -CHECKED_POSITIONS:]


def _reference(operands: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The last queries of the last key head, in fp32. No earlier query sees the last keys, so these few also decide
    those keys' whole gradients."""
    query, key, value = operands
    parts = _tail(query, query.shape[1] // key.shape[1]), key[-1, -1:], value[-1, -1:]
    query, key, value = leaves = [part.detach().float().requires_grad_() for part in parts]
    scores = query @ key.mT * query.shape[-1] ** -0.5
    unseen = torch.ones_like(scores[0], dtype=torch.bool).triu(key.shape[1] - query.shape[1] + 1)
    return scores.masked_fill(unseen, -torch.inf).softmax(-1) @ value, leaves


def _check_gradients(gradients: tuple[torch.Tensor, ...], operands: list[torch.Tensor], gradient: torch.Tensor) -> None:
    output, leaves = _reference(operands)
    expected = torch.autograd.grad(output, leaves, _tail(gradient, len(output)).float())
    for name, result, reference in zip(("query", "key", "value"), gradients, expected, strict=True):
        require_close(_tail(result, len(reference)), reference[:, -CHECKED_POSITIONS:], f"the {name}'s gradient")
