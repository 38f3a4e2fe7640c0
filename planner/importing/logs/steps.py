"""The median of a run's steps, without its warm-up, in bounded memory."""

from collections import Counter
from itertools import accumulate

WARM_UP_STEPS = 3  # kernels compile, the allocator grows and graphs are captured
_MOST_VALUES = 20_000


class Steps:
    """One figure a logged step, such as its time. Past `_MOST_VALUES` different ones, they lose a digit."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()
        self.latest_warm_up: float | None = None  # other than a first step
        self.is_started = False  # the log has shown a start, so its next steps are that start's first
        self._digits = 7
        self._first: int | None = None
        self._last: int | None = None

    def start(self) -> None:
        self.is_started, self._first, self._last = True, None, None

    def add(self, step: int, value: float) -> None:
        """`value` is the mean over the steps since the last that was logged. Ranks repeat a step, and some lag."""
        before = self._last
        if before is not None and step <= before:
            if before - step <= WARM_UP_STEPS:
                return
            self.start()
            before = None
        self._last = step
        if before is None:
            self.is_started |= step <= WARM_UP_STEPS
            self._first = step
            is_warm = not self.is_started
        else:
            covered = before - (self._first or 0) + 1
            is_warm = not self.is_started or covered >= WARM_UP_STEPS or step - before > WARM_UP_STEPS
        if is_warm and value > 0:
            self.counts[float(f"{value:.{self._digits}g}")] += 1
            if len(self.counts) > _MOST_VALUES:
                self._coarsen()
        elif before is not None and value > 0:
            self.latest_warm_up = value

    def forget(self) -> None:
        self.counts.clear()
        self.latest_warm_up = None

    def _coarsen(self) -> None:
        self._digits -= 1
        counts, self.counts = self.counts, Counter()
        for value, count in counts.items():
            self.counts[float(f"{value:.{self._digits}g}")] += count


def median(counts: Counter[float]) -> float:
    values, total = sorted(counts), counts.total()
    reached = list(zip(accumulate(counts[value] for value in values), values, strict=True))
    low, high = (next(value for upto, value in reached if upto > at) for at in ((total - 1) // 2, total // 2))
    return (low + high) / 2
