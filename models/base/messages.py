"""The parts that messages about input are made of."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from .errors import InputError

_LONGEST_SHOWN = 80
_JOINERS = "\u200c\u200d"  # invisible, and part of Persian words and of emoji
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _LONGEST_SHOWN
_BRIEF.maxlevel = 2


def shown(value: object) -> str:
    """A value as a message quotes it: short, on one line, and free of control characters."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # an integer with more digits than Python prints
        return "a huge number"


def printable(text: str) -> str:
    """Without what a terminal would obey or a database refuse."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in _JOINERS else "?" for letter in text)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower()[:_LONGEST_SHOWN], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    match = nearest(word, known)
    return f"Did you mean {match}?" if match else otherwise


@contextmanager
def located(*, file: str | None = None, within: str | None = None) -> Iterator[None]:
    """Says where an InputError from the block arose, unless it already names a file of its own."""
    try:
        yield
    except InputError as error:
        if error.file is None:
            error.file = file and printable(file)
            error.field = ".".join(part for part in (within, error.field) if part) or None
        raise
