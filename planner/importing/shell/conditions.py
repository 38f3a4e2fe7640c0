"""`test`, `[` and `[[`. None is a result that depends on something outside the script."""

import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from ..sources import is_all_unknown, is_unknown

Truth = bool | None

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_CHOICES = re.compile(r"\^?\(?([\w|.-]*+)\)?\$?")  # a regular expression that only lists words


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_of(truths: Sequence[Truth]) -> Truth:
    return True if True in truths else None if None in truths else False


def all_of(truths: Sequence[Truth]) -> Truth:
    return negated(any_of([negated(truth) for truth in truths]))


def holds(words: Sequence[str], settle: Callable[[str, bool], str]) -> Truth:
    """`settle(word, asks_if_set)` may take a variable that the script does not set as empty."""
    for joiners, join in ((("||", "-o"), any_of), (("&&", "-a"), all_of)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joiners and not depth and at:
                return join([holds(words[:at], settle), holds(words[at + 1 :], settle)])
    match words:
        case ["!", *rest] if rest:
            return negated(holds(rest, settle))
        case ["(", *inner, ")"]:
            return holds(inner, settle)
        case [] | ["-z"]:
            return bool(words)
        case [word] | ["-n", word]:
            return _is_filled(settle(word, True))
        case ["-z", word]:
            return negated(_is_filled(settle(word, True)))
        case [left, "=" | "==" | "!=" as sign, right]:
            asks_if_set = "" in (left, right)
            same = matches(settle(left, asks_if_set), settle(right, asks_if_set))
            return negated(same) if sign == "!=" else same
        case [left, "=~", right] if (choices := _CHOICES.fullmatch(right)) and not is_unknown(left):
            start, end = "*" * (right[:1] != "^"), "*" * (right[-1:] != "$")
            return any(fnmatchcase(left, f"{start}{choice}{end}") for choice in choices[1].split("|"))
        case [left, sign, right] if sign in _NUMERIC and all(re.fullmatch(r"-?\d{1,18}", it) for it in (left, right)):
            return _NUMERIC[sign](int(left), int(right))
        case [sign, _] if sign in ("=", "==", "!=", *_NUMERIC):  # an empty variable without quotes
            return False
    return None


def matches(text: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    return None if is_unknown(text) or is_unknown(pattern) else text == pattern or fnmatchcase(text, pattern)


def _is_filled(word: str) -> Truth:
    return None if is_all_unknown(word) else bool(word)
