"""The feed-forward half of a layer: a dense MLP, or a router with its experts."""

from typing import NamedTuple

from ..architecture.model import Architecture, Experts
from .common_ops import FP32, bias_gradient, enter_tp, leave_tp, linear
from .model_code import model_code
from .ops import Elementwise, Exchange, Linear, Module, Op, Share, Style, Tensor


class _Activation(NamedTuple):
    """An eager activation, in tensors of the MLP's width."""

    saved: int  # beyond its input and the product with the gate
    forward: int
    backward: int
    launches: int


_EAGER_ACTIVATIONS = {
    "silu": _Activation(0, 2, 3, 1),
    "gelu": _Activation(0, 2, 3, 1),
    "gelu_tanh": _Activation(0, 2, 3, 1),
    "gelu_new": _Activation(3, 18, 32, 8),  # the tanh formula, written out in Python
    "relu": _Activation(-1, 2, 3, 1),  # its derivative needs only its output
    "relu2": _Activation(0, 4, 10, 2),
    "clamped_silu": _Activation(3, 13, 30, 7),
}


def dense_mlp_ops(model: Architecture, style: Style, width: int) -> list[Op]:
    biases = []
    if model.mlp_bias:
        biases = [bias_gradient(style, width, Share.TENSOR), bias_gradient(style, model.hidden_size, Share.SEQUENCE)]
    return [enter_tp(model, style), *_mlp(model, style, width, copies=0), leave_tp(model, style), *biases]


def moe_ops(model: Architecture, style: Style, experts: Experts) -> list[Op]:
    size, hidden, top_k = style.element_bytes, model.hidden_size, experts.top_k
    routed = size * top_k * hidden
    fused, code = style.fused_routing, model_code(model, style)
    scores = FP32 * experts.count
    router = [
        Op("router", Linear(hidden, experts.count, "none", style.unquantized), (1, 2)),
        Op(
            "router",
            Elementwise(scores * (4 if fused else 16), scores * (4 if fused else 12), Share.SEQUENCE, kind="routing"),
            (6, 4) if fused else (24, 14),
            (Tensor(scores + 36 * top_k, Share.SEQUENCE),),
        ),
    ]
    if code.fp32_router and size < FP32:
        # The copy is saved in place of the router's input, which stays only for a shared expert.
        extra_bytes = (FP32 if experts.shared_mlp_size else FP32 - size) * hidden
        cast = Elementwise((size + 2 * FP32) * hidden, (size + 3 * FP32) * hidden, Share.SEQUENCE)
        router.insert(0, Op("router", cast, (2, 2), (Tensor(extra_bytes, Share.SEQUENCE),)))
    shared = _shared_experts(model, style, experts)
    if code.runs_every_expert:
        return [*router, *_every_expert(model, style, experts), *shared]
    # Fused, rows are gathered once on each side of the experts. Eager code also masks, weighs and sorts them.
    forward, backward = (2, 2) if fused else (5, 8)
    moves = Elementwise(forward * routed, backward * routed, Share.ROUTED, "permute" if fused else "copy", "routing")
    launches = (2, 2) if fused else (6, 10)
    rows = Tensor(routed, Share.ROUTED)
    expert_input = Tensor(style.matmul_input_bytes * top_k * hidden, Share.ROUTED)
    dispatch = [
        Op("router", Exchange("dispatch", size * hidden), (0, 0)),
        Op("router", moves, launches, (expert_input,), scratch=(rows,)),
    ]
    # Eager backward holds the weighted rows' gradient and two products of it, in the precision of the weights.
    weighted = Tensor((FP32 if code.fp32_expert_weights else size) * top_k * hidden, Share.ROUTED)
    combine = [
        Op("router", moves, launches, () if fused else (rows,), scratch=(rows, rows) if fused else (weighted,) * 3),
        Op("router", Exchange("combine", size * hidden), (0, 0)),
    ]
    extras = _model_code_moves(model, style, experts) if style.runs_model_code and not style.fused_elementwise else []
    return [*router, *dispatch, *_mlp(model, style, experts.mlp_size, top_k), *extras, *combine, *shared]


def _model_code_moves(model: Architecture, style: Style, experts: Experts) -> list[Op]:
    """Hugging Face's grouped experts mask the first projection's output, and gather a bias for every row."""
    size = style.element_bytes * experts.top_k
    inner, row = size * experts.mlp_size * (2 if model.gated_mlp else 1), size * model.hidden_size
    moves = [Elementwise(2 * inner, 2 * inner, Share.EXPERT)]
    if experts.bias:
        moves.append(Elementwise(5 * (inner + row), 3 * (inner + row), Share.EXPERT))
    if model_code(model, style).fp32_expert_weights and style.element_bytes < FP32:
        moves.append(Elementwise(6 * row, 15 * row, Share.ROUTED))
    return [Op("router", work) for work in moves]


def _shared_experts(model: Architecture, style: Style, experts: Experts) -> list[Op]:
    row = style.element_bytes * model.hidden_size
    ops = dense_mlp_ops(model, style, experts.shared_mlp_size) if experts.shared_mlp_size else []
    if experts.shared_gate:
        ops.append(Op("router", Elementwise(3 * row, 6 * row, Share.SEQUENCE), (3, 5), (Tensor(row, Share.SEQUENCE),)))
    return ops


def _every_expert(model: Architecture, style: Style, experts: Experts) -> list[Op]:
    """Each token is repeated for every expert and scaled by its score, so the experts act as one wide MLP."""
    size = style.element_bytes * experts.count * model.hidden_size
    rows = Tensor(size, Share.SEQUENCE)
    repeat = Op("router", Elementwise(4 * size, 8 * size, Share.SEQUENCE), (3, 6), (rows, rows), scratch=(rows, rows))
    return [repeat, *_mlp(model, style._replace(fused_projections=True), experts.count * experts.mlp_size, copies=0)]


def _mlp(model: Architecture, style: Style, width: int, copies: int) -> list[Op]:
    hidden, gated = model.hidden_size, model.gated_mlp
    share = Share.EXPERT if copies else Share.TENSOR
    modules: tuple[Module, Module, Module] = (
        ("experts_up", "expert_activation", "experts_down") if copies else ("projection", "activation", "projection")
    )
    elements = max(copies, 1) * width
    unit = style.element_bytes * elements
    one_gemm = style.fused_projections or copies or model_code(model, style).slices_projections
    widths = [width] if not gated else [2 * width] if one_gemm else [width, width]
    up = [
        op
        for outputs in widths
        for op in linear(
            style,
            hidden,
            outputs,
            "column",
            saved=(Tensor(unit * outputs // width, share),),
            module=modules[0],
            copies=copies,
        )
    ]
    output = Tensor(style.matmul_input_bytes * elements, share)
    inputs = 2 if gated else 1
    if style.fused_elementwise:
        work = Elementwise((inputs + 1) * unit, (2 * inputs + 1) * unit, share, "swiglu")
        activation = Op(modules[1], work, saved=(output,), scratch=(Tensor(inputs * unit, share),))
    else:
        eager = _EAGER_ACTIVATIONS[model.activation]
        joins = 4 if gated and len(widths) == 1 else 0  # the halves' gradients are concatenated
        work = Elementwise((eager.forward + 3 * gated) * unit, (eager.backward + 6 * gated + joins) * unit, share)
        saved = (output, Tensor((eager.saved + gated) * unit, share))
        launches = (eager.launches + gated, 2 * (eager.launches + gated))
        activation = Op(modules[1], work, launches, saved, scratch=(Tensor(inputs * unit, share),))
    return [*up, activation, *linear(style, width, hidden, "row", module=modules[2], copies=copies)]
