"""Compiling a loop with numba. Its cache on disk only saves time, so no fault of that cache may stop an estimate."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    def load_overload(self, *args: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            return super().load_overload(*args)

    def save_overload(self, *args: Any) -> None:
        with suppress(Exception):  # a full disk, or the same damage
            super().save_overload(*args)


def compiled(function: Callable[..., Any]) -> Any:
    dispatcher: Any = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder can be written, as in a read-only container
        dispatcher._cache = _OptionalCache(function)  # as `cache=True` does, which takes no other class
    return dispatcher
