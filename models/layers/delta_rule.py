"""The chunked delta rule, which Gated DeltaNet and Kimi delta attention both run."""

from collections.abc import Iterator

from ..base.arithmetic import Arithmetic, N, ceil_div
from ..graph.mixing import Scan
from ..graph.ops import Elementwise, Launches, Op
from ..graph.tensors import Share, Tensor
from ..layout.axes import Axes
from ..layout.rule import Rule
from .common import FP32
from .part import Build
from .recurrent import SCALARS_PER_HEAD, by_heads, has_scan_kernels


def delta_rule(build: Build, scan: Scan) -> list[Op]:
    return _kernels(build, scan) if has_scan_kernels(build) else _pytorch(build, scan)


def delta_rules(math: Arithmetic[N], axes: Axes[N], key_heads: int) -> Iterator[Rule[N]]:
    """cp trades its part of the sequence for a part of the heads."""
    holds = math.divides(axes.mesh.tp * axes.mesh.cp, key_heads)
    needs = f"tp * cp must divide the {key_heads} key heads of linear attention"
    yield Rule("tp_cp_divide_linear_heads", holds, needs, ("tp", "cp"))


def _kernels(build: Build, scan: Scan) -> list[Op]:
    """flash-linear-attention saves its inputs and each chunk's triangular inverse. Backward rebuilds the states."""
    size, by_channel = build.style.element_bytes, scan.rule == "kimi_delta"
    keys, values, own_keys = scan.heads * scan.key_dim, scan.heads * scan.value_dim, scan.key_heads * scan.key_dim
    # Model code hands the kernel its key heads as they are. Others first repeat them for each value head.
    repeats = own_keys < keys and not build.style.runs_model_code
    copied = size * (2 * own_keys + values + 2 * keys * repeats)  # the kernel takes contiguous tensors
    forward_bytes = 0 if build.style.runs_model_code else 2 * copied  # an eager convolution's time includes that copy
    copies = Op("projection", Elementwise(forward_bytes, 2 * copied, Share.TENSOR), Launches(3, 3))
    decays, inverses = FP32 * (keys if by_channel else scan.heads), size * scan.heads * scan.chunk * (1 + by_channel)
    saved = by_heads(size * (2 * own_keys + 2 * keys * repeats + values), decays, inverses)
    states = size * keys * scan.value_dim // scan.chunk
    scratch = by_heads(2 * states, size * (5 * keys + 5 * values), 3 * decays)
    launches = Launches(8, 12) if by_channel else Launches(7, 10)
    return [copies, Op("scan", scan, launches, saved, Tensor(size * values, Share.TENSOR), scratch)]


def _pytorch(build: Build, scan: Scan) -> list[Op]:
    """Model code's fallback works in fp32, loops over the chunks, and leaves autograd to save every step."""
    chunk, key, value, chunks = scan.chunk, scan.key_dim, scan.value_dim, ceil_div(build.seq_len, scan.chunk)
    states = key * value // chunk
    if scan.rule == "kimi_delta":  # a decay for each pair of tokens and each channel, and an inverse made row by row
        each_head = 3 * chunk * key + chunk * chunk // 3 + 11 * key + 3 * value + 2 * chunk + states
        steps, largest = 20 * chunks + 7 * chunk, 3 * chunk * key
    else:
        each_head = 8 * key + 3 * value + 5 * chunk + states
        steps, largest = 9 * chunks, 2 * (key + value + chunk)
    saved = FP32 * scan.heads * (each_head + SCALARS_PER_HEAD)
    # Each chunk is a slice, whose gradient is written into zeros of the whole sequence's size, and added.
    slices = (
        4 * chunks * FP32 * scan.heads * (chunk * key if scan.rule == "kimi_delta" else 3 * key + 2 * value + chunk)
    )
    traffic = Elementwise(4 * saved, 8 * saved + slices, Share.TENSOR)
    scratch = by_heads(FP32 * scan.heads * largest)
    return [
        Op("scan", scan),
        Op("scan", traffic, Launches(40 + steps, 80 + 4 * steps), by_heads(saved), scratch=scratch),
    ]
