"""A condition for launching, with a name and a reason."""

from typing import Generic, NamedTuple

from ..base.arithmetic import N, Value
from .axes import Axes


class Rule(NamedTuple, Generic[N]):
    name: str
    holds: Value[N]
    needs: str
    axes: tuple[str, ...] = ()  # whose values a refusal quotes
    # The solver works at the smallest micro-batch, so it may use only rules that a smaller one cannot break.
    holds_at_smaller_micro_batches: bool = True

    def refusal(self, axes: Axes[int]) -> str:
        values = ", ".join(f"{axis}={axes.by_name()[axis]}" for axis in self.axes)
        return f"{self.needs} ({values})" if values else self.needs
