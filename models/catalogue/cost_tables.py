"""The cost tables that ship with meshplan."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from ..hardware.gpu import Gpu
from ..hardware.kernels import Kernel, Stream
from ..hardware.measurements import kernel_of, mean_times_s
from ..hardware.rooflines import analytic_time_s
from ..hardware.table import ANALYTIC_TABLE, CostTable, same_die
from .gpus import find_gpu, known_gpu

BUILTIN_FOLDER = Path(__file__).parent / "data" / "cost_tables"


def builtin_table(gpu: Gpu) -> CostTable:
    """The table that ships for this GPU, its base, or another with that die; else the analytic model."""
    return _builtin_table(gpu.base or gpu.name)


@cache
def _builtin_table(name: str) -> CostTable:
    gpu = known_gpu(name)
    cards = [find_gpu(path.stem) for path in sorted(BUILTIN_FOLDER.glob("*.json"))]
    relatives = [card for card in cards if gpu and same_die(card, gpu)]
    if gpu is None or not relatives:
        return ANALYTIC_TABLE
    return _pooled_table(min(relatives, key=lambda card: abs(card.hbm_gb_per_s - gpu.hbm_gb_per_s)), tuple(relatives))


@cache
def _pooled_table(card: Gpu, relatives: tuple[Gpu, ...]) -> CostTable:
    """Cards of one die hold different clocks at their power limit. That is the luck of one card, not a trait of its
    type, so a math kernel takes the mean of their ratios to the analytic time, which knows each one's memory."""
    times_s = dict(shipped_times_s(card))
    others = [(other, shipped_times_s(other)) for other in relatives if other is not card]
    for kernel, own_s in times_s.items():
        if not isinstance(kernel, Stream):
            analytic_s = analytic_time_s(card, kernel)
            ratios = [known[kernel] / analytic_time_s(other, kernel) for other, known in others if kernel in known]
            times_s[kernel] = analytic_s * geometric_mean([own_s / analytic_s, *ratios])
    return CostTable(card, times_s)


@cache
def shipped_times_s(card: Gpu) -> Mapping[Kernel, float]:
    rows = json.loads((BUILTIN_FOLDER / f"{card.name}.json").read_bytes())["rows"]
    timed = [(kernel_of(op, dtype, shape), time_us * 1e-6) for op, dtype, shape, time_us, _ in rows]
    return mean_times_s((kernel, time_s) for kernel, time_s in timed if kernel)
