"""Prices that many layouts share, worked out once and dealt out as an array."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

Key = tuple[Any, ...]


class RowCache:
    def __init__(self) -> None:
        self._tables: defaultdict[Hashable, dict[Key, np.ndarray]] = defaultdict(dict)

    def gather(self, table: Hashable, keys: list[Key], row: Callable[..., Any]) -> np.ndarray:
        """`row(*key)` for each key. `table` names all else that a row depends on."""
        known, numbers = self._tables[table], dict[Key, int]()
        index = [numbers.setdefault(key, len(numbers)) for key in keys]
        for key in numbers:
            if key not in known:
                known[key] = np.array(row(*key), dtype=float)
        return np.array([known[key] for key in numbers]).take(index, axis=0)
