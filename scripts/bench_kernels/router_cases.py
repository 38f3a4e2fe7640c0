"""The router against torch.compile, TileKernels, the plain fused loop and a copy."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from timing import Case, Inputs, Run, copy_inputs, eager_us, graph_us, rotation

from meshplan.kernels import repeats
from meshplan.kernels.jit import gate as gate_kernels
from meshplan.kernels.jit import layout
from meshplan.kernels.jit import topk as topk_kernels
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
WORST_TOKENS = [512, 2048, 4096, 8192]
# Those above without their token counts, and the corners of each selection's range.
WORST_SHAPES = [
    *dict.fromkeys(shape[1:] for shape in GATE_SHAPES + TOPK_SHAPES),
    *[(97, 0, 5), (97, 0, 7), (128, 0, 8), (255, 0, 5), (512, 1, 10)],
    *[(8, 2), (32, 4), (97, 5), (97, 7), (128, 4), (255, 5), (256, 2), (256, 16), (512, 8), (1024, 8)],
]
ROUTE_SCALE = 2.5


def _places(x: torch.Tensor) -> torch.Tensor:
    """Each value's place in its row, the largest at 0."""
    return x.argsort(1, descending=True).argsort(1).float()


# Each turns normal noise into an input. A staircase is built against this kernel: every next score lies outside
# the window of its keys.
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
    "normal": lambda x: x,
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
    with (
        mock.patch.object(layout, "launches_early", lambda _: False),
        mock.patch.object(gate_kernels, "_plan", gate_kernels._plan.__wrapped__),
        mock.patch.object(topk_kernels, "_plan", topk_kernels._plan.__wrapped__),
        mock.patch.object(repeats, "remembered", {}),
    ):
        yield


def _tile_kernels() -> Any:
    return importlib.import_module("tile_kernels").moe if importlib.util.find_spec("tile_kernels") else None


def _rotated(matrix: torch.Tensor, other: Any, sets: int) -> Inputs:
    return [(matrix.roll(shift, 0), other) for shift in range(sets)]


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


def _gate(k: int, n_shared: int, scale: torch.Tensor, backend: Any = None) -> Callable[..., Any]:
    return lambda logits, bias: sigmoid_gate_topk_renorm(logits, k, n_shared, ROUTE_SCALE, scale, bias, backend=backend)


def _gate_bytes(tokens: int, n: int, n_shared: int, k: int) -> int:
    return tokens * (2 * (n + n_shared) + 6 * k + 2 * n_shared)


def _hard_gate_runs(tokens: int, n: int, n_shared: int, k: int) -> dict[str, Run]:
    """The gate on each kind of logits, with no bias. The plain loop takes the same time on all."""
    scale, bias, runs = torch.ones(1, device="cuda"), torch.zeros(n, device="cuda"), {}
    for name, kind in LOGITS.items():
        logits = kind(torch.randn(tokens, n + n_shared, device="cuda")).bfloat16()
        runs[name] = (_gate(k, n_shared, scale), _rotated(logits, bias, rotation(_gate_bytes(tokens, n, n_shared, k))))
        _check_gate(name, runs[name][0](logits, bias), _gate(k, n_shared, scale, "torch")(logits, bias))
    return runs | {"plain loop": (_gate(k, n_shared, scale, "portable"), runs["normal"][1])}


def gate_case(tokens: int, n: int, n_shared: int, k: int) -> Callable[[], dict[str, Any]]:
    scale, bias = torch.ones(1, device="cuda"), 0.1 * torch.randn(n, device="cuda")
    gate, n_bytes = _gate(k, n_shared, scale), _gate_bytes(tokens, n, n_shared, k)

    def with_backward(logits: torch.Tensor, bias: torch.Tensor) -> Any:
        routed, _, shared = gate(logits := logits.detach().requires_grad_(), bias)
        return torch.autograd.grad((routed, shared), logits, grads)

    contenders = {
        "meshplan": gate,
        "meshplan, ordinary launch": _ordinary_launch()(gate),
        "plain loop": _gate(k, n_shared, scale, "portable"),
        "eager": functools.partial(gate_by_topk, scale=scale, k=k),
        "compile, topk": functools.partial(torch.compile(gate_by_topk, dynamic=False), scale=scale, k=k),
        "compile, argmax": functools.partial(torch.compile(gate_by_argmax, dynamic=False), scale=scale, k=k),
    }
    logits = torch.randn(tokens, n + n_shared, device="cuda").bfloat16()
    for name, contender in contenders.items():
        _check_gate(name, contender(logits, bias), _gate(k, n_shared, scale, "torch")(logits, bias))
    grads = [torch.randn_like(weights) for weights in gate(logits, bias)[::2]]
    with_backward(logits, bias)

    def measure() -> dict[str, Any]:
        inputs = _rotated(logits, bias, rotation(n_bytes))
        runs = {name: (contender, inputs) for name, contender in contenders.items()}
        row = graph_us(runs | {"copy": (torch.neg, copy_inputs(n_bytes)), "with backward": (with_backward, inputs)})
        hard = graph_us(_hard_gate_runs(tokens, n, n_shared, k))
        return {"table": "gate", "shape": (tokens, n, n_shared, k), "inputs": hard} | row

    return measure


def _check_gate(name: str, actual: tuple[torch.Tensor, ...], expected: tuple[torch.Tensor, ...]) -> None:
    """Scores within float32 rounding of each other may swap, so a few rows may differ."""
    same = (actual[1] == expected[1]).all(1)
    assert same.float().mean() > 0.995, f"{name} chose other experts in {int((~same).sum())} rows"
    for weights, expected_weights in zip(actual[::2], expected[::2], strict=True):
        torch.testing.assert_close(weights[same], expected_weights[same])


def _topk_bytes(tokens: int, n: int, k: int) -> int:
    return tokens * (4 * n + 8 * k)


def _topk_rivals() -> dict[str, Callable[..., Any]]:
    rivals = {"plain loop": functools.partial(topk_gate, backend="portable")}
    return rivals | ({"TileKernels": moe.topk_gate} if (moe := _tile_kernels()) else {})


def _hard_topk_runs(tokens: int, n: int, k: int) -> dict[str, Run]:
    """`topk_gate` on each kind of scores, and its rivals on normal ones."""
    runs = {}
    for name, kind in {**SCORES, "staircase": functools.partial(_staircase, k=k)}.items():
        scores = kind(torch.randn(tokens, n, device="cuda"))
        assert torch.equal(topk_gate(scores, k), topk_gate_reference(scores, k)), f"wrong on {name}"
        runs[name] = (topk_gate, _rotated(scores, k, rotation(_topk_bytes(tokens, n, k))))
    return runs | {name: (rival, runs["normal"][1]) for name, rival in _topk_rivals().items()}


def topk_case(tokens: int, n: int, k: int) -> Callable[[], dict[str, Any]]:
    contenders = {"meshplan": topk_gate, "meshplan, ordinary launch": _ordinary_launch()(topk_gate), **_topk_rivals()}
    scores, n_bytes = torch.randn(tokens, n, device="cuda"), _topk_bytes(tokens, n, k)
    for name, contender in contenders.items():
        assert torch.equal(contender(scores, k), topk_gate_reference(scores, k)), f"{name} chose other experts"

    def measure() -> dict[str, Any]:
        inputs = _rotated(scores, k, rotation(n_bytes))
        runs = {name: (contender, inputs) for name, contender in {**contenders, "torch.topk": torch.topk}.items()}
        row = graph_us(runs | {"copy": (torch.neg, copy_inputs(n_bytes))})
        return {"table": "topk_gate", "shape": (tokens, n, k), "inputs": graph_us(_hard_topk_runs(tokens, n, k))} | row

    return measure


def worst_case(*shape: int) -> Callable[[], dict[str, Any]]:
    """The slowest input's time over each rival's, at the first token count of each of the router's layouts."""
    hard_runs = _hard_gate_runs if len(shape) == 3 else _hard_topk_runs
    for tokens in WORST_TOKENS:
        for function, inputs in hard_runs(tokens, *shape).values():
            function(*inputs[0])

    def measure() -> dict[str, Any]:
        ratios = {}
        for tokens in WORST_TOKENS:
            times = graph_us(hard_runs(tokens, *shape))
            rivals = [times.pop(name) for name in ("plain loop", "TileKernels") if name in times]
            ratios[str(tokens)] = " / ".join(f"{max(times.values()) / rival:.2f}" for rival in rivals)
        return {"table": "worst", "shape": shape, "ratios": ratios}

    return measure


def no_graph_case(tokens: int, n: int, n_shared: int, k: int) -> Callable[[], dict[str, Any]]:
    """TileKernels' own gate scores by another function, which at this size does not matter: Python decides."""
    scores, logits = torch.randn(tokens, n, device="cuda"), torch.randn(tokens, n + n_shared, device="cuda").bfloat16()
    scale, bias = torch.ones(1, device="cuda"), torch.randn(n, device="cuda")
    calls = {
        "topk_gate": functools.partial(topk_gate, scores, k),
        "gate": functools.partial(sigmoid_gate_topk_renorm, logits, k, n_shared, ROUTE_SCALE, scale, bias),
    }
    tracked = logits.detach().requires_grad_()
    calls["gate, with autograd"] = functools.partial(
        sigmoid_gate_topk_renorm, tracked, k, n_shared, ROUTE_SCALE, scale, bias
    )
    if moe := _tile_kernels():
        calls["TileKernels' topk_gate"] = functools.partial(moe.topk_gate, scores, k)
        calls["TileKernels' gate"] = functools.partial(
            moe.moe_topk_gate, scores, k, True, n_shared, ROUTE_SCALE, 0, bias=bias
        )
    for call in calls.values():
        call()
    return lambda: {"table": "no graph", "shape": (tokens, n, n_shared, k)} | eager_us(calls)


def cases() -> dict[str, list[Case]]:
    return {
        "gate": [functools.partial(gate_case, *shape) for shape in GATE_SHAPES],
        "topk_gate": [functools.partial(topk_case, *shape) for shape in TOPK_SHAPES],
        "worst": [functools.partial(worst_case, *shape) for shape in WORST_SHAPES],
        "no_graph": [functools.partial(no_graph_case, *GATE_SHAPES[0])],
    }
