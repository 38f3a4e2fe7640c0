"""Expansion: from a stretch of a script to its words.

The grammar finds the quotes and the expansions. What lies between them is taken from the text, since the grammar's own
words break at continuations and brackets.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from tree_sitter import Node

from ....models.base.limits import MAX_JOB_BYTES, check_limit
from ..sources import is_unknown, is_unset, undecided, unknown, unknown_names
from .arithmetic import calculate
from .variables import Variables

_ATOMS = frozenset(
    {
        *("string", "raw_string", "ansi_c_string", "comment", "simple_expansion", "expansion"),
        *("command_substitution", "arithmetic_expansion", "process_substitution"),
    }
)
_PARAMETER = re.compile(rb"\$\{([#!](?=[\w@*]))?(\w++|[@*#?$!])(?:\[([^]]*+)\])?(:?[-=+?]|##?|%%?|//?|\^\^?|,,?|:)?")
_BARE_VARIABLE = re.compile(r"\$\{?(\w++)\}?")
_LEADING_BLANKS = re.compile(rb"\A(?:\s|\\\n)++")
_LONGEST_EDITED = 500


class Piece(NamedTuple):
    text: str
    quoted: bool


_BREAK = Piece(" ", False)


class Context(Protocol):
    variables: Variables
    code: bytes  # of the tree that is being walked

    def output_of(self, substitution: Node) -> str: ...

    def assume(self, name: str, value: str) -> None: ...

    def spend(self, characters: int) -> None: ...


def words_of(context: Context, node: Node, start: int | None = None, end: int | None = None) -> list[str]:
    words: list[str] = []
    is_open = False
    for text, quoted in _checked(context, _pieces(context, node, start, end, False)):
        for part in [text] if quoted else filter(None, re.split(r"(\s++)", text)):
            if not quoted and part.isspace():
                is_open = False
            elif is_open:
                words[-1] += part
            else:
                words.append(part)
                is_open = True
    return words


def text_of(
    context: Context, node: Node, start: int | None = None, end: int | None = None, quoted: bool = False
) -> str:
    return "".join(piece.text for piece in _checked(context, _pieces(context, node, start, end, quoted)))


def _checked(context: Context, pieces: Iterator[Piece]) -> Iterator[Piece]:
    size = 0
    for piece in pieces:
        check_limit(size := size + len(piece.text), MAX_JOB_BYTES, "characters in a command")
        context.spend(len(piece.text) + 1)
        yield piece


def _pieces(context: Context, node: Node, start: int | None, end: int | None, quoted: bool) -> Iterator[Piece]:
    if start is None and node.type in _ATOMS:
        yield from _atom(context, node, quoted)
        return
    at, end = node.start_byte if start is None else start, node.end_byte if end is None else end
    for atom in _atoms(node, at, end):
        yield from _literal(context.code[at : atom.start_byte], quoted)
        yield from _atom(context, atom, quoted)
        at = atom.end_byte
    yield from _literal(context.code[at:end], quoted)


def _atoms(node: Node, start: int, end: int) -> Iterator[Node]:
    for child in node.children:
        if child.type in _ATOMS and start <= child.start_byte and child.end_byte <= end:
            yield child
        elif child.end_byte > start and child.start_byte < end:
            yield from _atoms(child, start, end)


def _literal(code: bytes, quoted: bool) -> Iterator[Piece]:
    for at, part in enumerate(re.split(r"\\(.)", code.decode(errors="replace"), flags=re.DOTALL)):
        if at % 2 and part != "\n":
            yield Piece(part if not quoted or part in '$`"\\' else f"\\{part}", True)
        elif part and not at % 2:
            yield Piece(part, quoted)


def _atom(context: Context, node: Node, quoted: bool) -> Iterator[Piece]:
    code = context.code[node.start_byte : node.end_byte]
    code = _LEADING_BLANKS.sub(b"", code, count=1)  # in a string, the grammar counts them in
    text, start = code.decode(errors="replace"), node.end_byte - len(code)
    yield from _literal(context.code[node.start_byte : start], quoted)
    if node.type == "string":
        pieces = list(_pieces(context, node, start + 1, node.end_byte - 1, True))
        yield from pieces if pieces or re.fullmatch(r'"\$(@|\{.*@.*\})"', text) else [Piece("", True)]
    elif node.type == "raw_string":
        yield Piece(text if quoted else text[1:-1], True)
    elif node.type == "ansi_c_string":
        yield Piece(text[2:-1].replace("\\n", "\n").replace("\\t", "\t"), True)
    elif node.type == "simple_expansion":
        name = text[1:2] if text[1:2].isdecimal() else text[1:]  # $12 is $1 and a 2
        values = context.variables.listed(name) if name in ("@", "*") else [context.variables.text(name)]
        yield from _spread(values, quoted, name == "@")
        yield from _literal(text[1 + len(name) :].encode(), quoted)
    elif node.type == "expansion":
        yield from _expansion(context, node, start, quoted)
    elif node.type == "arithmetic_expansion" or (text.startswith("$((") and text.endswith("))")):
        opening, closing = (2, 1) if text.startswith("$[") else (3, 2)
        formula = text_of(context, node, start + opening, node.end_byte - closing)
        yield Piece(calculate(_with_variables(context, formula), context.variables.text), quoted)
    elif node.type != "comment":
        yield Piece(context.output_of(node).rstrip("\n"), quoted)


def _with_variables(context: Context, text: str) -> str:
    return _BARE_VARIABLE.sub(lambda match: context.variables.text(match[1]), text)


def _spread(values: list[str], quoted: bool, apart: bool) -> Iterator[Piece]:
    for at, value in enumerate(values):
        if at:
            yield _BREAK if apart else Piece(" ", quoted)
        yield Piece(value, quoted)


def _expansion(context: Context, node: Node, start: int, quoted: bool) -> Iterator[Piece]:
    if not (head := _PARAMETER.match(context.code, start, node.end_byte)):
        yield Piece(undecided("{...}"), quoted)
        return
    prefix, name, index, operator = ((part or b"").decode() for part in head.groups())
    values = _values(context, prefix, name, index)
    is_set = bool(values) and not is_unset(values[0]) and (any(values) or not operator.startswith(":"))
    if operator.lstrip(":") in ("-", "=") and not is_set:
        pieces = list(_pieces(context, node, head.end(), node.end_byte - 1, quoted))
        default = "".join(piece.text for piece in pieces)
        for outside in unknown_names(values[0]) if values else ():
            context.assume(outside, default)
        if operator.endswith("="):
            context.variables.set(name, default)
        yield from pieces
    elif operator.endswith("+"):
        for outside in unknown_names(values[0]) if values and not is_set else ():
            context.assume(outside, "")
        yield from _pieces(context, node, head.end(), node.end_byte - 1, quoted) if is_set else ()
    else:
        if operator and operator[-1] not in "-=?":
            operand = text_of(context, node, head.end(), node.end_byte - 1)
            values = _edited(context, values, operator, operand, name, bool({name, index} & {"@", "*"}))
        yield from _spread(values, quoted, "@" in (name, index))


def _values(context: Context, prefix: str, name: str, index: str) -> list[str]:
    variables, whole = context.variables, bool({name, index} & {"@", "*"})
    value, values = variables.values.get(name), variables.listed(name)
    if index and not whole and isinstance(value, dict):
        key = _with_variables(context, index).strip("\"'")
        key = key if key in value else calculate(key, variables.text)
        values = [value.get(key, values[-1] if key == "-1" and values else key if is_unknown(key) else unknown(name))]
    elif not whole:
        values = values[:1] or [""]
    if prefix and any(map(is_unknown, values[:1])) and not isinstance(value, dict):
        return [undecided(name)]
    if prefix == "#":
        return [str(len(values) if whole else len(values[0]))]
    if prefix == "!":
        return list(value) if whole and isinstance(value, dict) else [variables.text("".join(values[:1]))]
    return values


def _edited(context: Context, values: list[str], operator: str, operand: str, name: str, whole: bool) -> list[str]:
    if operator != ":":
        return [_edited_text(value, operator, operand) for value in values]
    bounds = [calculate(part, context.variables.text) for part in operand.split(":")[:2]]
    if any(not re.fullmatch(r"-?\d+", bound) for bound in bounds) or any(map(is_unknown, values[:1])):
        return values if name == "@" else [undecided(name)]
    first, size = max(int(bounds[0]) - 1, 0) if name == "@" else int(bounds[0]), int(bounds[1]) if bounds[1:] else None
    return values[first:][:size] if whole else [value[first:][:size] for value in values]


def _edited_text(value: str, operator: str, pattern: str) -> str:
    if is_unknown(value) or len(value) > _LONGEST_EDITED:
        return value
    if operator[0] in "^,":
        changed = value.upper() if operator[0] == "^" else value.lower()
        return changed if len(operator) == 2 else changed[:1] + value[1:]
    if operator[0] == "/":
        old, _, new = pattern.partition("/")
        return value.replace(old, new, -1 if operator == "//" else 1) if old else value
    sizes = range(len(value) + 1) if len(operator) == 1 else range(len(value), -1, -1)
    if operator[0] == "#":
        return next((value[size:] for size in sizes if fnmatchcase(value[:size], pattern)), value)
    cuts = (len(value) - size for size in sizes)
    return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)
