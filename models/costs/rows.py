"""Prices that many layouts share, worked out once and dealt out as arrays."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

Key = TypeVar("Key", bound=Hashable)


class Rows(Generic[Key]):
    """`row` is told nothing of a layout but its key, so a remembered result cannot be stale."""

    def __init__(self, row: Callable[[Key], Sequence[ArrayLike]]):
        self._row = row
        self._known: dict[Key, list[np.ndarray]] = {}

    def gather(self, keys: Iterable[Key]) -> list[np.ndarray]:
        """One array for each item of a row: with that item's axes reversed, and then an axis for the keys."""
        numbers: dict[Key, int] = {}
        index = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        for key in numbers:
            if key not in self._known:
                self._known[key] = [np.array(item) for item in self._row(key)]
        by_item = zip(*(self._known[key] for key in numbers), strict=True)
        return [np.array(items).T.take(index, axis=-1) for items in by_item]
