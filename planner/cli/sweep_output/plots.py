"""Where a plot's marks and ticks go. The report's template draws them as SVG."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, floor, log10
from typing import NamedTuple

WIDTH, HEIGHT = 560, 360
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 16, 12, HEIGHT - 44
MARGIN = 0.06  # of an axis, beyond its outermost marks
MOST_TICKS = 8


class Axis(NamedTuple):
    title: str
    pixel: Callable[[float], float]
    ticks: list[tuple[float, str]]  # pixel, label


class Mark(NamedTuple):
    x: float
    y: float
    tooltip: str
    ringed: bool


class Plot(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: list[list[Mark]]  # one for each series
    guide: list[tuple[float, float]]  # a dashed line, in the axes' units


def log_axis(title: str, values: Iterable[float], start: float, end: float, ticks: Sequence[float] = ()) -> Axis:
    logs = [log10(value) for value in values]
    margin = max(MARGIN * (max(logs) - min(logs)), 0.02)
    low, high = min(logs) - margin, max(logs) + margin

    def pixel(value: float) -> float:
        return round(start + (end - start) * (log10(value) - low) / (high - low), 1)

    labelled: list[tuple[float, str]] = []
    for tick in ticks or _round_numbers(10**low, 10**high):
        if not labelled or abs(pixel(tick) - labelled[-1][0]) >= abs(end - start) / (MOST_TICKS + 4):
            labelled.append((pixel(tick), f"{tick:,}" if ticks else _short(tick)))
    return Axis(title, pixel, labelled)


def share_axis(title: str, start: float, end: float) -> Axis:
    def pixel(share: float) -> float:
        return round(start + (end - start) * share / (1 + MARGIN), 1)

    return Axis(title, pixel, [(pixel(fifths / 5), f"{fifths / 5:.0%}") for fifths in range(6)])


def _round_numbers(low: float, high: float) -> list[float]:
    """The roundest that give three ticks or more."""
    decades = range(floor(log10(low)), ceil(log10(high)) + 1)
    for leads in ((1,), (1, 2, 5), range(1, 10), *([n / per for n in range(per, 10 * per)] for per in (2, 5, 10, 50))):
        ticks = [lead * 10.0**decade for decade in decades for lead in leads if low <= lead * 10.0**decade <= high]
        if len(ticks) >= 3:
            break
    return ticks


def _short(value: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= size), (1, ""))
    return f"{value / size:g}{unit}"
