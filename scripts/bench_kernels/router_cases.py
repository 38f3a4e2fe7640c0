"""The router against torch.compile, TileKernels, the plain fused loop and a copy."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from timing import Case, copy_us, eager_us, graph_us, rotation

from meshplan.kernels.jit import router
from meshplan.kernels.moe import sigmoid_gate_topk_renorm, topk_gate, topk_gate_reference

GATE_SHAPES = [
    (512, 64, 2, 8),
    (4096, 256, 1, 8),
    (16384, 256, 1, 8),
    (65536, 256, 1, 8),
    (16384, 384, 1, 8),
    (16384, 72, 2, 6),
]
TOPK_SHAPES = [(512, 72, 6), (16384, 256, 8), (65536, 256, 8), (16384, 1025, 32), (16384, 35, 9)]
ROUTE_SCALE = 2.5


def _places(x: torch.Tensor) -> torch.Tensor:
    """Each value's place in its row, the largest at 0."""
    return x.argsort(1, descending=True).argsort(1).float()


# Each turns normal noise into an input. A staircase is built against this kernel: every next score lies outside
# the window, which then has to move in as many rounds as float32's range allows.
SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "biased sigmoid": lambda x: x.sigmoid() + 0.1 * torch.randn_like(x[0]),
    "log-probabilities": lambda x: (2 * x).log_softmax(1),
    "bf16 ties": lambda x: x.bfloat16().float(),
    "all negative": lambda x: -x.abs() - 1,
    "wide spread": lambda x: (20 * x).exp(),
    "all ties": torch.zeros_like,
    "mostly masked": lambda x: torch.where(_places(x) < 3, x, -torch.inf),
}
LOGITS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "all negative": lambda x: 2 * x - 10,
    "wide spread": lambda x: 10 * x - 40,
    "all ties": torch.zeros_like,
    "mostly masked": SCORES["mostly masked"],
    "staircase": lambda x: -11.5 * _places(x),
}


def _staircase(x: torch.Tensor, k: int) -> torch.Tensor:
    """Scores whose best k are evenly spaced over all of float32."""
    order = (0x7F000000 - _places(x).clamp(max=k).long() * (2 * 0x7F000000 // k)).int()
    return order.abs().view(torch.float32) * order.sign()


@contextlib.contextmanager
def _ordinary_launch() -> Iterator[None]:
    """Without programmatic dependent launch, which the copy, the plain loop and torch.compile do not have."""
    with mock.patch.multiple(
        router,
        launches_early=lambda _: False,
        _gate_plan=router._gate_plan.__wrapped__,
        _topk_plan=router._topk_plan.__wrapped__,
    ):
        yield


def _renormalize(sigmoids: torch.Tensor, indices: torch.Tensor, n: int, scale: torch.Tensor) -> tuple[Any, ...]:
    active = torch.cat([sigmoids.gather(1, indices), sigmoids[:, n:]], dim=1)
    weights = (active / active.sum(1, keepdim=True) * (ROUTE_SCALE * scale)).bfloat16()
    return weights[:, : indices.shape[1]], indices.int(), weights[:, indices.shape[1] :]


def gate_by_topk(logits: torch.Tensor, bias: torch.Tensor, scale: torch.Tensor, k: int) -> tuple[Any, ...]:
    sigmoids = logits.float().sigmoid()
    return _renormalize(sigmoids, (sigmoids[:, : len(bias)] + bias).topk(k).indices, len(bias), scale)


def gate_by_argmax(logits: torch.Tensor, bias: torch.Tensor, scale: torch.Tensor, k: int) -> tuple[Any, ...]:
    sigmoids = logits.float().sigmoid()
    scores, columns, chosen = sigmoids[:, : len(bias)] + bias, torch.arange(len(bias), device=bias.device), []
    for _ in range(k):
        chosen.append(scores.argmax(1, keepdim=True))
        scores = torch.where(columns == chosen[-1], -torch.inf, scores)
    return _renormalize(sigmoids, torch.cat(chosen, dim=1), len(bias), scale)


def gate_case(tokens: int, n: int, n_shared: int, k: int) -> Callable[[], dict[str, Any]]:
    scale, bias = torch.ones(1, device="cuda"), 0.1 * torch.randn(n, device="cuda")
    no_bias = torch.zeros_like(bias)
    n_bytes = tokens * (2 * (n + n_shared) + 6 * k + 2 * n_shared)

    def gate(logits: torch.Tensor, bias: torch.Tensor, backend: Any = None) -> tuple[torch.Tensor, ...]:
        return sigmoid_gate_topk_renorm(logits, k, n_shared, ROUTE_SCALE, scale, bias, backend=backend)

    def with_backward(logits: torch.Tensor, bias: torch.Tensor) -> Any:
        routed, _, shared = gate(logits := logits.detach().requires_grad_(), bias)
        return torch.autograd.grad((routed, shared), logits, grads)

    def make(kind: Callable[[torch.Tensor], torch.Tensor], bias: torch.Tensor, sets: int) -> list[tuple[Any, ...]]:
        logits = kind(torch.randn(tokens, n + n_shared, device="cuda")).bfloat16()
        return [(logits.roll(shift, 0), bias) for shift in range(sets)]

    contenders = {
        "meshplan": gate,
        "plain loop": functools.partial(gate, backend="portable"),
        "eager": functools.partial(gate_by_topk, scale=scale, k=k),
        "compile, topk": functools.partial(torch.compile(gate_by_topk, dynamic=False), scale=scale, k=k),
        "compile, argmax": functools.partial(torch.compile(gate_by_argmax, dynamic=False), scale=scale, k=k),
    }
    (sample,) = make(SCORES["normal"], bias, 1)
    for name, contender in contenders.items():
        _check_gate(name, contender(*sample), gate(*sample, backend="torch"))
    grads = [torch.randn_like(weights) for weights in gate(*sample)[::2]]
    with_backward(*sample)
    with _ordinary_launch():
        gate(*sample)

    def measure() -> dict[str, Any]:
        inputs = make(SCORES["normal"], bias, rotation(n_bytes))
        with _ordinary_launch():
            ordinary_us = graph_us(gate, inputs)
        row = {name: graph_us(contender, inputs) for name, contender in contenders.items()}
        row |= {"copy": copy_us(n_bytes, graph_us), "with backward": graph_us(with_backward, inputs)}
        row["meshplan, ordinary launch"] = ordinary_us
        if tokens <= 512:
            row["no graph"] = eager_us(contenders, inputs)
        row["inputs"] = {}
        for name, kind in {"normal": SCORES["normal"], **LOGITS}.items():
            inputs = make(kind, no_bias, rotation(n_bytes))
            _check_gate(name, gate(*inputs[0]), gate(*inputs[0], backend="torch"))
            row["inputs"][f"{name}, no bias"] = graph_us(gate, inputs)
        return {"table": "gate", "shape": (tokens, n, n_shared, k)} | row

    return measure


def _check_gate(name: str, actual: tuple[torch.Tensor, ...], expected: tuple[torch.Tensor, ...]) -> None:
    """Scores within float32 rounding of each other may swap, so a few rows may differ."""
    same = (actual[1] == expected[1]).all(1)
    assert same.float().mean() > 0.995, f"{name} chose other experts in {int((~same).sum())} rows"
    for weights, expected_weights in zip(actual[::2], expected[::2], strict=True):
        torch.testing.assert_close(weights[same], expected_weights[same])


def topk_case(tokens: int, n: int, k: int) -> Callable[[], dict[str, Any]]:
    n_bytes = tokens * (4 * n + 8 * k)

    def make(kind: Callable[[torch.Tensor], torch.Tensor], sets: int) -> list[tuple[Any, ...]]:
        scores = kind(torch.randn(tokens, n, device="cuda"))
        return [(scores.roll(shift, 0), k) for shift in range(sets)]

    contenders = {"meshplan": topk_gate, "plain loop": functools.partial(topk_gate, backend="portable")}
    if importlib.util.find_spec("tile_kernels"):
        tile_kernels = importlib.import_module("tile_kernels")
        contenders["TileKernels"] = tile_kernels.moe.topk_gate
    (sample,) = make(SCORES["normal"], 1)
    for name, contender in contenders.items():
        assert torch.equal(contender(*sample), topk_gate_reference(*sample)), f"{name} chose other experts"
    with _ordinary_launch():
        topk_gate(*sample)

    def measure() -> dict[str, Any]:
        inputs = make(SCORES["normal"], rotation(n_bytes))
        with _ordinary_launch():
            ordinary_us = graph_us(topk_gate, inputs)
        row: dict[str, Any] = {name: graph_us(contender, inputs) for name, contender in contenders.items()}
        row |= {"torch.topk": graph_us(torch.topk, inputs), "copy": copy_us(n_bytes, graph_us), "inputs": {}}
        row["meshplan, ordinary launch"] = ordinary_us
        if tokens <= 512:
            row["no graph"] = eager_us(contenders, inputs)
        for name, kind in {**SCORES, "staircase": functools.partial(_staircase, k=k)}.items():
            inputs = make(kind, rotation(n_bytes))
            assert torch.equal(topk_gate(*inputs[0]), topk_gate_reference(*inputs[0])), f"wrong on {name}"
            row["inputs"][name] = graph_us(topk_gate, inputs)
        return {"table": "topk_gate", "shape": (tokens, n, k)} | row

    return measure


def cases() -> dict[str, list[Case]]:
    return {
        "gate": [functools.partial(gate_case, *shape) for shape in GATE_SHAPES],
        "topk_gate": [functools.partial(topk_case, *shape) for shape in TOPK_SHAPES],
    }
