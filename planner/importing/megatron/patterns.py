"""The little languages in which Megatron's flags list layers. Megatron evaluates them; these only parse."""

import ast
import re

from ....models.base.errors import InputError
from ....models.base.limits import MAX_CHUNKS, check_limit
from ....models.base.messages import shown

_LONGEST = 16 * MAX_CHUNKS
_REPEAT = re.compile(r"(?:\(([^()]*+)\)|([A-Za-z]))\*(\d{1,6})")


def listed_pattern(text: str) -> list[int]:
    """Such as ([0]*3+[1]*58)."""
    check_limit(len(text), _LONGEST, "characters in a pattern")
    try:
        value = _value(ast.parse(text.strip(" '\""), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        value = None
    if not isinstance(value, list):
        raise InputError(f"{shown(text)} is no pattern of layers", fix="Write one like ([0]*3+[1]*58).")
    return value


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [int(_value(item)) for item in items]  # type: ignore[arg-type]
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult() as operator, right=right):
            first, second = _value(left), _value(right)
            sizes = [each if isinstance(each, int) else len(each) for each in (first, second)]
            if (sum(sizes) if isinstance(operator, ast.Add) else sizes[0] * sizes[1]) <= _LONGEST:
                return first + second if isinstance(operator, ast.Add) else first * second  # type: ignore[operator]
    raise ValueError


def per_layer(text: str, layers: int, by_period: str) -> list[bool]:
    """A list, or a period. `by_period` is "first" if the first of each period is on, else "last" or "but_last"."""
    if not text.isdecimal():
        pattern = listed_pattern(text)
        if len(pattern) != layers:
            raise InputError(f"it lists {len(pattern)} layers, and the model has {layers}")
        return [bool(each) for each in pattern]
    period = max(int(text[:9]), 1)
    if by_period == "first":
        return [at % period == 0 for at in range(layers)]
    return [((at + 1) % period == 0) == (by_period == "last") for at in range(layers)]


def layers_of_layout(text: str) -> list[int]:
    """The decoder layers in each chunk of a layout such as Et*3|(tt|)*29,m|L, or of its form as lists."""
    check_limit(len(text), _LONGEST, "characters in a layout")
    if text.startswith("["):
        return [chunk.count("decoder") for chunk in re.findall(r"\[([^][]*+)\]", text)]
    text = re.sub(r"""[,\s"'\\]""", "", text)
    while match := _REPEAT.search(text):
        repeated = match[1] or match[2] or ""
        check_limit(len(text) + len(repeated) * int(match[3]), _LONGEST, "characters in a layout")
        text = text[: match.start()] + repeated * int(match[3]) + text[match.end() :]
    if not re.fullmatch(r"[EtmL|()]*+", text):
        raise InputError(f"{shown(text)} is no pipeline layout", fix="Write one like Et*3|(tt|)*29,m|L.")
    return [chunk.count("t") for chunk in text.split("|")]
