"""The scans of recurrent mixers and their short convolution, through the libraries that training frameworks call."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from torch.nn.functional import conv1d, normalize, silu, softplus

from ..extra import torch
from .cases import Call, Case, Inputs, require_close

# By a scan's rule or a convolution's kernel: the package, the module and the function.
LIBRARIES = {
    "gated_delta": ("fla-core", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    "kimi_delta": ("fla-core", "fla.ops.kda", "chunk_kda"),
    "mamba2": ("mamba-ssm", "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"),
    "fused": ("fla-core", "fla.modules.causal_conv1d", "causal_conv1d"),
}
MIXER_OPS = ("scan", "convolution")
BALLASTS = 4  # these libraries spend milliseconds of Python on one call

# The reference runs on the sequence's tail, from an empty state. The inputs' decays are such that it has caught up by
# the first checked token, and that what one chunk hands to the next still counts.
REFERENCE_TOKENS = 512
CHECKED_TOKENS = 320
MEAN_LOG_DECAY = -0.04
MAMBA_STEP_BIAS = -3.0
MAMBA_RATE = -0.6

Tensors = Sequence[torch.Tensor]


@cache
def library_kernel(name: str) -> Callable[..., Any] | str:
    """The function, or why it cannot be had."""
    package, module, function = LIBRARIES[name]
    try:
        found: Callable[..., Any] = getattr(import_module(module), function)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]:
            return f"it needs {package}, which is not installed"
        return f"it needs {package}, which does not import: {error}"
    return found


def why_not(op: str, shape: dict[str, Any], on_gpu: bool) -> str | None:
    name = shape["rule" if op == "scan" else "kernel"]
    if not on_gpu:
        return "only a GPU can time it"
    return found if name in LIBRARIES and isinstance(found := library_kernel(name), str) else None


def mixer_case(op: str, shape: dict[str, Any]) -> Case:
    return Case(op, "bf16", shape, partial(_scan if op == "scan" else _convolution, **shape), BALLASTS)


def _scan(
    inputs: Inputs,
    rule: str,
    backward: bool,
    batch: int,
    heads: int,
    key_heads: int,
    seq_len: int,
    key_dim: int,
    value_dim: int,
    chunk: int,
) -> Call:
    def take(*shape: int) -> torch.Tensor:
        return inputs.take("bf16", batch, seq_len, *shape)

    kernel = _required(rule)
    operands = {"query": take(key_heads, key_dim), "key": take(key_heads, key_dim), "value": take(heads, value_dim)}
    if rule == "mamba2":
        operands["decay"] = take(heads)
        rate, skip, bias = (
            torch.full((heads,), value, device=inputs.device, requires_grad=True)
            for value in (MAMBA_RATE, 1.0, MAMBA_STEP_BIAS)
        )

        def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
            return kernel(value, step, rate, key, query, chunk, D=skip, dt_bias=bias, dt_softplus=True)

        run: Callable[..., torch.Tensor] = forward
    else:
        decay = take(heads, key_dim) if rule == "kimi_delta" else take(heads)
        operands |= {"decay": 2 * MEAN_LOG_DECAY * decay.float().sigmoid(), "strength": take(heads).sigmoid()}

        def run(*leaves: torch.Tensor) -> torch.Tensor:
            return kernel(*leaves, use_qk_l2norm_in_kernel=True, chunk_size=chunk)[0]

    def part(tensor: torch.Tensor) -> torch.Tensor:
        """The heads that share the last key head."""
        return tensor[-1, -REFERENCE_TOKENS:, -(tensor.shape[2] // key_heads) :]

    reference = _mamba_reference if rule == "mamba2" else _delta_reference
    return _checked_call(operands, run, take(heads, value_dim) if backward else None, part, reference)


def _delta_reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, log_decay: torch.Tensor, strength: torch.Tensor
) -> torch.Tensor:
    """Token by token, on [tokens, heads, width]. A decay is one number for each head, or for each row of its state."""
    query, key = normalize(query, dim=-1) * query.shape[-1] ** -0.5, normalize(key, dim=-1)
    decays = log_decay.exp().reshape(*value.shape[:2], -1, 1)
    state, states = value.new_zeros(value.shape[1], key.shape[-1], value.shape[-1]), []
    writes = (strength[..., None] * key)[..., None]
    for decay, address, write, target in zip(decays, key[..., None], writes, value[:, :, None], strict=True):
        state = decay * state
        state = state + write * (target - (address * state).sum(-2, keepdim=True))
        states.append(state)
    return (query[..., None] * torch.stack(states)).sum(-2)


def _mamba_reference(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """As masked attention, since one group's state for every token would not fit."""
    step = softplus(step + MAMBA_STEP_BIAS).T
    elapsed = step.cumsum(-1)
    log_decays = MAMBA_RATE * (elapsed[:, :, None] - elapsed[:, None, :]).clamp_min(0)
    scores = (query[:, 0] @ key[:, 0].T).tril() * log_decays.exp() * step[:, None, :]
    return (scores @ value.transpose(0, 1)).transpose(0, 1) + value


def _convolution(
    inputs: Inputs, kernel: str, backward: bool, batch: int, seq_len: int, channels: int, taps: int
) -> Call:
    weight = inputs.take("bf16", channels, taps).detach().requires_grad_()

    def run(values: torch.Tensor) -> torch.Tensor:
        if kernel == "fused":
            return _required(kernel)(values, weight, activation="silu")[0]
        mixed = conv1d(values.mT, weight[:, None], padding=taps - 1, groups=channels)
        return silu(mixed[..., :seq_len]).mT.contiguous()

    def reference(values: torch.Tensor) -> torch.Tensor:
        padded = torch.cat([values.new_zeros(taps - 1, channels), values])
        return silu((padded.unfold(0, taps, 1) * weight.detach().float()).sum(-1))

    operands = {"input": inputs.take("bf16", batch, seq_len, channels)}
    gradient = inputs.take("bf16", batch, seq_len, channels) if backward else None
    return _checked_call(operands, run, gradient, lambda tensor: tensor[-1, -REFERENCE_TOKENS:], reference, [weight])


def _required(name: str) -> Callable[..., Any]:
    if isinstance(kernel := library_kernel(name), str):
        raise RuntimeError(kernel)
    return kernel


def _checked_call(
    operands: dict[str, torch.Tensor],
    forward: Callable[..., torch.Tensor],
    gradient: torch.Tensor | None,
    part: Callable[[torch.Tensor], torch.Tensor],
    reference: Callable[..., torch.Tensor],
    weights: Tensors = (),
) -> Call:
    """Times backward where there is a `gradient`. No earlier output depends on the last tokens, so the `part` that
    the reference sees decides their whole gradients."""
    leaves = [operand.detach().requires_grad_() for operand in operands.values()]

    def compare(result: torch.Tensor, expected: torch.Tensor, what: str) -> None:
        require_close(part(result)[-CHECKED_TOKENS:], expected[-CHECKED_TOKENS:], what)

    def exact_parts() -> list[torch.Tensor]:
        return [part(leaf).detach().float() for leaf in leaves]

    if gradient is None:
        return Call(lambda: forward(*leaves), lambda output: compare(output, reference(*exact_parts()), "the result"))

    def check_gradients(results: Tensors) -> None:
        parts = [tensor.requires_grad_() for tensor in exact_parts()]
        expected = torch.autograd.grad(reference(*parts), parts, part(gradient).float())
        for name, result, exact in zip(operands, results, expected, strict=False):
            compare(result, exact, f"the {name}'s gradient")

    output = forward(*leaves)
    return Call(lambda: torch.autograd.grad(output, [*leaves, *weights], gradient), check_gradients)
