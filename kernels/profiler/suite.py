"""Which shapes are timed. Powers of two span the range; the other widths are those of published models."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from .attention import BACKENDS, attention_case
from .cases import Case
from .matmuls import PASSES, gemm_case, grouped_gemm_case, pass_shape
from .mixers import MIXER_OPS, mixer_case, why_not
from .streams import OPS, adamw_case, copy_case, op_case

MAX_FLOPS = 1e13  # larger products run at the same rate, and only take longer
MAX_ELEMENTS = 2**31
MAX_HOST_FLOPS = 2e9
MAX_HOST_BYTES = 2**23

# The hidden size, and the widths that it is projected to or from: whole, as tp shards, and as vocabularies.
GRID_LAYERS = {
    256: (128, 1024),
    1024: (128, 512, 1024, 4096, 32768),
    2048: (128, 512, 2048, 8192, 131072),
    4096: (128, 512, 1024, 2048, 4096, 16384),
    8192: (256, 1024, 8192, 32768),
    16384: (512, 2048, 16384),
}
MODEL_LAYERS = {
    768: (2304, 50304),
    1536: (8960,),
    2048: (576, 2816, 3072, 151936),
    2560: (9728,),
    3072: (9216,),
    3584: (4608, 18944),
    4096: (768, 1792, 3584, 6144, 11008, 14336, 28672, 32000, 128256),
    5120: (1920, 5120, 13824),
    6144: (2304, 3072),
    7168: (1536, 2048, 18432),
    8192: (1280, 2048, 3584, 7168, 16032, 28672),
    12288: (1536, 4608, 6144),
    16384: (2304, 6656, 13312),
}
EXPERT_LAYERS = ((1024, 512), (2048, 768), (2048, 2816), (4096, 1536), (7168, 4096), (4096, 14336))
EXPERT_ROWS = ((64, 32), (128, 128), (8, 256), (64, 512), (16, 2048), (2, 2048), (8, 8192), (2, 32768))  # groups, rows

# batch, heads, kv_heads, seq_len, head_dim, value_dim
ATTENTION_SHAPES = (
    *[(1, 32, 8, seq_len, 128, 128) for seq_len in (1024, 2048, 4096, 8192, 16384, 32768)],
    *[(1, 8, 1, seq_len, 128, 128) for seq_len in (2048, 4096, 8192, 32768)],
    *[(1, 2, 2, seq_len, 128, 128) for seq_len in (4096, 65536)],
    *[(4, 32, 32, seq_len, 128, 128) for seq_len in (512, 2048, 4096)],
    (1, 12, 12, 2048, 128, 128),
    (1, 32, 32, 4096, 128, 128),
    (1, 16, 16, 8192, 128, 128),
    (2, 64, 8, 4096, 128, 128),
    (8, 16, 8, 1024, 128, 128),
    (8, 16, 16, 1024, 64, 64),
    (1, 8, 2, 4096, 64, 64),
    (2, 32, 8, 4096, 64, 64),
    (1, 32, 8, 16384, 64, 64),
    (2, 32, 32, 4096, 96, 96),
    (1, 16, 16, 4096, 192, 128),
    (1, 128, 128, 4096, 192, 128),
    (1, 16, 16, 16384, 192, 128),
    (4, 16, 8, 2048, 256, 256),
    (1, 8, 4, 8192, 256, 256),
)

# By rule, key_dim, value_dim and chunk: batch, heads, key_heads, seq_len. Each is tuned on its first shape. Few heads
# on a long sequence are what tp and cp leave to a rank.
_DELTA_SIZES = (
    (1, 32, 4096),
    (1, 32, 1024),
    (1, 32, 16384),
    (4, 32, 4096),
    (1, 16, 2048),
    (1, 16, 8192),
    (8, 16, 2048),
)
_FEW_DELTA_HEADS = ((1, 4, 4096), (1, 4, 32768))
SCAN_SHAPES = {
    **{
        (rule, 128, 128, 64): [(batch, heads, heads, seq_len) for batch, heads, seq_len in (*_DELTA_SIZES, *more)]
        for rule, more in (("gated_delta", (*_FEW_DELTA_HEADS, (1, 48, 8192))), ("kimi_delta", _FEW_DELTA_HEADS))
    },
    ("mamba2", 128, 64, 128): [
        *[(1, 64, 8, seq_len) for seq_len in (8192, 2048, 32768)],
        (4, 64, 8, 4096),
        (1, 128, 8, 8192),
        (1, 32, 2, 8192),
        (1, 16, 2, 4096),
        (1, 16, 2, 32768),
    ],
    ("mamba2", 256, 64, 128): [(1, 64, 2, 8192), (1, 32, 1, 8192)],
    ("mamba2", 128, 64, 256): [(1, 48, 1, 4096), (4, 48, 1, 4096)],
}
# batch, seq_len, channels
CONVOLUTION_SHAPES = ((1, 4096, 8192), (1, 1024, 8192), (4, 4096, 8192), (1, 4096, 1024), (1, 32768, 1024))
CONVOLUTION_TAPS = 4


def _passes(tokens: int, hidden: int, width: int, groups: int = 1) -> Iterator[tuple[int, int, int, str]]:
    """A projection's three passes. The projection back has the same three shapes, under other names."""
    largest = groups * max(tokens * width, tokens * hidden, hidden * width)
    if 2 * groups * tokens * hidden * width <= MAX_FLOPS and largest <= MAX_ELEMENTS:
        yield from ((*pass_shape(which, tokens, hidden, width), which) for which in PASSES)


def _gemms(dtype: str, layers: dict[int, tuple[int, ...]], token_counts: tuple[int, ...]) -> Iterator[Case]:
    for (hidden, widths), tokens in product(layers.items(), token_counts):
        for width in widths:
            yield from (gemm_case(dtype, *shape) for shape in _passes(tokens, hidden, width))


def _bf16_gemms(on_gpu: bool) -> Iterator[Case]:
    if on_gpu:
        yield from _gemms("bf16", GRID_LAYERS, (128, 512, 2048, 8192, 32768))
        yield from _gemms("bf16", {1024: (128, 1024), 4096: (512, 4096)}, (131072,))
        yield from _gemms("bf16", MODEL_LAYERS, (2048, 4096, 8192))
    else:
        yield from _gemms("bf16", {128: (64, 256)}, (64,))


def _fp8_gemms(on_gpu: bool) -> Iterator[Case]:
    if on_gpu:
        yield from _gemms("fp8", GRID_LAYERS, (1024, 8192))
        yield from _gemms("fp8", MODEL_LAYERS, (4096,))


def _grouped_gemms(on_gpu: bool) -> Iterator[Case]:
    shapes = product(EXPERT_LAYERS, EXPERT_ROWS) if on_gpu else [((64, 128), (4, 16))]
    for (hidden, width), (groups, rows) in shapes:
        yield from (grouped_gemm_case("bf16", groups, *shape) for shape in _passes(rows, hidden, width, groups))


def _attention(on_gpu: bool) -> Iterator[Case]:
    shapes = product(BACKENDS, ATTENTION_SHAPES) if on_gpu else [("flash2", (1, 4, 2, 128, 32, 32))]
    for kernel, shape in shapes:
        yield from (attention_case(kernel, backward, *shape) for backward in (False, True))


def _op_cases(variant: str, elements: int, on_gpu: bool) -> Iterator[Case]:
    for name, op in OPS.items():
        width = op.usual_width if on_gpu else 64
        rows = elements // width // (16 if op.priced_as == "router" and on_gpu else 1) // 8 * 8
        for backward in (False, True) if op.backward_traffic else (False,):
            yield op_case(name, variant, backward, rows, width)


def _streams(on_gpu: bool) -> Iterator[Case]:
    yield from (copy_case(2**power) for power in (range(16, 33) if on_gpu else (20,)))
    yield from (adamw_case(28 * 2**power) for power in ((20, 22, 24, 26, 28) if on_gpu else (14,)))
    for power in (20, 22, 24, 26, 28) if on_gpu else (13,):
        if on_gpu:  # elsewhere our ops are their references
            yield from _op_cases("fused", 2**power, on_gpu)
        if power in (13, 22, 26):
            yield from _op_cases("eager", 2**power, on_gpu)


def _compiled(on_gpu: bool) -> Iterator[Case]:
    """One size only, as each takes seconds to compile."""
    return _op_cases("compiled", 2**26 if on_gpu else 2**13, on_gpu)


def _mixers(on_gpu: bool) -> Iterator[Case]:
    if not on_gpu:
        return
    for backward in (False, True):
        for (rule, key_dim, value_dim, chunk), sizes in SCAN_SHAPES.items():
            for size in sizes:
                shape = dict(zip(("batch", "heads", "key_heads", "seq_len"), size, strict=True))
                state = {"key_dim": key_dim, "value_dim": value_dim, "chunk": chunk}
                yield mixer_case("scan", {"rule": rule, "backward": backward, **shape, **state})
        for kernel, (batch, seq_len, channels) in product(("fused", "eager"), CONVOLUTION_SHAPES):
            shape = {"batch": batch, "seq_len": seq_len, "channels": channels, "taps": CONVOLUTION_TAPS}
            yield mixer_case("convolution", {"kernel": kernel, "backward": backward, **shape})


SECTIONS: dict[str, Callable[[bool], Iterator[Case]]] = {
    "gemm": _bf16_gemms,
    "fp8": _fp8_gemms,
    "grouped": _grouped_gemms,
    "streams": _streams,
    "attention": _attention,
    "compiled": _compiled,
    "mixers": _mixers,
}


def exact_case(op: str, dtype: str, shape: dict[str, Any], on_gpu: bool) -> Case | str:
    """The case for one of a job's own kernels, or why there is none."""
    if op in ("gemm", "grouped_gemm"):
        flops = 2 * shape.get("groups", 1) * shape["m"] * shape["n"] * shape["k"]
        if not on_gpu and (flops > MAX_HOST_FLOPS or dtype == "fp8"):
            return "only a GPU can time it"
        if op == "gemm":
            return gemm_case(dtype, **shape)
        return grouped_gemm_case(dtype, **shape) if dtype == "bf16" else "PyTorch's grouped GEMM takes bf16 only"
    if op == "attention":
        if shape["kernel"] not in BACKENDS or shape["window"] < shape["seq_len"]:
            return "PyTorch has no such attention kernel"
        flops = 4 * shape["batch"] * shape["heads"] * shape["seq_len"] ** 2 * shape["head_dim"]
        if not on_gpu and (flops > MAX_HOST_FLOPS or shape["kernel"] == "vendor"):
            return "only a GPU can time it"
        return attention_case(**{key: value for key, value in shape.items() if key != "window"})
    if op in MIXER_OPS:
        return why_not(op, shape, on_gpu) or mixer_case(op, shape)
    if op in ("sparse_attention", "indexer"):
        return "the profiler has no kernel for it, so it is priced by formula"
    if not on_gpu and shape["bytes"] > MAX_HOST_BYTES:
        return "only a GPU can time it"
    if op in ("copy", "adamw"):
        return (copy_case if op == "copy" else adamw_case)(shape["bytes"])
    name, own = next((name, own) for name, own in OPS.items() if own.priced_as == op)
    rows = shape["bytes"] / (2 * own.usual_width * own.forward_traffic)
    return op_case(name, "fused", False, max(round(rows / 8), 1) * 8, own.usual_width)
