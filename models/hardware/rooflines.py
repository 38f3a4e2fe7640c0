"""What a kernel takes in a benchmark of its own, from the datasheet alone.

A cost table corrects these times by measurements. What a whole training step adds is in `constants`.
"""

from math import ceil, hypot, sqrt
from typing import NamedTuple

from ..base.values import Precision
from .collectives import collective_floor_s, collective_time_s
from .gpu import Generation, Gpu
from .kernels import Collective, FusedAttention, Gemm, GroupedGemm, Kernel, MixingKernel, Stream, visible_keys
from .mixing import Rates, mixing_bytes, mixing_flops, mixing_time_s

ELEMENT_BYTES: dict[Precision, float] = {"fp4": 0.5, "fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
ATTENTION_BACKWARD_FLOPS = 2.5  # five matmuls, the scores recomputed among them, against forward's two


class Chip(NamedTuple):
    processors: int
    burst_of_peak: float  # the best GEMM, where the catalogue has no measurement
    sustained_of_burst: float  # after the power limit has lowered the clock
    attention_of_gemm: dict[str, tuple[float, float]]  # forward and backward rates on long sequences, by kernel
    tflops_per_w: float = 0.9  # of the part that those shares describe


_PORTABLE_ATTENTION = {"flash1": (0.3, 0.25), "flash2": (0.55, 0.42), "vendor": (0.65, 0.5)}
_AMPERE_ATTENTION = {"flash1": (0.58, 0.42), "flash2": (0.88, 0.78), "vendor": (0.88, 0.78)}
CHIPS: dict[Generation, Chip] = {
    "ampere": Chip(108, 0.87, 0.95, _AMPERE_ATTENTION, 0.78),
    "ada": Chip(142, 0.7, 0.85, _AMPERE_ATTENTION, 1.03),
    "hopper": Chip(132, 0.8, 0.85, {"flash1": (0.34, 0.26), "flash2": (0.48, 0.43), "vendor": (0.93, 0.76)}, 1.41),
    "blackwell": Chip(148, 0.77, 0.85, {"flash1": (0.2, 0.16), "flash2": (0.27, 0.24), "vendor": (0.9, 0.75)}, 2.25),
    "cdna3": Chip(304, 0.51, 0.9, _PORTABLE_ATTENTION, 1.74),
    "cdna4": Chip(256, 0.62, 0.9, _PORTABLE_ATTENTION, 1.78),
    "ascend": Chip(24, 0.75, 0.95, _PORTABLE_ATTENTION),
    "other": Chip(128, 0.75, 0.85, _PORTABLE_ATTENTION),
}
UNTHROTTLED_TFLOPS_PER_W = 0.3  # a part cut down this far, such as the H20, never reaches its power limit
THROTTLED_TFLOPS_PER_W = 0.75  # from about the A100's on, a part runs at its limit
UNTHROTTLED_OF_PEAK = 0.92
NARROW_OF_BF16_EFFICIENCY: dict[Precision, float] = {"fp8": 0.87, "fp4": 0.87**2}  # the same loss at each halving
COPY_OF_PEAK = 0.89
KERNEL_START_S = 2.5e-6
TILE = 128
PROLOGUE_DEPTH = 160  # a tile's set-up and write-out cost as much as this much more of k
ATTENTION_RAMP_KEYS = 300  # likewise for a block of queries, with the masked half of its diagonal block


def analytic_time_s(gpu: Gpu, kernel: Kernel) -> float:
    if isinstance(kernel, Stream):
        return KERNEL_START_S + _copy_time_s(gpu, kernel)
    if isinstance(kernel, Collective):
        return collective_time_s(gpu, kernel)
    if isinstance(kernel, FusedAttention):
        return _attention_time_s(gpu, kernel)
    if isinstance(kernel, MixingKernel):
        rates = Rates(sustained_flops_per_s(gpu, "bf16"), gpu.hbm_gb_per_s * 1e9 * COPY_OF_PEAK, KERNEL_START_S)
        return mixing_time_s(kernel, rates)
    return _gemm_time_s(gpu, kernel)


def floor_time_s(gpu: Gpu, kernel: Kernel) -> float:
    """The datasheet roofline, which no measurement can beat."""
    if isinstance(kernel, Collective):
        return collective_floor_s(gpu, kernel)
    memory_s = hbm_bytes(kernel) / (gpu.hbm_gb_per_s * 1e9)
    if isinstance(kernel, Stream):
        return memory_s
    if isinstance(kernel, MixingKernel):
        return max(memory_s, mixing_flops(kernel) / _peak_flops_per_s(gpu, "bf16"))
    dtype = "bf16" if isinstance(kernel, FusedAttention) else kernel.dtype
    return max(memory_s, flops(kernel) / _peak_flops_per_s(gpu, dtype))


def flops(kernel: Gemm | GroupedGemm | FusedAttention | MixingKernel) -> float:
    if isinstance(kernel, MixingKernel):
        return mixing_flops(kernel)
    if isinstance(kernel, FusedAttention):
        pairs = kernel.batch * kernel.heads * kernel.seq_len * visible_keys(kernel.seq_len, kernel.window)
        return 2 * pairs * (kernel.head_dim + kernel.value_dim) * (ATTENTION_BACKWARD_FLOPS if kernel.backward else 1)
    return 2.0 * _groups(kernel) * kernel.m * kernel.n * kernel.k


def hbm_bytes(kernel: Gemm | GroupedGemm | FusedAttention | Stream | MixingKernel) -> float:
    if isinstance(kernel, MixingKernel):
        return mixing_bytes(kernel)
    if isinstance(kernel, Stream):
        return kernel.bytes
    if isinstance(kernel, FusedAttention):
        elements = (kernel.heads + kernel.kv_heads) * (kernel.head_dim + kernel.value_dim)
        return 2.0 * kernel.batch * kernel.seq_len * elements * (2 if kernel.backward else 1)
    size = ELEMENT_BYTES[kernel.dtype]
    return _groups(kernel) * (size * kernel.k * (kernel.m + kernel.n) + max(size, 2) * kernel.m * kernel.n)


def sustained_flops_per_s(gpu: Gpu, dtype: Precision) -> float:
    chip = CHIPS[gpu.generation]
    if gpu.burst_matmul_tflops:
        of_peak = min(gpu.burst_matmul_tflops / gpu.bf16_tflops, 1.0) * chip.sustained_of_burst
    else:
        # At its limit, a part's clock grows about as the root of the power that it has for each FLOP.
        power = chip.tflops_per_w * gpu.tdp_w / gpu.bf16_tflops if gpu.tdp_w else 1.0
        of_peak = min(chip.burst_of_peak * chip.sustained_of_burst * sqrt(max(power, 1.0)), UNTHROTTLED_OF_PEAK)
    if dtype == "fp4" and gpu.fp4_tflops:  # by the same law, more fp4 units on the same power give less than their peak
        of_peak /= sqrt(max(gpu.fp4_tflops / (4 * gpu.bf16_tflops), 1.0))
    return _peak_flops_per_s(gpu, dtype) * of_peak * NARROW_OF_BF16_EFFICIENCY.get(dtype, 1.0)


def _with_headroom(gpu: Gpu, throttled: float, unthrottled: float) -> float:
    """Attention's efficiency, which moves evenly from the first to the second with the power for each FLOP."""
    if gpu.tdp_w is None:
        return throttled
    spare = THROTTLED_TFLOPS_PER_W - gpu.bf16_tflops / gpu.tdp_w
    headroom = min(max(spare / (THROTTLED_TFLOPS_PER_W - UNTHROTTLED_TFLOPS_PER_W), 0.0), 1.0)
    return throttled + headroom * max(unthrottled - throttled, 0.0)


def _copy_time_s(gpu: Gpu, kernel: Gemm | GroupedGemm | FusedAttention | Stream) -> float:
    return hbm_bytes(kernel) / (gpu.hbm_gb_per_s * 1e9 * COPY_OF_PEAK)


def _peak_flops_per_s(gpu: Gpu, dtype: Precision) -> float:
    return (gpu.peak_tflops(dtype) or gpu.bf16_tflops) * 1e12


def _groups(kernel: Gemm | GroupedGemm) -> int:
    return kernel.groups if isinstance(kernel, GroupedGemm) else 1


def _occupancy(gpu: Gpu, tiles: float) -> float:
    """The last wave of tiles leaves processors idle: a quarter of them on average, as libraries vary the tile."""
    return tiles / hypot(tiles + CHIPS[gpu.generation].processors / 4, CHIPS[gpu.generation].processors / 2)


def _padded(size: int, multiple: int) -> int:
    return ceil(size / multiple) * multiple


def _gemm_time_s(gpu: Gpu, gemm: Gemm | GroupedGemm) -> float:
    outputs = _groups(gemm) * _padded(gemm.m, TILE // 2) * _padded(gemm.n, TILE // 2)
    depth = gemm.k + PROLOGUE_DEPTH * 2 / ELEMENT_BYTES[gemm.dtype]
    split_k = max(1.0, gemm.k / 8192)  # a long reduction is shared out to fill the chip
    rate = sustained_flops_per_s(gpu, gemm.dtype) * _occupancy(gpu, outputs / TILE**2 * split_k)
    # The sustained rate was measured on a large square GEMM, with that GEMM's own prologue in it.
    math_s = 2 * outputs * depth / rate * 8192 / (8192 + PROLOGUE_DEPTH)
    memory_s = _copy_time_s(gpu, gemm)
    return KERNEL_START_S + (math_s**3 + memory_s**3) ** (1 / 3)


def _attention_time_s(gpu: Gpu, attention: FusedAttention) -> float:
    keys = visible_keys(attention.seq_len, attention.window)
    width = attention.head_dim + attention.value_dim
    padded_width = _padded(attention.head_dim, 32) + _padded(attention.value_dim, 32)
    # Softmax costs the same for every score, so narrow heads pay relatively more for it.
    width_efficiency = width / padded_width * min(1.0, 1.45 * padded_width / (padded_width + 115))
    tiles = attention.batch * attention.heads * ceil(attention.seq_len / TILE)
    of_gemm = CHIPS[gpu.generation].attention_of_gemm[attention.kernel][attention.backward]
    of_gemm = _with_headroom(gpu, of_gemm, _AMPERE_ATTENTION[attention.kernel][attention.backward])
    # Causal tiles differ in length, so the longest ones leave about a whole wave idle.
    occupancy = tiles / (tiles + CHIPS[gpu.generation].processors)
    efficiency = of_gemm * width_efficiency * occupancy * keys / (keys + ATTENTION_RAMP_KEYS)
    math_s = flops(attention) / (sustained_flops_per_s(gpu, "bf16") * efficiency)
    return KERNEL_START_S + max(math_s, _copy_time_s(gpu, attention))
