"""YAML, JSON and TOML as plain mappings. A repeated key is refused, where the usual parsers keep the last."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ..base.errors import InputError
from ..base.limits import MAX_JOB_BYTES, MAX_NESTING, check_nesting, too_deep
from ..base.messages import located, shown
from ..base.scalars import add_key
from .text import PathLike, read_text

_TOML_LINE = re.compile(r"^[ \t]*+(\[[\w.]++\][ \t]*+$|\w++[ \t]*+=)", re.MULTILINE)
_MOST_DOTS_IN_A_TOML_LINE = 200  # tomllib takes quadratic time over a dotted key


def read_document(path: PathLike, max_bytes: int = MAX_JOB_BYTES) -> dict[str, Any]:
    text = read_text(path, max_bytes)
    with located(file=os.fspath(path)):
        return parse_document(text, PurePath(path).suffix)


def parse_document(text: str, suffix: str = "") -> dict[str, Any]:
    """The format follows from the file's suffix, or else from the text."""
    suffix = suffix.lower()
    if not text.strip():
        raise InputError("the file is empty")
    if suffix not in (".yaml", ".yml", ".json", ".toml"):
        suffix = ".json" if re.match(r'\s*+\{\s*+"', text) else ".toml" if _TOML_LINE.search(text) else ".yaml"
    if suffix == ".json":
        document = parse_json(text)
    elif suffix == ".toml":
        document = _parse_toml(text)
    else:
        from .yaml_documents import parse_yaml  # PyYAML is slow to import, and most calls need none

        document = parse_yaml(text)
    if not isinstance(document, dict):
        raise InputError(f"expected keys with values, got {shown(document)}")
    return document


def parse_json(text: str) -> Any:
    try:
        document = _JSON.decode(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        fix = "JSON takes double quotes, and neither comments nor a comma before a closing bracket."
        raise InputError(f"not valid JSON at {where}: {error.msg}", fix=fix) from None
    except InputError:
        raise
    except ValueError:
        raise InputError("a number has too many digits") from None
    except RecursionError:
        raise too_deep() from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(_depth(document))
    return document


def json_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a # comment, with its number."""
    for number, line in enumerate(text.split("\n"), start=1):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        mapping = {}
        for key, value in pairs:
            add_key(mapping, key, value)
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _parse_toml(text: str) -> dict[str, Any]:
    if any(line.count(".") > _MOST_DOTS_IN_A_TOML_LINE for line in text.split("\n")):
        raise too_deep()
    try:
        document = tomllib.loads(text, parse_float=str)  # as text, so that 1.024 can be told from a count
    except ValueError as error:
        fix = 'Give each key once, and quote what is not a plain number, such as "15T" or "1,024".'
        raise InputError(f"not valid TOML: {str(error)[:200]}", fix=fix) from None
    except RecursionError:
        raise too_deep() from None
    check_nesting(_depth(document))
    return document


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level := [value for value in level if isinstance(value, dict | list)]:
        level = [child for value in level for child in (value.values() if isinstance(value, dict) else value)]
        depth += 1
    return depth
