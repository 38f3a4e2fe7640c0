"""YAML, built from PyYAML's events so that limits apply while it is read.

YAML 1.1's guesses at types are left out: it reads 010 as 8, 1:30 as 90 and `no` as false even in a name. Only null,
true, false and plain integers are typed here. The rest stays text, for the field that knows what it expects.
"""

import re
from typing import Any

import yaml

from ..errors import InputError
from .documents import check_nesting, too_deep
from .limits import MAX_YAML_ALIASES, MAX_YAML_VALUES, check_limit
from .messages import shown
from .scalars import add_key

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,19})")
_MERGE_KEY = "<<"


def parse_yaml(text: str) -> Any:
    text = text.replace("\u00a0", " ")  # what web pages indent with
    try:
        documents = [document for document in _Builder(text).documents() if document is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # newer PyYAML has a limit of its own, and scans ahead of us
            raise too_deep() from None
        line = error.problem_mark.line if error.problem_mark else 0
        tabbed = "\t" in "".join(text.split("\n")[line : line + 1])
        fix = "Indent with spaces, not tabs." if tabbed else "Check its indentation, colons, quotes and brackets."
        raise InputError(f"not valid YAML at line {line + 1}: {error.problem}", fix=fix) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError("not valid YAML: it holds a control character or a broken escape") from None
    if len(documents) > 1:
        raise InputError(f"this holds {len(documents)} YAML documents", fix="Keep one in each file.")
    return documents[0] if documents else {}


class _Builder:
    def __init__(self, text: str):
        self._events = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}  # each with the number of values in it
        self._values = 0
        self._aliases = 0

    def documents(self) -> list[Any]:
        return [self._value(event, depth=1) for event in self._events if isinstance(event, yaml.NodeEvent)]

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise InputError(f"the YAML tag {shown(event.tag)} on line {_line(event)} is not read", fix="Remove it.")
        values_before = self._values
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _plain_scalar(event.value)
        else:
            check_nesting(depth)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value = self._mapping(depth + 1) if is_mapping else self._sequence(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values_before
        return value

    def _sequence(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"the key on line {_line(event)} is not a plain name")
            add_key(mapping, event.value, self._value(next(self._events), depth), f" on line {_line(event)}")
        merged = mapping.pop(_MERGE_KEY, [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise InputError(f"{_MERGE_KEY} merges keys with values, not {shown(defaults)}")
            mapping = defaults | mapping
        return mapping

    def _alias(self, event: Any) -> Any:
        self._aliases += 1
        check_limit(self._aliases, MAX_YAML_ALIASES, "YAML aliases")
        if event.anchor not in self._anchors:
            raise InputError(f"the alias {shown(event.anchor)} on line {_line(event)} follows no complete anchor")
        value, size = self._anchors[event.anchor]
        self._count(size)
        return value

    def _count(self, values: int) -> None:
        self._values += values
        check_limit(self._values, MAX_YAML_VALUES, "values in a YAML file, with its aliases expanded")


def _plain_scalar(text: str) -> Any:
    return int(text) if _INTEGER.fullmatch(text) else _WORDS.get(text.lower(), text)


def _line(event: Any) -> int:
    return event.start_mark.line + 1
