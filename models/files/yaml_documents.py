"""YAML through PyYAML's composer and constructor, with limits that apply while it is read.

YAML's guesses at types are left out: it would read 024 as a number and 1.000 as 1. Only null, true, false and plain
integers are typed here. The rest stays text, for the field that knows what it expects.
"""

import re
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import BaseConstructor
from yaml.resolver import BaseResolver

from ..base.errors import InputError
from ..base.limits import MAX_YAML_ALIASES, MAX_YAML_VALUES, check_limit, check_nesting, too_deep
from ..base.messages import shown
from ..base.scalars import add_key

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is far quicker, and takes a tab after a colon
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,19})")
_MERGE_KEY = "<<"


def parse_yaml(text: str) -> Any:
    text = text.replace("\u00a0", " ")  # what web pages indent with
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]  # type: ignore[arg-type]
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


class _Loader(Composer, BaseConstructor, BaseResolver):
    def __init__(self, text: str):
        for base in _Loader.__bases__:
            base.__init__(self)  # type: ignore[misc]
        parser = _PARSER(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self.dispose = parser.dispose
        self._anchored_values: dict[str, int] = {}  # of each complete anchor, so that none can hold itself
        self._values = self._aliases = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values_before = self.peek_event(), self._values
        if isinstance(parent, yaml.MappingNode) and index is None:
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"the key on line {_line(event)} is not a plain name")
        elif isinstance(event, yaml.AliasEvent):
            self._aliases += 1
            check_limit(self._aliases, MAX_YAML_ALIASES, "YAML aliases")
            if event.anchor not in self._anchored_values:
                raise InputError(f"the alias {shown(event.anchor)} on line {_line(event)} follows no complete anchor")
            self._values += self._anchored_values[event.anchor]
        elif event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise InputError(f"the YAML tag {shown(event.tag)} on line {_line(event)} is not read", fix="Remove it.")
        else:
            self._values += 1
            check_nesting(self._depth + isinstance(event, yaml.CollectionStartEvent))
        check_limit(self._values, MAX_YAML_VALUES, "values in a YAML file, with its aliases expanded")
        if not isinstance(event, yaml.AliasEvent):  # a later anchor replaces one of its name, which PyYAML would refuse
            self.anchors.pop(event.anchor, None)
            self._anchored_values.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchored_values[event.anchor] = self._values - values_before
        return node

    def construct_scalar(self, node: Any) -> Any:
        if node.style:  # quoted, or a block of text
            return node.value
        return int(node.value) if _INTEGER.fullmatch(node.value) else _WORDS.get(node.value.lower(), node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            add_key(mapping, key.value, self.construct_object(value), f" on line {_line(key)}")
        merged = mapping.pop(_MERGE_KEY, [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise InputError(f"{_MERGE_KEY} merges keys with values, not {shown(defaults)}")
            mapping = defaults | mapping
        return mapping


def _line(event_or_node: Any) -> int:
    return event_or_node.start_mark.line + 1
