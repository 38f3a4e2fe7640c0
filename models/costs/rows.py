"""Prices that many layouts share, worked out once and dealt out as arrays.

One layout can also be priced at many sites at once. Each price is then an array by site, which passes through the
formulas as a float would, and the sites take the layouts' place on the last axis.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

Key = TypeVar("Key", bound=Hashable)


class Rows(Generic[Key]):
    """`row` is told nothing of a layout but its key, so a remembered result cannot be stale."""

    def __init__(self, row: Callable[[Key], Sequence[ArrayLike]], sites: int = 0):
        self._row, self._sites = row, sites
        self._numbers: dict[Key, int] = {}
        self._items: list[np.ndarray] = []  # the first axis of each is the key's number

    def gather(self, keys: Iterable[Key]) -> list[np.ndarray]:
        """One array for each item of a row: with that item's axes reversed, and then an axis for the keys."""
        if self._sites:  # all the keys are the same
            items = (np.array(_by_site(item, self._sites)).T for item in self._row(next(iter(keys))))
            return [np.moveaxis(item, 0, -1) for item in items]
        keys, numbers = list(keys), self._numbers
        if None in (index := list(map(numbers.get, keys))):
            self._add(dict.fromkeys(key for key, number in zip(keys, index, strict=True) if number is None))
            index = list(map(numbers.get, keys))
        places = np.array(index)
        return [np.ascontiguousarray(items.take(places, axis=0).T) for items in self._items]

    def _add(self, keys: Collection[Key]) -> None:
        new = [np.array(items) for items in zip(*map(self._row, keys), strict=True)]
        self._items = list(map(np.concatenate, zip(self._items, new, strict=True))) if self._items else new
        self._numbers.update(zip(keys, count(len(self._numbers))))


def _by_site(item: Any, sites: int) -> Any:
    if isinstance(item, list | tuple):
        return [_by_site(part, sites) for part in item]
    return item if isinstance(item, np.ndarray) else np.full(sites, item)


def greater(first: Any, second: Any) -> Any:
    """Of prices that may be by site. NumPy is ten times slower than `max` on floats."""
    by_site = isinstance(first, np.ndarray) or isinstance(second, np.ndarray)
    return np.maximum(first, second) if by_site else max(first, second)


def lesser(first: Any, second: Any) -> Any:
    by_site = isinstance(first, np.ndarray) or isinstance(second, np.ndarray)
    return np.minimum(first, second) if by_site else min(first, second)


def ratio(part: Any, whole: Any) -> Any:
    """Where the whole is 0, the part."""
    return part / (whole + (whole == 0))
