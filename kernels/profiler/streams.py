"""Memory-bound kernels: ours, their eager and compiled twins, fused AdamW and a plain copy.

`bytes` in a shape is the least that the kernel must read and write.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch.optim.adamw import adamw

from .. import activation, loss, moe, norm
from ..extra import torch
from .cases import Call, Case, Inputs, WrongResult, require_close

TOP_K = 8
EXPERTS = 64


class Op(NamedTuple):
    priced_as: str
    fused: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[[Inputs, int, int], tuple[Any, ...]]
    usual_width: int
    forward_traffic: float  # in tensors of rows x width
    backward_traffic: float | None


def _leaf(inputs: Inputs, *shape: int) -> torch.Tensor:
    return inputs.take("bf16", *shape).detach().requires_grad_()


def _norm_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    return _leaf(inputs, rows, width), _leaf(inputs, width)


def _swiglu_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    return _leaf(inputs, rows, width), _leaf(inputs, rows, width)


def _loss_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    return _leaf(inputs, rows, width), torch.randint(width, (rows,), device=inputs.device)


@cache
def _slots(device: torch.device, rows: int) -> torch.Tensor:
    choices = torch.rand(max(rows // TOP_K, 1), EXPERTS, device=device).topk(TOP_K).indices
    return moe.expert_slots(choices, EXPERTS)[0]


def _permute_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    slots = _slots(inputs.device, rows)
    return _leaf(inputs, len(slots), width), slots


def _unpermute_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    slots = _slots(inputs.device, rows)
    return _leaf(inputs, slots.numel(), width), slots, _leaf(inputs, *slots.shape)


def _gate_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    scale, bias = torch.ones(1, device=inputs.device), torch.zeros(width - 1, device=inputs.device)
    return _leaf(inputs, rows, width), TOP_K, 1, 2.5, scale, bias


def _topk_arguments(inputs: Inputs, rows: int, width: int) -> tuple[Any, ...]:
    return inputs.take("bf16", rows, width), TOP_K


_GATE = moe.sigmoid_gate_topk_renorm, moe.sigmoid_gate_topk_renorm_reference
_MOVED = 1 + 1 / TOP_K  # the experts' rows, and the tokens that they come from
OPS = {
    "rms_norm": Op("rmsnorm", norm.rms_norm, norm.rms_norm_reference, _norm_arguments, 4096, 2, 3),
    "swiglu": Op("swiglu", activation.swiglu, activation.swiglu_reference, _swiglu_arguments, 8192, 3, 5),
    "cross_entropy": Op(
        "cross_entropy", loss.cross_entropy, loss.cross_entropy_reference, _loss_arguments, 65536, 1, 2
    ),
    "permute": Op("permute", moe.permute, moe.permute_reference, _permute_arguments, 4096, _MOVED, _MOVED),
    "unpermute": Op("permute", moe.unpermute, moe.unpermute_reference, _unpermute_arguments, 4096, _MOVED, 1 + _MOVED),
    "sigmoid_gate_topk_renorm": Op("router", *_GATE, _gate_arguments, 257, 1, 2),
    "topk_gate": Op("router", moe.topk_gate, moe.topk_gate_reference, _topk_arguments, 256, 1, None),
}


@cache
def _function(name: str, variant: str) -> Callable[..., Any]:
    op = OPS[name]
    if variant == "compiled":
        # Inductor takes far longer to compile a router's sort than the suite may, so the sort stays with ATen.
        options: Any = {"triton.persistent_reductions": False} if op.priced_as == "router" else None
        return torch.compile(op.reference, dynamic=False, options=options)
    return op.fused if variant == "fused" else op.reference


def op_case(name: str, variant: str, backward: bool, rows: int, width: int) -> Case:
    """`variant` is "fused" (our kernel), "eager" or "compiled" (its PyTorch reference, under torch.compile)."""
    op = OPS[name]

    def prepare(inputs: Inputs) -> Call:
        function, arguments = _function(name, variant), op.arguments(inputs, rows, width)
        if not backward:
            return Call(lambda: function(*arguments), lambda got: _compare(got, op.reference(*_in_fp32(arguments))))
        output = _tensors(function(*arguments))[0]
        gradient = inputs.take("bf16", *output.shape).to(output.dtype)

        def check(gradients: tuple[torch.Tensor, ...]) -> None:
            exact = _in_fp32(arguments)
            _compare(
                gradients, torch.autograd.grad(_tensors(op.reference(*exact))[0], _leaves(exact), gradient.float())
            )

        leaves = _leaves(arguments)
        return Call(lambda: torch.autograd.grad(output, leaves, gradient), check)

    traffic = op.backward_traffic if backward else op.forward_traffic
    assert traffic is not None
    shape = {"function": name, "variant": variant, "backward": backward, "rows": rows, "width": width}
    return Case(op.priced_as, "bf16", {**shape, "bytes": int(2 * rows * width * traffic)}, prepare)


def _tensors(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def _leaves(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    return [argument for argument in arguments if getattr(argument, "requires_grad", False)]


def _in_fp32(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(it.detach().float().requires_grad_() if _leaves((it,)) else it for it in arguments)


def _compare(results: Any, references: Any) -> None:
    for result, reference in zip(_tensors(results), _tensors(references), strict=True):
        if result.is_floating_point():
            require_close(result, reference)
        # Two exact routers may round a sigmoid differently, and so swap experts that all but tie.
        elif (result != reference).float().mean() > 1e-3:
            raise WrongResult("the chosen experts are not those of the reference")


def copy_case(size_bytes: int) -> Case:
    def prepare(inputs: Inputs) -> Call:
        source = inputs.take("bf16", max(size_bytes // 4, 1))
        # An elementwise kernel, like the ones that this stands for; clone() would go through the driver's memcpy.
        return Call(source.neg, lambda result: require_close(result[-4096:], -source[-4096:].float()))

    return Case("copy", "bf16", {"bytes": size_bytes}, prepare)


def adamw_case(size_bytes: int) -> Case:
    """Reads weights, gradients and both moments in fp32, and writes all but the gradients: 28 bytes a parameter."""
    tensors, rate, decay = 8, 0.1, 0.1
    settings: dict[str, Any] = {"lr": rate, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": decay}

    def prepare(inputs: Inputs) -> Call:
        shape = tensors, max(size_bytes // 28 // tensors // 64, 1) * 64
        before, gradients = inputs.take("bf16", *shape), inputs.take("bf16", *shape).float()
        weights, first, second = before.float(), torch.zeros_like(gradients), torch.zeros_like(gradients)
        steps = [torch.zeros((), device=inputs.device) for _ in range(tensors)]
        state = list(weights), list(gradients), list(first), list(second)

        def check(_: None) -> None:
            # From empty moments, the first step is the rate times the gradient's sign.
            step = weights[-1] - before[-1].float() * (1 - rate * decay)
            require_close(step, -rate * gradients[-1].sign(), "the step")

        return Call(lambda: adamw(*state, [], steps, fused=True, amsgrad=False, maximize=False, **settings), check)

    return Case("adamw", "fp32", {"bytes": size_bytes}, prepare)
