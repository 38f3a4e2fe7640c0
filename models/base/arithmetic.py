"""The few operations that memory terms and launch rules are written in.

One formula then serves an estimate (integers), a search (NumPy arrays) and CP-SAT (solver expressions). All three
use exact integer arithmetic, so they agree to the byte. `+`, `-`, `*`, `//` and comparisons are the values' own.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, Protocol

import numpy as np

Value = Any  # a non-negative integer, an array of them, or a solver expression
Truth = Any


class Arithmetic(Protocol):
    def minimum(self, first: Value, second: Value) -> Value: ...
    def maximum(self, *values: Value) -> Value: ...
    def where(self, condition: Truth, then: Value, otherwise: Value) -> Value: ...
    def select(self, key: Value, options: Mapping[int, Value]) -> Value: ...
    def divides(self, divisor: Value, number: Value) -> Truth: ...
    def any_of(self, *conditions: Truth) -> Truth: ...
    def all_of(self, *conditions: Truth) -> Truth: ...


def ceil_div(number: Value, divisor: Value) -> Value:
    return (number + divisor - 1) // divisor


class Scalars:
    def minimum(self, first: int, second: int) -> int:
        return min(first, second)

    def maximum(self, *values: int) -> int:
        return max(values)

    def where(self, condition: bool, then: int, otherwise: int) -> int:
        return then if condition else otherwise

    def select(self, key: int, options: Mapping[int, int]) -> int:
        return options[key]

    def divides(self, divisor: int, number: int) -> bool:
        return number % divisor == 0

    def any_of(self, *conditions: bool) -> bool:
        return any(conditions)

    def all_of(self, *conditions: bool) -> bool:
        return all(conditions)


class Arrays:
    def minimum(self, first: Value, second: Value) -> Value:
        return np.minimum(first, second)

    def maximum(self, *values: Value) -> Value:
        return reduce(np.maximum, values)

    def where(self, condition: Truth, then: Value, otherwise: Value) -> Value:
        return np.where(condition, then, otherwise)

    def select(self, key: Value, options: Mapping[int, Value]) -> Value:
        return sum((key == option) * value for option, value in options.items())

    def divides(self, divisor: Value, number: Value) -> Truth:
        return number % divisor == 0

    def any_of(self, *conditions: Truth) -> Truth:
        return reduce(np.logical_or, conditions)

    def all_of(self, *conditions: Truth) -> Truth:
        return reduce(np.logical_and, conditions)


SCALARS = Scalars()
ARRAYS = Arrays()
