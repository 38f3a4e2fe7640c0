"""The settings that logs print, from under their lines' prefixes and between other ranks' lines."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ....models.base.errors import InputError
from ....models.files.documents import parse_document

_LABEL = re.compile(r" *+\d++: ")  # srun's
_PREFIX = re.compile(r"(?: *+\d++: |\[(?:rank|default)\d++\]:|\[\d++,\d++\]<std\w++>:|[\w.-]++: (?=\[|  ))*+")
_ARGUMENT = re.compile(r"(?<![\w/.-])([A-Za-z_]\w*+) (?:\.++ ?|(?<=\w{45} ) )(.*+)")
_VALUE = re.compile(r"\[.*?\](?![],)])|\(.*?\)(?![]*+,)])|[^\s\[]*+")
_LONGEST_LINE = 20_000
_MOST_LINES = 5000


def megatron_dump(text: str) -> dict[str, str]:
    """DeepSpeed prints its own settings in the same way, under some of the same names."""
    lines = (line for line in _mended(text.split("\n")) if "config.py:" not in line)
    matches = filter(None, (_ARGUMENT.search(line[:_LONGEST_LINE]) for line in lines))
    return {match[1]: _value(match[1], match[2].strip()) for match in matches if not match[2].startswith(":")}


def _value(name: str, text: str) -> str:
    """Without the line that another rank ran into it, or the type that some forks add."""
    if name.endswith(("layout", "freq", "pattern")):
        return re.sub(r" \(\w++\)$", "", text)
    return value[0] if (value := _VALUE.match(text)) else text


def _mended(lines: list[str]) -> Iterator[str]:
    """srun cuts a line where its buffer ends, and labels the rest as a line of its own."""
    label = _LABEL.match(lines[0])
    if not label or "-- arguments" not in lines[0]:
        yield from lines
        return
    start, whole = _shape(lines[0][label.end() :].partition("--")[0] + "  "), ""
    for line in (line[label.end() :] for line in lines if line.startswith(label[0])):
        shape = _shape(line)
        begins = shape.startswith(start) or start.startswith(shape) or shape.startswith(start[:-2] or "\n")
        is_cut = len(whole) < len(start) or not _ARGUMENT.search(whole) or re.fullmatch(r"[\w.]{1,20}|[. ]++\S*+", line)
        if is_cut and not (begins and len(whole) >= len(start)):
            whole += line
        else:
            yield whole
            whole = line
    yield whole


def _shape(text: str) -> str:
    return re.sub(r"\d++", "0", text[:200])


def _own_lines(text: str) -> list[str]:
    """Those of the rank that printed the first, without their prefix."""
    prefix = match[0] if (match := _PREFIX.match(text)) else ""
    lines = text.split("\n", 20 * _MOST_LINES)[: 20 * _MOST_LINES]
    return [line[len(prefix) :][:_LONGEST_LINE] for line in lines if line.startswith(prefix)][:_MOST_LINES]


def braced_dump(text: str) -> dict[str, Any] | None:
    """JSON, or a dict as Python prints it."""
    text = "\n".join(_own_lines(text))
    text = text[text.find("{") :]
    with suppress(ValueError, RecursionError):
        return _mapping(json.JSONDecoder().raw_decode(text)[0])
    return _mapping(_literal(text.partition("\n")[0]))


def yaml_dump(text: str) -> dict[str, Any] | None:
    lines = _own_lines(text)
    first = next((at for at, line in enumerate(lines[:10]) if re.fullmatch(r" *+\w++:(?: .*)?", line)), None)
    if first is None:
        return None
    indent = " " * (len(lines[first]) - len(lines[first].lstrip()))
    block = takewhile(
        lambda line: line.strip() and line.startswith(indent) and not line.startswith(("[", "---")), lines[first:]
    )
    try:
        return parse_document("\n".join(line[len(indent) :] for line in block), ".yaml")
    except InputError:
        return None


def sections_dump(text: str) -> dict[str, Any]:
    """A list of sections, each with a list of its keys."""
    sections: dict[str, dict[str, Any]] = {}
    section: dict[str, Any] = {}
    for line in _own_lines(text):
        if heading := re.search(r"(?<!\t)\t- (\w++):$", line):
            section = sections.setdefault(heading[1], {})
        elif entry := re.search(r"\t\t- (\w++): ?(.*+)", line):
            section.setdefault(entry[1], _literal(entry[2]))
    return sections


def call_dump(text: str) -> dict[str, Any]:
    """TrainingArguments, with a key on each line."""
    lines = takewhile(lambda line: line.strip() != ")", _own_lines(text)[1:])
    entries = filter(None, (re.fullmatch(r"\s*+([a-z]\w*+)=(.*),", line) for line in lines))
    return {
        entry[1]: _literal(re.sub(r"^[A-Z]\w++\.([A-Z_\d]++)$", lambda name: name[1].lower(), entry[2]))
        for entry in entries
    }


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text.strip() or None


def _mapping(value: Any) -> dict[str, Any] | None:
    return value if isinstance(value, dict) else None
