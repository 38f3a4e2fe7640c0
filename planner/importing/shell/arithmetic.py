"""The shell's arithmetic, and that of expr and bc. Python's parser reads it, and nothing is evaluated but numbers."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ..sources import is_unknown, undecided, unknown_names

_LONGEST = 2000
_LARGEST = 2**63
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.BitAnd: operator.and_},
    **{ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.RShift: operator.rshift},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
    ast.Div: lambda left, right: int(Fraction(left) / right),  # towards zero
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda left, right: left - int(Fraction(left) / right) * right,
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
}
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.Not: operator.not_}
_CHOICE = re.compile(r"([^?:]*+)\?([^?:]*+):(.*)", re.DOTALL)
_GROUPED_CHOICE = re.compile(r"\(([^()?]*+\?[^()]*+)\)")
_ASSIGNMENT = re.compile(r"\s*+([A-Za-z_]\w*+)\s*+([-+*/%]?)=(?!=)(.*)", re.DOTALL)
_STEP = re.compile(r"\s*+(?:([A-Za-z_]\w*+)([-+])\2|([-+])\3([A-Za-z_]\w*+))\s*+")


class _OpenError(Exception):
    """With the name of the variable that is not known."""


def calculate(text: str, lookup: Callable[[str], str]) -> str:
    """A number, or an unknown that is named after the first variable that is."""
    try:
        number = _number(text, lookup, 0)
    except _OpenError as name:
        return undecided(str(name))
    except (SyntaxError, ArithmeticError, TypeError, ValueError, RecursionError, MemoryError):
        return undecided("((...))")
    return str(int(number)) if number == int(number) else str(float(number))


def as_assignment(text: str) -> tuple[str, str] | None:
    """The name and the expression of `x = 1`, `x += 2` or `x++`."""
    if step := _STEP.fullmatch(text):
        return (name := step[1] or step[4]), f"{name} {step[2] or step[3]} 1"
    if match := _ASSIGNMENT.fullmatch(text):
        return match[1], f"{match[1]} {match[2]} ({match[3]})" if match[2] else match[3]
    return None


def _number(text: str, lookup: Callable[[str], str], depth: int) -> Any:
    if is_unknown(text):
        raise _OpenError(next(iter(unknown_names(text)), ""))
    if len(text) > _LONGEST or depth > 8:
        raise ValueError
    while group := _GROUPED_CHOICE.search(text):
        text = f"{text[: group.start()]}{_number(group[1], lookup, depth + 1)}{text[group.end() :]}"
    if choice := _CHOICE.fullmatch(text):
        return _number(choice[2 if _number(choice[1], lookup, depth + 1) else 3], lookup, depth + 1)
    text = re.sub(r"!(?!=)", " not ", text.replace("&&", " and ").replace("||", " or ").replace("10#", ""))
    text = re.sub(r"(?<![\w.])0+(?=\d)", "", " ".join(text.split()))
    if not re.fullmatch(r"[\w\s.()<>=!&|^*/%+-]*+", text):
        raise ValueError

    def value(node: ast.expr) -> Any:
        result: Any
        match node:
            case ast.Constant(value=int() | float() as number):
                result = number if isinstance(number, int) else Fraction(str(number))
            case ast.Name(id=name):
                result = _number(lookup(name), lookup, depth + 1)
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                result = _OPERATORS.get(type(op), operator.matmul)(value(left), value(right))
            case ast.UnaryOp(op=op, operand=operand):
                result = _UNARY.get(type(op), operator.pos)(value(operand))
            case ast.BoolOp(op=op, values=operands):
                result = (all if isinstance(op, ast.And) else any)(map(value, operands))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST:
            raise OverflowError
        return result

    return value(ast.parse(text or "0", mode="eval").body)
