"""The few operations that memory terms and launch rules are written in.

One formula then serves an estimate (integers), a search (NumPy arrays) and CP-SAT (solver terms). All three use exact
integer arithmetic, so they agree to the byte. `+`, `-`, `*`, `//` and comparisons are the values' own.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Protocol, Self, TypeAlias, TypeVar

import numpy as np


class Number(Protocol):
    """A non-negative integer, an array of them, or a solver term. A truth is one of these that is 0 or 1."""

    def __add__(self, other: Self | int, /) -> Self | int: ...
    def __radd__(self, other: Self | int, /) -> Self | int: ...
    def __sub__(self, other: Self | int, /) -> Self | int: ...
    def __rsub__(self, other: int, /) -> Self | int: ...
    def __mul__(self, other: Self | int, /) -> Self | int: ...
    def __rmul__(self, other: Self | int, /) -> Self | int: ...
    def __floordiv__(self, other: Self | int, /) -> Self | int: ...
    def __rfloordiv__(self, other: Self | int, /) -> Self | int: ...
    def __lt__(self, other: Self | int, /) -> Self | int: ...
    def __le__(self, other: Self | int, /) -> Self | int: ...
    def __gt__(self, other: Self | int, /) -> Self | int: ...
    def __ge__(self, other: Self | int, /) -> Self | int: ...


N = TypeVar("N", bound=Number)
Value: TypeAlias = N | int  # constants mix with every kind of number, so Value[int] is a plain int
Column: TypeAlias = np.ndarray | int


class Arithmetic(Protocol[N]):
    def minimum(self, first: Value[N], second: Value[N]) -> Value[N]: ...
    def maximum(self, *values: Value[N]) -> Value[N]: ...
    def where(self, condition: Value[N], then: Value[N], otherwise: Value[N]) -> Value[N]: ...
    def select(self, key: Value[N], options: Mapping[int, Value[N]]) -> Value[N]: ...
    def divides(self, divisor: Value[N], number: Value[N]) -> Value[N]: ...
    def any_of(self, *conditions: Value[N]) -> Value[N]: ...
    def all_of(self, *conditions: Value[N]) -> Value[N]: ...


def ceil_div(number: Value[N], divisor: Value[N]) -> Value[N]:
    return (number + divisor - 1) // divisor


class Scalars:
    def minimum(self, first: int, second: int) -> int:
        return min(first, second)

    def maximum(self, *values: int) -> int:
        return max(values)

    def where(self, condition: int, then: int, otherwise: int) -> int:
        return then if condition else otherwise

    def select(self, key: int, options: Mapping[int, int]) -> int:
        return options[key]

    def divides(self, divisor: int, number: int) -> bool:
        return number % divisor == 0

    def any_of(self, *conditions: int) -> bool:
        return any(conditions)

    def all_of(self, *conditions: int) -> bool:
        return all(conditions)


class Arrays:
    def minimum(self, first: Column, second: Column) -> np.ndarray:
        return np.minimum(first, second)

    def maximum(self, *values: Column) -> np.ndarray:
        return np.asarray(reduce(np.maximum, values))

    def where(self, condition: Column, then: Column, otherwise: Column) -> np.ndarray:
        return np.where(condition, then, otherwise)

    def select(self, key: Column, options: Mapping[int, Column]) -> Column:
        """Most options are a plain 0, or all the same object, and then cost no pass over the array."""
        first, *others = options.values()
        if all(value is first for value in others):
            return first
        kept = {int(option): value for option, value in options.items() if not isinstance(value, int) or value}
        return sum((key == option) * value for option, value in kept.items())

    def divides(self, divisor: Column, number: Column) -> Column:
        return number % divisor == 0

    def any_of(self, *conditions: Column) -> np.ndarray:
        return np.asarray(reduce(np.logical_or, conditions))

    def all_of(self, *conditions: Column) -> np.ndarray:
        return np.asarray(reduce(np.logical_and, conditions))


SCALARS = Scalars()
ARRAYS = Arrays()
